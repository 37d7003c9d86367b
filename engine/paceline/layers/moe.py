"""Mixture-of-experts (MoE) layers: a router sends each token to its `top_k` experts, which are MLPs.

A model loads a router and the experts, describes its routing in a `MoERouting`, and calls `make_moe`. One
whose router does not read the experts' input calls `make_experts`, and computes the router logits itself.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.collectives import all_reduce
from paceline.layers.linear.base import Linear
from paceline.layers.linear.cpu import uses_cpu_kernels
from paceline.layers.linear.gemm import GemmLinear, prepare_for_gemm
from paceline.layers.linear.loading import load_linear, make_fused_linear, make_linear
from paceline.layers.mlp import MLP, FeedForward
from paceline.weights.quantization.matrices import (
    ActOrderWeight,
    have_same_layout,
    interleave_rows,
    join_weights,
)
from paceline.weights.quantization.stacked_experts import has_quantized_stacks, load_quantized_stacks
from paceline.weights.shards import Dim, Shard, concatenated, local_range, local_size
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.moe.fused_moe import ExpertWeights, unfused_moe
from paceline_kernels.moe.routing import MoERouting, route_reference
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Weight

log = logging.getLogger("paceline")

Router = Callable[[Tensor], Tensor]  # from hidden states to router logits, [tokens, experts]
ExpertLayers: TypeAlias = list[tuple[Linear, Linear]]  # each expert's gate_up_proj and down_proj
Experts: TypeAlias = ExpertWeights | ExpertLayers  # stacked for the fused kernel, if they can be


class RoutedExperts(Protocol):
    """An MoE layer without its router."""

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return the weighted sum of each token's experts. With a `residual`, add it to that in place."""


@dataclass(frozen=True)
class FusedMoE:
    """Experts that are stacked, so that fused kernels run them all without the host."""

    routing: MoERouting
    experts: ExpertWeights
    activation: Activation
    batch_invariant: bool

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.fused_moe(
            x, router_logits, self.experts, self.routing, self.activation, residual, self.batch_invariant
        )


@dataclass(frozen=True)
class LoopedMoE:
    """Experts that run one at a time: for the CPU kernels, and for those that do not stack."""

    routing: MoERouting
    experts: list[MLP]

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None = None) -> Tensor:
        if not ops.runs_triton(x.device):
            return unfused_moe(x, router_logits, self.routing, self._run_expert, residual)
        # A CUDA graph cannot wait to learn the routing, so every expert runs on every token.
        topk_weights, topk_ids = route_reference(router_logits, self.routing)
        first_expert = self.routing.local_experts.start if self.routing.local_experts else 0
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert_id, expert in enumerate(self.experts, first_expert):
            weight = (topk_weights * (topk_ids == expert_id)).sum(1, keepdim=True)
            total += torch.where(weight != 0, expert(x) * weight, 0)
        return total.to(x.dtype) if residual is None else residual.add_(total)

    def _run_expert(self, index: int, x: Tensor) -> Tensor:
        return self.experts[index](x)


@dataclass(frozen=True)
class ShardedExperts:
    """This rank's part of the experts, and the all-reduce that sums the ranks' results."""

    local: RoutedExperts
    shard: Shard

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None = None) -> Tensor:
        total = all_reduce(self.local(x, router_logits), self.shard)
        return total if residual is None else residual.add_(total)


@dataclass(frozen=True)
class MoE:
    router: Router
    experts: RoutedExperts

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = ops.rms_norm(x, norm) if norm else x
        return self.experts(x, self.router(x), residual)


@dataclass(frozen=True)
class SharedExpertMoE:
    """An MoE layer beside a dense MLP, the shared experts, through which every token passes."""

    shared_experts: FeedForward
    routed_experts: FeedForward

    def __call__(self, x: Tensor, norm: Norm | None = None, *, residual: Tensor | None = None) -> Tensor:
        x = ops.rms_norm(x, norm) if norm else x
        return self.routed_experts(x, residual=self.shared_experts(x, residual=residual))


def load_router(
    source: Source, name: str, hidden: int, num_experts: int, bias: bool = False, float32: bool = False
) -> Router:
    """Load the router (the gate). --quantization leaves it alone: a small error changes which experts run."""
    source = source.without_online_quantization()
    if not float32:
        return load_linear(source, hidden, {name: num_experts}, bias)
    layer = load_linear(replace(source, dtype=torch.float32), hidden, {name: num_experts}, bias)
    match layer:
        case GemmLinear(weight=Tensor() as weight, bias=None, batch_invariant=False):
            return lambda x: ops.router_logits(x, weight)
    return lambda x: layer(x.float())


def load_experts(
    source: Source,
    num_experts: int,
    hidden: int,
    intermediate_size: int,
    names: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj"),
    transposed: bool = False,
) -> Experts:
    """Load this rank's experts. A checkpoint numbers them and has their matrices apart, or stacks them.

    `names` are those of the gate, up and down matrices. Ungated experts have only the last two.
    `transposed` stacks hold each matrix as [inputs, outputs].
    """
    local_experts, intermediate = source.shard.split_experts(num_experts, intermediate_size)
    *ups, down = names
    if source.checkpoint.format and has_quantized_stacks(source):
        sizes = num_experts, hidden, intermediate_size
        return load_quantized_stacks(source, lambda numbered: load_experts(numbered, *sizes), *sizes)
    if "down_proj" in source:
        if len(ups) == 2:
            return _load_stacked(source, local_experts, hidden, intermediate, transposed)
        return ExpertWeights(
            source.tensor("up_proj", local_experts, intermediate, hidden),
            source.tensor("down_proj", local_experts, hidden, intermediate),
        )
    expert_ids = local_range(local_experts)
    source.skip_modules(*(expert_id for expert_id in range(num_experts) if expert_id not in expert_ids))
    shapes = dict.fromkeys(ups, (intermediate, hidden)) | {down: (hidden, intermediate)}

    if source.checkpoint.format:
        source.preload(*(expert_ids if source.shard.expert_parallel else ()))

        def read_all(name: str) -> list[Weight]:
            return [(source / expert_id).matrix(name, *shapes[name]) for expert_id in expert_ids]

        with ThreadPoolExecutor(len(names)) as threads:
            *up_weights, down_weights = threads.map(read_all, names)
        return _stack_if_possible(source, up_weights, down_weights)

    up_stack = source.empty(local_experts, len(ups) * local_size(intermediate), hidden)
    down_stack = source.empty(local_experts, hidden, intermediate)
    stacks = {name: up_stack[:, row :: len(ups)] for row, name in enumerate(ups)} | {down: down_stack}
    for index, expert_id in enumerate(expert_ids):
        for name, stack in stacks.items():
            (source / expert_id).fill(stack[index], f"{name}.weight", *shapes[name])
    return ExpertWeights(up_stack, down_stack)


