"""LFM2 and LFM2-MoE: hybrids in which most layers are a short gated convolution."""

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear, load_row_parallel_linear
from paceline.layers.linear.loading import load_gate_up_linear
from paceline.layers.mlp import MLP, FeedForward
from paceline.layers.moe import load_experts, load_router, make_moe
from paceline.layers.norm import load_rms_norm
from paceline.layers.recurrent.conv import CausalConv
from paceline.models.hybrid import Hybrid, HybridBlock
from paceline.models.interfaces import SupportsParallelism
from paceline.weights.shards import concatenated, local_size
from paceline.weights.source import Source
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm

NORM_NAMES = {"input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm"}


class Lfm2Block(HybridBlock):
    recurrent_layer: CausalConv

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        input_gate, output_gate, values = self.in_proj(x, self.attention_norm).chunk(3, dim=1)
        return self.recurrent_layer(values, batch, gates=(input_gate, output_gate))

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        source = self.source / NORM_NAMES.get(name, name)
        return load_rms_norm(source, size or self.hidden_size, self.config.norm_eps)

    def load_full_attention(self, cos_sin: Tensor) -> None:
        source, head_size = self.source / "self_attn", cos_sin.shape[1]
        heads = source.shard.split(self.config.num_attention_heads)
        kv_heads = source.shard.split(self.config.num_key_value_heads)
        self.qkv_proj = self.load_qkv_proj(heads * head_size, kv_heads * head_size)
        self.attention = Attention(
            heads=local_size(heads),
            spec=CacheSpec(local_size(kv_heads), head_size),
            cos_sin=cos_sin,
            scale=head_size**-0.5,
            query_norm=self.load_norm("self_attn.q_layernorm", head_size),
            key_norm=self.load_norm("self_attn.k_layernorm", head_size),
        )
        inputs = self.config.num_attention_heads * head_size
        self.o_proj = load_row_parallel_linear(source, "out_proj", inputs, self.hidden_size)
        self.attention.load_scales(source)

    def load_recurrent_layer(self) -> None:
        source, hidden, bias = self.source / "conv", self.hidden_size, self.config.conv_bias
        channels = source.shard.split(hidden)
        self.in_proj = load_linear(
            source, hidden, {"in_proj": concatenated(channels, channels, channels)}, bias
        )
        self.recurrent_layer = CausalConv(source / "conv", channels, self.config.conv_L_cache, bias)
        self.o_proj = load_row_parallel_linear(source, "out_proj", hidden, hidden, bias)

    def load_mlp(self) -> FeedForward:
        config, size = self.config, self.config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if config.block_ffn_dim_multiplier is not None:
                size = int(config.block_ffn_dim_multiplier * size)
                size += -size % config.block_multiple_of
        return self.load_dense_mlp(size)

    def load_dense_mlp(self, size: int) -> FeedForward:
        source = self.source / "feed_forward"
        if size % source.shard.tp_size:  # the config need not state this size, so it was not checked earlier
            raise ConfigError(f"tensor_parallel_size {source.shard.tp_size} does not divide an MLP of {size}")
        return MLP(
            load_gate_up_linear(source, self.hidden_size, size, bias=False, names=("w1", "w3")),
            load_row_parallel_linear(source, "w2", size, self.hidden_size),
            "silu",
        )


class Lfm2MoeBlock(Lfm2Block):
    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "feed_forward", self.hidden_size
        if self.index < config.num_dense_layers:
            return self.load_dense_mlp(config.intermediate_size)
        bias = torch.empty(config.num_experts, dtype=torch.float32, device=source.device)
        routing = MoERouting(
            config.num_experts_per_tok,
            renormalize=config.norm_topk_prob,
            sigmoid=True,
            correction_bias=source.fill(bias, "expert_bias") if config.use_expert_bias else None,
            routed_scaling_factor=config.routed_scaling_factor,
        )
        experts = load_experts(
            source / "experts", config.num_experts, hidden, config.moe_intermediate_size, ("w1", "w3", "w2")
        )
        return make_moe(
            source, load_router(source, "gate", hidden, config.num_experts), experts, routing, "silu"
        )


class Lfm2(Hybrid, SupportsParallelism):
    block = Lfm2Block
    recurrent_types = ("conv",)

    def load_final_norm(self, source: Source) -> Norm:
        return load_rms_norm(self.decoder / "embedding_norm", self.config.hidden_size, self.config.norm_eps)


class Lfm2Moe(Lfm2, SupportsParallelism):
    block = Lfm2MoeBlock
