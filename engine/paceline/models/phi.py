"""Phi-3 and Phi-4: Llama with its projections stored fused. Some rotate only part of each head."""

from paceline.layers.activation import get_activation
from paceline.layers.linear import Linear, load_row_parallel_linear
from paceline.layers.linear.stored_layouts import load_stored_fused_linear, load_stored_gate_up_linear
from paceline.layers.mlp import MLP, FeedForward
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.shards import Dim, concatenated


class Phi3Block(LlamaBlock):
    def has_bias(self, part: str) -> bool:
        return False

    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        outputs = concatenated(q_size, kv_size, kv_size)
        return load_stored_fused_linear(self.source / "self_attn", "qkv_proj", self.hidden_size, outputs)

    def load_mlp(self) -> FeedForward:
        source, intermediate_size = self.source / "mlp", self.config.intermediate_size
        if source.checkpoint.format and "gate_proj.qweight" in source:  # GPTQModel stores them apart
            return super().load_mlp()
        return MLP(
            load_stored_gate_up_linear(source, "gate_up_proj", self.hidden_size, intermediate_size),
            load_row_parallel_linear(source, "down_proj", intermediate_size, self.hidden_size),
            get_activation(self.config.hidden_act),
        )


class Phi3(Llama, SupportsParallelism):
    block = Phi3Block
    allows_partial_rotary = True
