"""Our operations, in the forms that can take the place of a transformers module's `forward`.

A swap only names the model's tensors. It gets its layers from a `Layers`: in the probe from one that computes
with the reference operations on noise, and at load from one that reads the checkpoint.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from paceline.layers.linear import Linear
from paceline.layers.mlp import MLP, FeedForward
from paceline.layers.moe import MoE, SharedExpertMoE
from paceline.layers.rope import identity_rope_table
from paceline_kernels import ops
from paceline_kernels.activation import Activation
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm

Forwards = dict[str, Callable[..., Any]]  # the new `forward` of each module, by its name


class Rotary(NamedTuple):
    """A call of the module that turns positions into RoPE's cosines and sines, and how they are applied."""

    module: str
    position_dims: tuple[int, ...]  # those before [tokens, 1]: M-RoPE gives a position on several axes
    layer_type: str | None
    rotary_dim: int = 0  # how many of a head's elements turn
    interleaved: bool = False  # neighbouring elements turn together, not those of the two halves
    column_step: int = 1  # 2 if the module gives each frequency twice in a row

    def cos_sin(self, model: nn.Module, positions: Tensor) -> tuple[Tensor, Tensor]:
        position_ids = positions[:, None].expand(*self.position_dims, -1, -1)
        like = torch.empty(0, device=positions.device, dtype=torch.float32)
        layer_type = [self.layer_type] if self.layer_type else []
        cos, sin = model.get_submodule(self.module)(like, position_ids, *layer_type)
        return cos[:, 0], sin[:, 0]

    def table(self, model: nn.Module, positions: Tensor, head_size: int) -> Tensor:
        """Return the float32 table that our attention layer takes, with a row for each position."""
        table = identity_rope_table(head_size, len(positions), positions.device)
        num_frequencies = self.rotary_dim // 2
        for half, values in zip(table.chunk(2, dim=1), self.cos_sin(model, positions), strict=True):
            half[:, :num_frequencies] = values[:, :: self.column_step][:, :num_frequencies]
        return table

    def kernel_options(self, head_size: int) -> tuple[int | None, bool]:
        """Return the `rotary_dim` and `interleaved` of our attention layer."""
        is_partial = self.rotary_dim < head_size and not self.interleaved
        return self.rotary_dim if is_partial else None, self.interleaved


class AttentionOptions(NamedTuple):
    """What our attention layer takes over from the model's code."""

    rotary: Rotary | None
    query_norm: Norm | None
    key_norm: Norm | None
    sinks: Tensor | None


