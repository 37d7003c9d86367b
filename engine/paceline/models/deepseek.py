"""DeepSeek V2 and V3 have latent attention, and experts of which some serve every token."""

import math
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.mla import MLAttention
from paceline.layers.attention.paged import CacheSpec
from paceline.layers.linear import load_linear
from paceline.layers.mlp import (
    FeedForward,
    activation_named,
    load_experts,
    load_mlp,
    load_router,
    mixture_from,
)
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels.moe.routing import Routing
from paceline_kernels.norm import Norm

Choices = dict[str, tuple[object, ...]]
LATENT_EPS = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True)
class SharedAndRouted:
    shared: FeedForward
    routed: FeedForward

    def __call__(self, x: Tensor, norm: Norm | None = None, *, residual: Tensor | None = None) -> Tensor:
        shared = self.shared(x, norm)  # first, since `residual` may be `x`
        return self.routed(x, norm, residual=residual).add_(shared)


class DeepseekV2Block(LlamaBlock):
    def load_attention(self, cos_sin: Tensor, window: int | None) -> None:
        config, source, bias = self.config, self.source / "self_attn", self.config.attention_bias
        heads, rank, latent = self.share(config.num_attention_heads), config.q_lora_rank, config.kv_lora_rank
        plain, rotary, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
        queries = heads * (plain + rotary)
        first = {"q_a_proj": rank} if rank else {"q_proj": queries}
        self.qkv = load_linear(source, self.hidden, first | {"kv_a_proj_with_mqa": latent + rotary}, bias)
        up = source.values("kv_b_proj", heads * (plain + value), latent).view(heads, -1, latent)
        self.attention = MLAttention(
            int(heads),
            CacheSpec(1, latent + rotary, window, latent),
            cos_sin,
            (plain + rotary) ** -0.5 * self.yarn_gain() ** 2,
            Norm(source.tensor("q_a_layernorm.weight", rank), LATENT_EPS) if rank else None,
            latent_norm=Norm(source.tensor("kv_a_layernorm.weight", latent), LATENT_EPS),
            query_up=load_linear(source, rank, {"q_b_proj": queries}) if rank else None,
            key_up=up[:, :plain],
            value_up=up[:, plain:],
            interleaved=getattr(config, "rope_interleave", True),
        )
        self.attention.load_scales(source)
        self.output = load_linear(source, heads * value, {"o_proj": self.hidden}, bias)

    def yarn_gain(self) -> float:
        rope = self.config.rope_parameters
        return 1 + 0.1 * (rope.get("mscale_all_dim") or 0) * math.log(max(rope.get("factor") or 1, 1))

    def routing(self) -> Routing:
        config = self.config
        if config.norm_topk_prob:  # transformers ignores it, and DeepSeek's own code does not
            raise ConfigError("norm_topk_prob is not supported for DeepSeek V2")
        routing = Routing(config.num_experts_per_tok, renormalize=False, gain=config.routed_scaling_factor)
        if config.topk_method == "greedy":
            return routing
        return routing._replace(groups=config.n_group, kept_groups=config.topk_group)

    def load_mlp(self) -> FeedForward:
        config, source = self.config, self.source / "mlp"
        if self.index < config.first_k_dense_replace:
            return super().load_mlp()
        count, inner = config.n_routed_experts, config.moe_intermediate_size
        width, bias = inner * config.n_shared_experts, self.has_bias("mlp")
        return SharedAndRouted(
            load_mlp(source / "shared_experts", self.hidden, width, config.hidden_act, bias),
            mixture_from(
                source,
                load_router(source, "gate", self.hidden, count, float32=True),
                load_experts(source / "experts", count, self.hidden, inner),
                self.routing(),
                activation_named(config.hidden_act),
            ),
        )


class DeepseekV3Block(DeepseekV2Block):
    def routing(self) -> Routing:
        config, gate = self.config, replace(self.source / "mlp.gate", dtype=torch.float32)
        return Routing(
            config.num_experts_per_tok,
            config.norm_topk_prob,
            sigmoid=True,
            bias=gate.tensor("e_score_correction_bias", config.n_routed_experts),
            groups=config.n_group,
            kept_groups=config.topk_group,
            gain=config.routed_scaling_factor,
        )


class DeepseekV2(Llama, SupportsParallelism):
    block = DeepseekV2Block
    # What a config may say of its experts, where transformers' own code never looks.
    choices: ClassVar[Choices] = {
        "scoring_func": ("softmax",),
        "topk_method": ("greedy", "group_limited_greedy"),
    }

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        for name, known in (self.choices | {"moe_layer_freq": (1,)}).items():
            if (value := getattr(config, name, known[0])) not in known:
                raise ConfigError(f"{name} {value} is not supported for {config.model_type}")
        if source.config.kv_cache_dtype != "auto" or source.config.batch_invariant:
            setting = "batch_invariant" if source.config.batch_invariant else "an FP8 kv_cache_dtype"
            raise ConfigError(f"{setting} is not supported with the latent attention of {config.model_type}")
        super().__init__(config, source, context)
        # The layers past the last predict further tokens, for speculation.
        for extra in range(getattr(config, "num_nextn_predict_layers", 0)):
            source.checkpoint.skip_matching(rf"^model\.layers\.{config.num_hidden_layers + extra}\.")


class DeepseekV3(DeepseekV2, SupportsParallelism):
    block = DeepseekV3Block
    choices: ClassVar[Choices] = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}
