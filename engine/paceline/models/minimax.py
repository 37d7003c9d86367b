"""MiniMax-M2: Mixtral with sigmoid routing, partial RoPE, and a QK norm across all of a token's heads."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.collectives import all_reduce
from paceline.layers.linear.base import Linear, UnfusedLinear
from paceline.layers.mlp import FeedForward
from paceline.layers.moe import load_experts, load_router, make_moe
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.models.mixtral import GATE_UP_DOWN
from paceline.weights.model_config import ModelConfig
from paceline.weights.shards import Dim, Shard
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm


@dataclass(frozen=True)
class NormedQKVLinear(UnfusedLinear):
    """The QKV projection, and then one RMSNorm over all the query heads and one over all the key heads."""

    qkv_proj: Linear
    norms: tuple[Norm, Norm]  # with this rank's part of the weights
    shard: Shard

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        q_size, kv_size = (len(each.weight) for each in self.norms)
        *parts, values = self.qkv_proj(x, norm).split([q_size, kv_size, kv_size], dim=1)
        if self.shard.tp_group:
            parts = self._normalize_across_ranks(parts)
        else:
            parts = [
                ops.rms_norm(part.contiguous(), each) for part, each in zip(parts, self.norms, strict=True)
            ]
        return torch.cat([*parts, values], dim=1)

    def _normalize_across_ranks(self, parts: list[Tensor]) -> list[Tensor]:
        # The mean of the ranks' means is also right where several ranks hold the same KV head.
        local = torch.stack([part.float().square().mean(1, keepdim=True) for part in parts])
        mean_squares = all_reduce(local, self.shard) / self.shard.tp_size
        return [
            (part * (mean_square + norm.eps).rsqrt() * norm.weight).to(part.dtype)
            for part, mean_square, norm in zip(parts, mean_squares, self.norms, strict=True)
        ]


class MiniMaxM2Block(LlamaBlock):
    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        source, eps = self.source / "self_attn", self.config.rms_norm_eps
        query_norm = Norm(source.tensor("q_norm.weight", q_size), eps)
        key_norm = Norm(source.tensor("k_norm.weight", kv_size), eps)
        return NormedQKVLinear(super().load_qkv_proj(q_size, kv_size), (query_norm, key_norm), source.shard)

    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "block_sparse_moe", self.hidden_size
        num_experts = config.num_local_experts
        bias = replace(source, dtype=torch.float32).tensor("e_score_correction_bias", num_experts)
        return make_moe(
            source,
            load_router(source, "gate", hidden, num_experts, float32=True),
            load_experts(source / "experts", num_experts, hidden, config.intermediate_size, GATE_UP_DOWN),
            MoERouting(config.num_experts_per_tok, sigmoid=True, correction_bias=bias),
            get_activation(config.hidden_act),
        )


class MiniMaxM2(Llama, SupportsParallelism):
    block = MiniMaxM2Block
    allows_partial_rotary = True

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if rotary_dim := getattr(config, "rotary_dim", None):  # transformers 5.17 does not read it
            config.rope_parameters.setdefault("partial_rotary_factor", rotary_dim / config.head_dim)
        super().__init__(config, source, context)
        self.skip_mtp_layers(getattr(config, "num_mtp_modules", 0))