class Layers(Protocol):
    """Builds our layers from the model's tensors, which are named as in its `state_dict`."""

    dtype: torch.dtype

    def vector(self, name: str, finish: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        """Return a tensor's values in float32, which may still be arriving, or `finish` of them."""

    def linear(self, modules: tuple[str, ...]) -> Linear:
        """Fuse linear modules, with their outputs side by side."""

    def gate_up_linear(self, modules: tuple[str, ...]) -> Linear:
        """Interleave the rows of two linear modules, or of one that has its gate rows before its up rows."""

    def router(self, module: str, float32: bool) -> Callable[[Tensor], Tensor]: ...

    def experts(self, swap: "ExpertsSwap", routing: MoERouting) -> Callable[..., Tensor]:
        """Return a layer that is called as `(x, router_logits, residual=None)`."""

    def attention(self, module: str, options: AttentionOptions) -> Callable[[Tensor], Tensor]:
        """Return the attention of a module, as a function of its fused queries, keys and values."""


class Swap(Protocol):
    def forwards(self, layers: Layers) -> Forwards: ...


def install(model: nn.Module, swaps: Iterable[Swap], layers: Layers) -> list[nn.Module]:
    """Override modules' `forward`, and return the modules. They stay, since models read their attributes."""
    modules = []
    for swap in swaps:
        for name, forward in swap.forwards(layers).items():
            modules.append(model.get_submodule(name))
            modules[-1].forward = forward
    return modules


def first_tensor(args: Iterable[Any], kwargs: dict[str, Any]) -> Tensor:
    """Return a module's hidden states, which models pass by position or under various keywords."""
    return next(value for value in (*args, *kwargs.values()) if isinstance(value, Tensor))


def _on_rows(
    layer: Callable[[Tensor], Tensor], dtype: torch.dtype | None, /, *args: Any, **kwargs: Any
) -> Tensor:
    """Call one of our layers, which take a contiguous matrix, on hidden states of any shape."""
    x = first_tensor(args, kwargs)
    return layer(x.reshape(-1, x.shape[-1]).to(dtype).contiguous()).view(*x.shape[:-1], -1)


@dataclass(frozen=True)
class LinearSwap:
    """Linear modules that are called in turn on the same tensor. The first call runs one GEMM for all."""

    modules: tuple[str, ...]
    sizes: tuple[int, ...]

    def forwards(self, layers: Layers) -> Forwards:
        fused = partial(_on_rows, layers.linear(self.modules), layers.dtype)
        outputs: dict[str, Tensor] = {}

        def forward(module: str, x: Tensor) -> Tensor:
            if module == self.modules[0]:
                outputs.update(zip(self.modules, fused(x).split(list(self.sizes), -1), strict=True))
            return outputs.pop(module)

        return {module: partial(forward, module) for module in self.modules}


@dataclass(frozen=True)
class NormSwap:
    """An RMSNorm that multiplies by `weight + offset`."""

    module: str
    eps: float
    offset: float

    def build(self, layers: Layers) -> Norm:
        finish = partial(torch.add, other=self.offset) if self.offset else methodcaller("to", layers.dtype)
        return Norm(layers.vector(f"{self.module}.weight", finish), self.eps)

    def forwards(self, layers: Layers) -> Forwards:
        return {self.module: partial(_on_rows, partial(ops.rms_norm, norm=self.build(layers)), None)}


@dataclass(frozen=True)
class GatedNormSwap:
    """The RMSNorm at the end of a recurrent layer, which takes a gate as its second argument."""

    module: str
    eps: float
    # Mamba-2 multiplies by silu(gate), and then normalises each group of this size.
    group_size: int | None
    # Gated DeltaNet normalises, and then multiplies by this function of the gate.
    activation: Callable[[Tensor], Tensor] | None

    def forwards(self, layers: Layers) -> Forwards:
        norm = NormSwap(self.module, self.eps, offset=0).build(layers)

        def forward(x: Tensor, gate: Tensor) -> Tensor:
            rows, gates = (each.reshape(-1, x.shape[-1]).to(layers.dtype) for each in (x, gate))
            if self.activation:
                return ops.rms_norm(rows.contiguous(), norm).mul_(self.activation(gates)).view(x.shape)
            assert self.group_size
            return ops.gated_group_norm(rows.contiguous(), gates, norm, self.group_size).view(x.shape)

        return {self.module: forward}


@dataclass(frozen=True)
class MLPSwap:
    module: str
    gate_up: tuple[str, ...]
    down: str
    activation: Activation

    def build(self, layers: Layers) -> FeedForward:
        return MLP(layers.gate_up_linear(self.gate_up), layers.linear((self.down,)), self.activation)

    def forwards(self, layers: Layers) -> Forwards:
        return {self.module: partial(_on_rows, self.build(layers), layers.dtype)}


@dataclass(frozen=True)
class ExpertsSwap:
    """Stacked experts, to which the model's own router hands each token's experts and their weights."""

    module: str
    stacks: tuple[str, ...]  # the gate and up matrices, and the down matrices
    biases: tuple[str, ...]  # likewise, or empty
    num_experts: int
    top_k: int
    transposed: bool  # a matrix is [inputs, outputs]
    interleaved: bool  # gate and up outputs alternate
    activation: Activation

    def forwards(self, layers: Layers) -> Forwards:
        experts = layers.experts(self, MoERouting(self.top_k, renormalize=False, precomputed=True))

        def forward(x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
            weights = x.new_full((len(x), self.num_experts), -torch.inf, dtype=torch.float32)
            weights.scatter_(1, topk_ids.long(), topk_weights.float())
            return experts(x.to(layers.dtype).contiguous(), weights)

        return {self.module: forward}


@dataclass(frozen=True)
class MoESwap:
    """A whole MoE layer: a router whose rule our routing kernel has, the experts, and any shared expert."""

    module: str
    router: str
    routing: MoERouting
    correction_bias: str | None
    experts: ExpertsSwap
    shared_experts: MLPSwap | None

    def full_routing(self, layers: Layers) -> MoERouting:
        bias = layers.vector(self.correction_bias) if self.correction_bias else None
        return self.routing._replace(correction_bias=bias)

    def build(self, layers: Layers) -> FeedForward:
        # The families that route by sigmoids do so in float32, which a probe in float32 cannot see.
        router = layers.router(self.router, float32=self.routing.sigmoid)
        moe = MoE(router, layers.experts(self.experts, self.full_routing(layers)))
        return SharedExpertMoE(self.shared_experts.build(layers), moe) if self.shared_experts else moe

    def forwards(self, layers: Layers) -> Forwards:
        return {self.module: partial(_on_rows, self.build(layers), layers.dtype)}


@dataclass(frozen=True)
class AttentionSwap:
    """Fused QKV, an optional norm of each query and key head, optional RoPE, attention and its projection."""

    module: str
    qkv: tuple[str, ...]
    output: str
    head_norms: tuple[NormSwap, ...]  # of the queries and the keys, or empty
    rotary: Rotary | None
    sinks: str | None

    def build(self, layers: Layers) -> FeedForward:
        qkv_proj, o_proj = layers.linear(self.qkv), layers.linear((self.output,))
        norms = [norm.build(layers) for norm in self.head_norms]
        query_norm, key_norm = norms if norms else (None, None)
        sinks = layers.vector(self.sinks) if self.sinks else None
        attention = layers.attention(self.module, AttentionOptions(self.rotary, query_norm, key_norm, sinks))

        def attend(x: Tensor, norm: Norm | None = None, *, residual: Tensor | None = None) -> Tensor:
            return o_proj(attention(qkv_proj(x, norm=norm)), residual=residual)

        return attend

    def forwards(self, layers: Layers) -> Forwards:
        attend = partial(_on_rows, self.build(layers), layers.dtype)
        return {self.module: lambda *args, **kwargs: (attend(*args, **kwargs), None)}


@dataclass(frozen=True)
class BlockSwap:
    """A pre-norm decoder layer. Its norms and residual additions fuse into the GEMMs, as in our own Llama."""

    module: str
    attention_norm: NormSwap
    attention: AttentionSwap
    mlp_norm: NormSwap
    mlp: MLPSwap | MoESwap

    def forwards(self, layers: Layers) -> Forwards:
        attention_norm, attention = self.attention_norm.build(layers), self.attention.build(layers)
        mlp_norm, mlp = self.mlp_norm.build(layers), self.mlp.build(layers)

        def block(x: Tensor) -> Tensor:
            x = attention(x, attention_norm, residual=x)
            return mlp(x, mlp_norm, residual=x)

        return {self.module: partial(_on_rows, block, layers.dtype)}
