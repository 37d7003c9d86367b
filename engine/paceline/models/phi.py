"""Phi-3 and Phi-4: Llama with its projections stored fused. Some rotate only part of each head."""

import torch
from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.linear import Linear, load_row_parallel_linear
from paceline.layers.linear.stored_layouts import load_stored_fused_linear, load_stored_gate_up_linear
from paceline.layers.mlp import FeedForward, GatedMLP
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.shards import Dim, concatenated, full_size, local_size


class Phi3Block(LlamaBlock):
    def has_bias(self, part: str) -> bool:
        return False

    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        outputs = concatenated(q_size, kv_size, kv_size)
        head_size = full_size(q_size) // self.config.num_attention_heads
        rotary_size = int(head_size * self.config.rope_parameters.get("partial_rotary_factor", 1))
        row_order = None
        if rotary_size < head_size:  # permuting queries and keys alike changes no attention score
            row_order = torch.arange(local_size(outputs))
            heads = row_order[: local_size(q_size) + local_size(kv_size)].view(-1, head_size)
            heads.copy_(heads[:, _partial_rotary_order(head_size, rotary_size)])
        source = self.source / "self_attn"
        return load_stored_fused_linear(source, "qkv_proj", self.hidden_size, outputs, row_order)

    def load_mlp(self) -> FeedForward:
        source, intermediate_size = self.source / "mlp", self.config.intermediate_size
        if source.checkpoint.format and "gate_proj.qweight" in source:  # GPTQModel stores them apart
            return super().load_mlp()
        return GatedMLP(
            load_stored_gate_up_linear(source, "gate_up_proj", self.hidden_size, intermediate_size),
            load_row_parallel_linear(source, "down_proj", intermediate_size, self.hidden_size),
            get_activation(self.config.hidden_act),
        )


class Phi3(Llama, SupportsParallelism):
    block = Phi3Block
    allows_partial_rotary = True


def _partial_rotary_order(head_size: int, rotary_size: int) -> Tensor:
    """Return the order of a head's elements that puts each half of its rotated part where our RoPE wants it.

    Phi rotates the first `rotary_size` elements. Our RoPE rotates the start of each half of the head.
    """
    rotated = torch.arange(rotary_size).chunk(2)
    unrotated = torch.arange(rotary_size, head_size).chunk(2)
    return torch.cat([rotated[0], unrotated[0], rotated[1], unrotated[1]])
