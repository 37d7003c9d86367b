"""Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without RoPE, an MLP and an MoE layer.

The MLPs and the experts have no gate, and a squared ReLU.
"""

from dataclasses import dataclass

from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.batch import Batch
from paceline.layers.linear import Linear, load_linear, load_row_parallel_linear
from paceline.layers.mlp import MLP, FeedForward
from paceline.layers.moe import (
    MoE,
    RoutedExperts,
    SharedExpertMoE,
    load_experts,
    load_router,
    make_experts,
)
from paceline.layers.recurrent.mamba2 import Mamba2
from paceline.layers.rope import identity_rope_table
from paceline.models.deepseek import load_deepseek_v3_routing
from paceline.models.interfaces import SupportsParallelism
from paceline.models.mamba import Mixer, MixerStack, SequenceMixer
from paceline.weights.model_config import ModelConfig, require_nonzero
from paceline.weights.shards import local_size
from paceline.weights.source import Source
from paceline_kernels.norm import Norm


@dataclass(frozen=True)
class FeedForwardMixer:
    layer: FeedForward

    def __call__(self, x: Tensor, norm: Norm, batch: Batch) -> Tensor:
        return self.layer(x, norm, residual=x)


@dataclass(frozen=True)
class LatentExperts:
    """Experts that work on a narrower projection of the hidden states (latent MoE). The router does not."""

    to_latent: Linear
    experts: RoutedExperts
    from_latent: Linear

    def __call__(self, x: Tensor, router_logits: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.from_latent(self.experts(self.to_latent(x), router_logits), residual=residual)


class NemotronH(MixerStack, SupportsParallelism):
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if config.mlp_hidden_act != "relu2":
            raise ConfigError(f"Nemotron-H with mlp_hidden_act {config.mlp_hidden_act} is not supported")
        self._no_rope = identity_rope_table(config.head_dim, context, source.device)
        super().__init__(config, source, context)
        source.skip_modules("mtp")  # the multi-token prediction head

    def load_mixer(self, source: Source, index: int) -> Mixer:
        match layer_type := self.config.layers_block_type[index]:
            case "mamba" | "linear_attention":
                return self.with_projections(source, self._load_mamba(source))
            case "attention" | "full_attention":
                return self._load_attention(source)
            case "mlp":
                return FeedForwardMixer(self._load_mlp(source, self.config.intermediate_size))
            case "moe":
                return FeedForwardMixer(self._load_moe(source))
        raise ConfigError(f"Nemotron-H with layers of type {layer_type} is not supported")

    def _load_mamba(self, source: Source) -> Mamba2:
        config = self.config
        return Mamba2(
            source,
            num_heads=config.mamba_num_heads,
            head_size=config.mamba_head_dim,
            num_groups=config.n_groups,
            state_size=config.ssm_state_size,
            conv_width=config.conv_kernel,
            conv_bias=config.use_conv_bias,
            activation=config.mamba_hidden_act,
            dt_limits=config.time_step_limit,
            eps=config.layer_norm_epsilon,
        )

    def _load_attention(self, source: Source) -> Mixer:
        config, hidden, head_size = self.config, self.config.hidden_size, self.config.head_dim
        heads = source.shard.split(config.num_attention_heads)
        kv_heads = source.shard.split(config.num_key_value_heads)
        spec = CacheSpec(local_size(kv_heads), head_size)
        attention = Attention(local_size(heads), spec, self._no_rope, head_size**-0.5)
        attention.load_scales(source)
        qkv = {"q_proj": heads * head_size, "k_proj": kv_heads * head_size, "v_proj": kv_heads * head_size}
        return SequenceMixer(
            load_linear(source, hidden, qkv),
            attention,
            load_row_parallel_linear(source, "o_proj", config.num_attention_heads * head_size, hidden),
        )

    def _load_mlp(self, source: Source, size: int) -> FeedForward:
        hidden, bias = self.config.hidden_size, self.config.mlp_bias
        return MLP(
            load_linear(source, hidden, {"up_proj": source.shard.split(size)}, bias),
            load_row_parallel_linear(source, "down_proj", size, hidden, bias),
            "relu2",
        )

    def _load_moe(self, source: Source) -> FeedForward:
        config, hidden, latent = self.config, self.config.hidden_size, self.config.moe_latent_size
        num_experts, routing = config.n_routed_experts, load_deepseek_v3_routing(config, source / "gate")
        weights = load_experts(
            source / "experts",
            num_experts,
            latent or hidden,
            config.moe_intermediate_size,
            names=("up_proj", "down_proj"),
        )
        experts = make_experts(source, weights, routing, "relu2")
        if latent:
            experts = LatentExperts(
                load_linear(source, hidden, {"fc1_latent_proj": latent}, config.mlp_bias),
                experts,
                load_linear(source, latent, {"fc2_latent_proj": hidden}, config.mlp_bias),
            )
        shared_size = require_nonzero(config, "moe_shared_expert_intermediate_size")
        return SharedExpertMoE(
            self._load_mlp(source / "shared_experts", shared_size),
            MoE(load_router(source, "gate", hidden, num_experts, float32=True), experts),
        )