def make_moe(
    source: Source, router: Router, experts: Experts, routing: MoERouting, activation: Activation
) -> FeedForward:
    """Build an MoE layer from its router and this rank's experts."""
    return MoE(router, make_experts(source, experts, routing, activation))


def make_experts(
    source: Source, experts: Experts, routing: MoERouting, activation: Activation
) -> RoutedExperts:
    """Build the routed experts of an MoE layer from this rank's weights.

    Every rank routes every token. It computes its own experts (expert parallelism) or its slice of each
    expert (tensor parallelism), and an all-reduce sums the ranks' results.
    """
    shard = source.shard
    num_local = experts.up.shape[0] if isinstance(experts, ExpertWeights) else len(experts)
    _check_groups(routing, num_local * (shard.tp_size if shard.expert_parallel else 1))
    if shard.expert_parallel:
        routing = routing._replace(
            local_experts=range(shard.tp_rank * num_local, (shard.tp_rank + 1) * num_local)
        )
    elif shard.tp_rank > 0 and isinstance(experts, ExpertWeights):
        experts = experts._replace(down_bias=None)  # the all-reduce would add it once for every rank

    if isinstance(experts, ExpertWeights) and uses_cpu_kernels(source):
        experts = _unstack(source, experts)
    moe: RoutedExperts
    if isinstance(experts, ExpertWeights):
        up, down = prepare_for_gemm(source, experts.up), prepare_for_gemm(source, experts.down)
        stacks = ExpertWeights(up, down, experts.up_bias, experts.down_bias)
        moe = FusedMoE(routing, stacks, activation, source.config.batch_invariant)
    else:
        moe = LoopedMoE(routing, [MLP(gate_up, down, activation) for gate_up, down in experts])
    return ShardedExperts(moe, shard) if shard.tp_group else moe


def _check_groups(routing: MoERouting, num_experts: int) -> None:
    groups, chosen = routing.num_groups, routing.topk_groups
    if not groups or num_experts % groups:
        raise ConfigError(f"n_group is {groups}, which does not divide the model's {num_experts} experts")
    if not 1 <= (chosen or 0) <= groups:
        raise ConfigError(f"topk_group is {chosen}, but it must be from 1 to n_group, which is {groups}")


def _load_stacked(source: Source, experts: Dim, hidden: int, intermediate: Dim, transposed: bool) -> Experts:
    """Load `gate_up_proj`, in which each expert's gate outputs precede its up outputs, and `down_proj`."""
    outputs = concatenated(intermediate, intermediate)
    if not transposed:
        gate_up = source.gate_up_tensor("gate_up_proj", experts, outputs, hidden)
        return ExpertWeights(gate_up, source.tensor("down_proj", experts, hidden, intermediate))
    gate_up, down = source.empty(experts, outputs, hidden), source.empty(experts, hidden, intermediate)
    source.fill(gate_up.mT.unflatten(2, (-1, 2)).mT, "gate_up_proj", experts, hidden, outputs)
    source.fill(down.mT, "down_proj", experts, intermediate, hidden)
    return ExpertWeights(gate_up, down)


def _stack_if_possible(source: Source, ups: list[list[Weight]], downs: list[Weight]) -> Experts:
    """`ups` has every expert's gate matrix, if they are gated, and then every expert's up matrix."""
    has_act_order = isinstance(ups[-1][0], ActOrderWeight) or isinstance(downs[0], ActOrderWeight)
    if have_same_layout([*chain(*ups)]) and have_same_layout(downs) and not has_act_order:
        return source.derive(_stack, ups, downs)
    if ops.runs_triton(source.device):
        _warn_once_of_unstacked_experts()
    return [
        (make_fused_linear(source, own_ups, biases=[], interleaved=True), make_linear(source, down))
        for *own_ups, down in zip(*ups, downs, strict=True)
    ]


def _stack(ups: list[list[Weight]], downs: list[Weight]) -> ExpertWeights:
    stacks = [join_weights(weights, torch.stack) for weights in ups]
    return ExpertWeights(join_weights(stacks, interleave_rows), join_weights(downs, torch.stack))


def _unstack(source: Source, experts: ExpertWeights) -> ExpertLayers:
    def layer(weights: Weight, biases: Tensor | None, index: int) -> Linear:
        return make_linear(source, weights[index], None if biases is None else biases[index], is_expert=True)

    return [
        (layer(experts.up, experts.up_bias, index), layer(experts.down, experts.down_bias, index))
        for index in range(experts.up.shape[0])
    ]


@cache
def _warn_once_of_unstacked_experts() -> None:
    log.warning("the experts use act-order or differ in format, so each runs on every token, which is slow")
