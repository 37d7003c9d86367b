"""Jamba: a hybrid of the first Mamba and attention without RoPE, in which some MLPs are MoE layers."""

from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear, load_row_parallel_linear
from paceline.layers.mlp import FeedForward, load_mlp
from paceline.layers.moe import load_experts, load_router, make_moe
from paceline.layers.recurrent.mamba1 import Mamba1
from paceline.models.hybrid import Hybrid, HybridBlock
from paceline.models.interfaces import SupportsParallelism
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm


class JambaBlock(HybridBlock):
    recurrent_layer: Mamba1

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        return self.recurrent_layer(self.in_proj(x, self.attention_norm), batch)

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        return super().load_norm("pre_ff_layernorm" if name == "post_attention_layernorm" else name, size)

    def load_recurrent_layer(self) -> None:
        config, source, bias = self.config, self.source / "mamba", self.config.mamba_proj_bias
        sizes = {"dt": config.mamba_dt_rank, "b": config.mamba_d_state, "c": config.mamba_d_state}
        self.recurrent_layer = layer = Mamba1(
            source,
            channels=config.mamba_expand * self.hidden_size,
            state_size=config.mamba_d_state,
            dt_rank=config.mamba_dt_rank,
            conv_width=config.mamba_d_conv,
            conv_bias=config.mamba_conv_bias,
            activation=config.hidden_act,
            norms=[self.load_norm(f"mamba.{name}_layernorm", size) for name, size in sizes.items()],
        )
        self.in_proj = load_linear(source, self.hidden_size, {"in_proj": layer.input_size}, bias)
        self.o_proj = load_row_parallel_linear(source, "out_proj", layer.output_size, self.hidden_size, bias)

    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "feed_forward", self.hidden_size
        if (num_experts := config.layers_num_experts[self.index]) == 1:
            return load_mlp(source, hidden, config.intermediate_size, config.hidden_act)
        return make_moe(
            source,
            load_router(source, "router", hidden, num_experts),
            load_experts(source / "experts", num_experts, hidden, config.intermediate_size),
            MoERouting(config.num_experts_per_tok, renormalize=False),
            get_activation(config.hidden_act),
        )


class Jamba(Hybrid, SupportsParallelism):
    block = JambaBlock

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        config.rope_parameters = {}  # the config has none, and Llama's attention reads them
        super().__init__(config, source, context)

    def load_final_norm(self, source: Source) -> Norm:
        return super().load_final_norm(self.decoder / "final_layernorm")

    def uses_rope(self) -> bool:
        return False
