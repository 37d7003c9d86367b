"""Qwen3.5 and Qwen3.6, dense and MoE: hybrids in which three layers of four are Gated DeltaNet.

The others are Qwen3's attention, with an output gate and RoPE on part of each head. Every norm outside Gated
DeltaNet multiplies by `1 + weight`. Images go through Qwen3-VL's tower.
"""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear, load_row_parallel_linear
from paceline.layers.mlp import MLP, FeedForward, load_mlp
from paceline.layers.moe import Router, load_experts, load_router, make_moe
from paceline.layers.norm import load_gemma_rms_norm
from paceline.layers.recurrent.gated_delta_net import GatedDeltaNet
from paceline.models.hybrid import Hybrid, HybridBlock
from paceline.models.interfaces import SupportsParallelism
from paceline.models.mtp import MTPLayout
from paceline.models.qwen_vl import Qwen3VLBase
from paceline.weights.model_config import ModelConfig, require_nonzero
from paceline.weights.shards import Dim, full_size, local_size
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm

DEFAULT_MROPE_SECTION = (11, 11, 10)

# From hidden states and the norm to apply first, to Gated DeltaNet's inputs: qkv, z, b and a.
InputProjection = Callable[[Tensor, Norm], tuple[Tensor, ...]]


class Qwen3_5Block(HybridBlock):
    has_qk_norm = True
    recurrent_layer: GatedDeltaNet

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        qkv, z, b, a = self.in_proj(x, self.attention_norm)
        return self.recurrent_layer(qkv, z, b, a, batch)

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        return load_gemma_rms_norm(self.source / name, size or self.hidden_size, self.config.rms_norm_eps)

    def load_full_attention(self, cos_sin: Tensor) -> None:
        super().load_full_attention(cos_sin)
        self.attention.has_output_gate = True

    def load_recurrent_layer(self) -> None:
        source = self.source / "linear_attn"
        self.recurrent_layer = layer = GatedDeltaNet(self.config, source)
        self.in_proj = self.load_in_proj(source, layer)
        self.o_proj = load_row_parallel_linear(source, "out_proj", full_size(layer.z_size), self.hidden_size)

    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        return super().load_qkv_proj(q_size * 2, kv_size)  # each head's query is followed by its gate

    def load_in_proj(self, source: Source, layer: GatedDeltaNet) -> InputProjection:
        wide = {"in_proj_qkv": layer.qkv_size, "in_proj_z": layer.z_size}
        narrow = {"in_proj_b": layer.value_heads, "in_proj_a": layer.value_heads}
        if source.checkpoint.format:  # quantised checkpoints keep the narrow ones in 16 bits
            return split_projections(
                layer, *(load_linear(source, self.hidden_size, each) for each in (wide, narrow))
            )
        linear = load_linear(source, self.hidden_size, wide | narrow)
        sizes = list(map(local_size, (wide | narrow).values()))
        return lambda x, norm: linear(x, norm).split_with_sizes(sizes, dim=1)


def split_projections(layer: GatedDeltaNet, qkvz_proj: Linear, ba_proj: Linear) -> InputProjection:
    """Return the input projection that is made of these two layers."""
    sizes = local_size(layer.qkv_size), local_size(layer.z_size)
    return lambda x, norm: (
        *qkvz_proj(x, norm).split_with_sizes(sizes, dim=1),
        *ba_proj(x, norm).chunk(2, dim=1),
    )


@dataclass(frozen=True)
class GatedSharedExpertMoE:
    """An MoE layer beside a shared expert, whose output is scaled by a sigmoid of the token."""

    routed_experts: FeedForward
    shared_expert: MLP
    shared_expert_gate: Router

    def __call__(self, x: Tensor, norm: Norm | None = None, *, residual: Tensor | None = None) -> Tensor:
        x = ops.rms_norm(x, norm) if norm else x
        # Scaling before the down projection, which is linear, lets that add to the residual.
        shared = self.shared_expert
        inner = shared.gate_up_proj(x, activation=shared.activation)
        gate = self.shared_expert_gate(x).expand_as(inner)[..., None]  # as if each element were a head
        residual = shared.down_proj(ops.sigmoid_gate(inner, gate), residual=residual)
        return self.routed_experts(x, residual=residual)


class Qwen3_5MoeBlock(Qwen3_5Block):
    def load_mlp(self) -> FeedForward:
        return self.load_moe(renormalize=True)

    def load_moe(self, renormalize: bool) -> FeedForward:
        config, source, hidden = self.config, self.source / "mlp", self.hidden_size
        shared_size = require_nonzero(config, "shared_expert_intermediate_size")
        routed_experts = make_moe(
            source,
            load_router(source, "gate", hidden, config.num_experts),
            load_experts(source / "experts", config.num_experts, hidden, config.moe_intermediate_size),
            MoERouting(config.num_experts_per_tok, renormalize=renormalize),
            get_activation(config.hidden_act),
        )
        return GatedSharedExpertMoE(
            routed_experts,
            load_mlp(source / "shared_expert", hidden, shared_size, config.hidden_act),
            load_router(source, "shared_expert_gate", hidden, 1),
        )


class Qwen3_5Text(Hybrid, SupportsParallelism):
    block = Qwen3_5Block
    allows_partial_rotary = True

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        super().__init__(config, source, context)
        source.skip_modules("mtp")  # it is loaded only to speculate

    def mtp_layout(self) -> MTPLayout:
        full = [index for index, each in enumerate(self.layer_types()) if each == "full_attention"]
        return MTPLayout.qwen(max(full, default=0))

    def load_final_norm(self, source: Source) -> Norm:
        return load_gemma_rms_norm(source, self.config.hidden_size, self.config.rms_norm_eps)


class Qwen3_5MoeText(Qwen3_5Text, SupportsParallelism):
    block = Qwen3_5MoeBlock


class Qwen3_5(Qwen3VLBase, Qwen3_5Text, SupportsParallelism):
    default_mrope_section = DEFAULT_MROPE_SECTION


class Qwen3_5Moe(Qwen3VLBase, Qwen3_5MoeText, SupportsParallelism):
    default_mrope_section = DEFAULT_MROPE_SECTION
