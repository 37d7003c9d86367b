"""What follows attention: one gated MLP, or a mixture of them."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol, TypeAlias

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.collectives import RowParallelLinear
from paceline.layers.linear.cpu import packs_weights
from paceline.layers.linear.loading import (
    Linear,
    held,
    linear_from,
    linear_from_parts,
    load_gated_linear,
    load_linear,
)
from paceline.weights.quantization.matrices import Reordered, alike, alternate, joined
from paceline.weights.shards import held_range
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.moe.fused_moe import ExpertWeights, mix
from paceline_kernels.moe.routing import Routing, route_reference
from paceline_kernels.norm import Norm
from paceline_kernels.quant.layout import Weight

log = logging.getLogger("paceline")

PROJECTIONS = "gate_proj", "up_proj", "down_proj"
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def activation_named(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"the activation {name} is not supported")
    return ACTIVATIONS[name]


class FeedForward(Protocol):
    def __call__(self, x: Tensor, norm: Norm | None = None, *, residual: Tensor | None = None) -> Tensor: ...


@dataclass(frozen=True)
class Mlp:
    up: Linear
    down: Linear
    activation: Activation

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.down(self.up(x, norm=norm, activation=self.activation), residual=residual)


def load_mlp(source: Source, hidden: int, inner: int, activation: str, bias: bool = False) -> Mlp:
    """From `gate_proj`, `up_proj` and `down_proj`. The activation goes by its name in transformers."""
    inner = source.shard.share(inner)
    return Mlp(
        load_gated_linear(source, hidden, inner, bias),
        load_linear(source, inner, {"down_proj": hidden}, bias),
        activation_named(activation),
    )


Router = Callable[[Tensor], Tensor]
# Stacked for the fused kernels, or each one's up and down layers where they cannot be.
Experts: TypeAlias = ExpertWeights | list[tuple[Linear, Linear]]


@dataclass(frozen=True)
class FusedMoE:
    router: Router
    routing: Routing
    activation: Activation
    experts: ExpertWeights | list[Mlp]
    invariant: bool

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x, experts = ops.rms_norm(x, norm) if norm else x, self.experts
        logits, routing = self.router(x), self.routing
        if not isinstance(experts, list):
            return ops.experts(x, logits, experts, routing, self.activation, residual, self.invariant)
        if not ops.runs_triton(x.device):
            return mix(x, logits, routing, lambda index, own: experts[index](own), residual)
        # A graph cannot wait to learn the routing, so every expert takes every token.
        (shares, chosen), total = route_reference(logits, routing), torch.zeros_like(x).float()
        for index, expert in enumerate(experts, routing.held.start if routing.held else 0):
            share = (shares * (chosen == index)).sum(1, keepdim=True)
            total += torch.where(share != 0, expert(x) * share, 0)
        return total.to(x.dtype) if residual is None else residual.add_(total)


def load_router(
    source: Source, name: str, hidden: int, count: int, bias: bool = False, float32: bool = False
) -> Router:
    """--quantization leaves it alone, since a small error here changes which experts run."""
    source = replace(source.unrounded, dtype=torch.float32) if float32 else source.unrounded
    layer = load_linear(source, hidden, {name: count}, bias)
    return (lambda x: layer(x.float())) if float32 else layer


def load_experts(
    source: Source, count: int, hidden: int, inner: int, names: tuple[str, str, str] = PROJECTIONS
) -> Experts:
    """From a checkpoint that numbers them, and stores three matrices for each."""
    (own, inner), (gate, up, down) = source.shard.experts(count, inner), names
    numbers, shapes = held_range(own), {gate: (inner, hidden), up: (inner, hidden), down: (hidden, inner)}
    source.skip_all(*(number for number in range(count) if number not in numbers))
    if source.checkpoint.format:

        def read(name: str) -> list[Weight]:
            return [(source / number).matrix(name, *shapes[name]) for number in numbers]

        with ThreadPoolExecutor(3) as threads:
            gates, ups, downs = threads.map(read, shapes)
        source.checkpoint.wait()
        return _stack(source, gates, ups, downs)
    up_weights, down_weights = source.empty(own, 2 * inner, hidden), source.empty(own, hidden, inner)
    for index, number in enumerate(numbers):
        targets = {gate: up_weights[index, 0::2], up: up_weights[index, 1::2], down: down_weights[index]}
        for name, target in targets.items():
            (source / number).fill(target, f"{name}.weight", *shapes[name])
    return ExpertWeights(up_weights, down_weights)


def _stack(source: Source, gates: list[Weight], ups: list[Weight], downs: list[Weight]) -> Experts:
    if alike(gates + ups) and alike(downs) and not any(isinstance(p[0], Reordered) for p in (ups, downs)):
        pairs = joined([joined(gates, torch.stack), joined(ups, torch.stack)], alternate)
        return ExpertWeights(pairs, joined(downs, torch.stack))
    if ops.runs_triton(source.device):
        _warn_of_unstacked_experts()
    return [
        (linear_from_parts(source, [gate, up], [], alternating=True), linear_from(source, down))
        for gate, up, down in zip(gates, ups, downs, strict=True)
    ]


@cache
def _warn_of_unstacked_experts() -> None:
    log.warning("the experts use act-order or differ in format, so each runs on every token, which is slow")


def mixture_from(
    source: Source, router: Router, experts: Experts, routing: Routing, activation: Activation
) -> FeedForward:
    """Each rank routes every token, and computes its own experts or its part of each."""
    shard = source.shard
    if shard.whole_experts:
        count = experts.up.shape[0] if isinstance(experts, ExpertWeights) else len(experts)
        routing = routing._replace(held=range(shard.rank * count, (shard.rank + 1) * count))
    elif shard.rank and isinstance(experts, ExpertWeights):
        experts = experts._replace(down_bias=None)
    own = _held_experts(source, experts, activation)
    mixture = FusedMoE(router, routing, activation, own, source.config.batch_invariant)
    return RowParallelLinear(mixture, shard) if shard.group else mixture


def _held_experts(source: Source, experts: Experts, activation: Activation) -> ExpertWeights | list[Mlp]:
    """Choose the method that holds these experts."""
    if isinstance(experts, ExpertWeights):
        if not packs_weights(source):
            return experts._replace(up=held(source, experts.up), down=held(source, experts.down))
        up, down, up_bias, down_bias = experts

        def layer(weight: Weight, bias: Tensor | None, index: int) -> Linear:
            return linear_from(source, weight[index], None if bias is None else bias[index], expert=True)

        experts = [(layer(up, up_bias, index), layer(down, down_bias, index)) for index in range(up.shape[0])]
    return [Mlp(pair[0], pair[1], activation) for pair in experts]
