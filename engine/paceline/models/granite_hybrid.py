"""Granite 4: a hybrid of Mamba-2 and attention, usually without RoPE, with Granite's multipliers."""

from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear, load_row_parallel_linear
from paceline.layers.linear.stored_layouts import load_stored_gate_up_linear
from paceline.layers.mlp import MLP, FeedForward
from paceline.layers.moe import SharedExpertMoE
from paceline.layers.recurrent.mamba2 import Mamba2
from paceline.models.granite import Granite, GraniteMoeBlock
from paceline.models.hybrid import Hybrid, HybridBlock
from paceline.models.interfaces import SupportsParallelism
from paceline.weights.model_config import require_nonzero


class GraniteHybridBlock(HybridBlock, GraniteMoeBlock):
    recurrent_layer: Mamba2

    def mix(self, x: Tensor, batch: Batch) -> Tensor:
        return self.recurrent_layer(self.in_proj(x, self.attention_norm), batch)

    def adjust(self) -> None:
        if self.has_kv_cache:
            super().adjust()

    def load_recurrent_layer(self) -> None:
        config, source, bias = self.config, self.source / "mamba", self.config.mamba_proj_bias
        self.recurrent_layer = layer = Mamba2(
            source,
            num_heads=config.mamba_n_heads,
            head_size=config.mamba_d_head,
            num_groups=config.mamba_n_groups,
            state_size=config.mamba_d_state,
            conv_width=config.mamba_d_conv,
            conv_bias=config.mamba_conv_bias,
            activation=config.hidden_act,
            dt_limits=config.time_step_limit,
            eps=config.rms_norm_eps,
        )
        self.in_proj = load_linear(source, self.hidden_size, {"in_proj": layer.input_size}, bias)
        self.o_proj = load_row_parallel_linear(source, "out_proj", layer.output_size, self.hidden_size, bias)

    def load_mlp(self) -> FeedForward:
        source, size = self.source / "shared_mlp", require_nonzero(self.config, "shared_intermediate_size")
        shared = MLP(
            load_stored_gate_up_linear(source, "input_linear", self.hidden_size, size),
            load_row_parallel_linear(source, "output_linear", size, self.hidden_size),
            get_activation(self.config.hidden_act),
        )
        return SharedExpertMoE(shared, super().load_mlp()) if self.config.num_local_experts else shared


class GraniteHybrid(Hybrid, Granite, SupportsParallelism):
    block = GraniteHybridBlock
    recurrent_types = ("linear_attention", "mamba")

    def uses_rope(self) -> bool:
        return self.config.position_embedding_type == "rope"
