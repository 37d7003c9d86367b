"""DeepSeek V2 and V3: multi-head latent attention (MLA), and MoE with shared experts and grouped routing."""

import math
from dataclasses import replace
from typing import ClassVar

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.activation import get_activation
from paceline.layers.attention.mla import MLAttention
from paceline.layers.attention.paged import CacheSpec
from paceline.layers.linear import load_linear, load_row_parallel_linear
from paceline.layers.mlp import FeedForward, load_mlp
from paceline.layers.moe import SharedExpertMoE, load_experts, load_router, make_moe
from paceline.layers.norm import load_rms_norm
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.models.mtp import MTPLayout
from paceline.weights.model_config import ModelConfig, require_nonzero
from paceline.weights.shards import local_size
from paceline.weights.source import Source
from paceline_kernels.moe.routing import MoERouting

MLA_NORM_EPS = 1e-6  # the norms of MLA's two latents do not follow the config's rms_norm_eps


class DeepseekV2Block(LlamaBlock):
    def load_attention(self, cos_sin: Tensor, window: int | None) -> None:
        """Load MLA. `qkv_proj` gives the queries (or their latent), the KV latent and the rotary key."""
        if window:
            raise ConfigError("a sliding window is not supported with latent attention (MLA)")
        config, source, bias = self.config, self.source / "self_attn", self.config.attention_bias
        q_lora_rank, kv_lora_rank = config.q_lora_rank, config.kv_lora_rank
        nope_dim, rope_dim, v_dim = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        if bias and not q_lora_rank:  # q_proj has no bias, and we fuse it with a projection that has
            raise ConfigError("attention_bias is not supported without a q_lora_rank")
        heads = source.shard.split(config.num_attention_heads)
        q_size = heads * (nope_dim + rope_dim)

        outputs = {"q_a_proj": q_lora_rank} if q_lora_rank else {"q_proj": q_size}
        outputs["kv_a_proj_with_mqa"] = kv_lora_rank + rope_dim
        self.qkv_proj = load_linear(source, self.hidden_size, outputs, bias)
        q_a_norm, q_b_proj = None, None
        if q_lora_rank:
            q_a_norm = load_rms_norm(source / "q_a_layernorm", q_lora_rank, MLA_NORM_EPS)
            q_b_proj = load_linear(source, q_lora_rank, {"q_b_proj": q_size})
        # MLA absorbs this matrix into the queries and the output, head by head, so it cannot stay quantised.
        kv_b_proj = source.dequantized("kv_b_proj", heads * (nope_dim + v_dim), kv_lora_rank)
        self.attention = MLAttention(
            heads=local_size(heads),
            spec=CacheSpec(1, kv_lora_rank + rope_dim, kv_lora_rank=kv_lora_rank),
            cos_sin=cos_sin,
            scale=(nope_dim + rope_dim) ** -0.5 * self.yarn_mscale() ** 2,
            query_norm=q_a_norm,
            latent_norm=load_rms_norm(source / "kv_a_layernorm", kv_lora_rank, MLA_NORM_EPS),
            query_up=q_b_proj,
            kv_up=kv_b_proj.view(local_size(heads), nope_dim + v_dim, kv_lora_rank),
            interleaved=getattr(config, "rope_interleave", True),
        )
        self.attention.load_scales(source)
        self.o_proj = load_row_parallel_linear(
            source, "o_proj", config.num_attention_heads * v_dim, self.hidden_size, bias
        )

    def yarn_mscale(self) -> float:
        rope = self.config.rope_parameters
        if rope.get("rope_type", "default") == "default":
            return 1
        return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(rope.get("factor") or 1, 1))

    def load_routing(self) -> MoERouting:
        config = self.config
        if config.norm_topk_prob:  # transformers ignores it, and DeepSeek's own code does not
            raise ConfigError("norm_topk_prob is not supported for DeepSeek V2")
        routing = MoERouting(
            config.num_experts_per_tok, renormalize=False, routed_scaling_factor=config.routed_scaling_factor
        )
        if config.topk_method == "greedy":
            return routing
        return routing._replace(num_groups=config.n_group, topk_groups=config.topk_group)

    def load_mlp(self) -> FeedForward:
        if self.index < self.config.first_k_dense_replace:
            return super().load_mlp()
        return load_deepseek_moe(self, self.load_routing())


class DeepseekV3Block(DeepseekV2Block):
    def load_routing(self) -> MoERouting:
        return load_deepseek_v3_routing(self.config, self.source / "mlp.gate")


class DeepseekV2(Llama, SupportsParallelism):
    block = DeepseekV2Block
    # The values that we implement, of settings that transformers' model may ignore and other code reads.
    supported_settings: ClassVar[dict[str, tuple[object, ...]]] = {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
        "moe_layer_freq": (1,),
        "rope_interleave": (True,),
    }

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        for name, supported in self.supported_settings.items():
            if (value := getattr(config, name, supported[0])) not in supported:
                raise ConfigError(f"{name} {value} is not supported for {config.model_type}")
        if source.config.kv_cache_dtype != "auto" or source.config.batch_invariant:
            setting = "batch_invariant" if source.config.batch_invariant else "an FP8 kv_cache_dtype"
            raise ConfigError(
                f"{setting} is not supported with the latent attention (MLA) of {config.model_type}"
            )
        super().__init__(config, source, context)
        self.skip_mtp_layers(getattr(config, "num_nextn_predict_layers", 0))


class DeepseekV3(DeepseekV2, SupportsParallelism):
    block = DeepseekV3Block
    supported_settings = DeepseekV2.supported_settings | {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "rope_interleave": (True, False, None),
    }

    def mtp_layout(self) -> MTPLayout:
        return MTPLayout.deepseek(self)


def load_deepseek_moe(block: LlamaBlock, routing: MoERouting) -> FeedForward:
    """Load a block's routed and shared experts."""
    config, source, hidden = block.config, block.source / "mlp", block.hidden_size
    num_experts, expert_size = config.n_routed_experts, config.moe_intermediate_size
    shared_size = expert_size * require_nonzero(config, "n_shared_experts")
    return SharedExpertMoE(
        load_mlp(source / "shared_experts", hidden, shared_size, config.hidden_act, block.has_bias("mlp")),
        make_moe(
            source,
            load_router(source, "gate", hidden, num_experts, float32=True),
            load_experts(source / "experts", num_experts, hidden, expert_size),
            routing,
            get_activation(config.hidden_act),
        ),
    )


def load_deepseek_v3_routing(config: ModelConfig, gate: Source) -> MoERouting:
    """Load routing by sigmoid scores, within the best groups, with a bias that balances the experts' load."""
    gate = replace(gate, dtype=torch.float32)
    return MoERouting(
        config.num_experts_per_tok,
        renormalize=config.norm_topk_prob,
        sigmoid=True,
        correction_bias=gate.tensor("e_score_correction_bias", config.n_routed_experts),
        num_groups=config.n_group,
        topk_groups=config.topk_group,
        routed_scaling_factor=config.routed_scaling_factor,
    )
