"""Phi-3 and Phi-4 are Llama with fused matrices. Some rotate only part of each head."""

import torch

from paceline.layers.linear import Linear, linear_from, load_linear
from paceline.layers.linear.lora import adapted
from paceline.layers.mlp import FeedForward, Mlp, activation_named
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.lora import Part
from paceline.weights.quantization.matrices import alternate, combine
from paceline.weights.shards import cut, whole
from paceline_kernels.quant.layout import Weight


class Phi3Block(LlamaBlock):
    def has_bias(self, part: str) -> bool:
        return False

    def load_qkv(self, queries: int, keys: int) -> Linear:
        name, outputs = "self_attn.qkv_proj", queries + keys + keys
        weight, rows = self.source.matrix(name, outputs, self.hidden), torch.arange(outputs)
        size = whole(queries) // self.config.num_attention_heads
        rotated = int(size * self.config.rope_parameters.get("partial_rotary_factor", 1))
        if rotated < size:
            # Our RoPE pairs the two halves of a head. Moving queries and keys alike changes no score.
            (low, high), (early, late) = torch.arange(rotated).chunk(2), torch.arange(rotated, size).chunk(2)
            heads = rows[: queries + keys].view(-1, size)
            heads.copy_(heads[:, torch.cat([low, early, high, late])])
            self.source.checkpoint.wait()
            weight = weight[rows]
        return adapted(self.source, linear_from(self.source, weight), self._part(name, outputs, rows))

    def load_mlp(self) -> FeedForward:
        source, inner = self.source / "mlp", self.share(self.config.intermediate_size)
        if source.checkpoint.format and "gate_proj.qweight" in source:  # GPTQModel stores them apart
            return super().load_mlp()
        up: Weight
        if stored := source.quantized("gate_up_proj", inner + inner, self.hidden):
            up = combine([stored[:inner], stored[inner:]], alternate)
        else:
            up = source.gated("gate_up_proj.weight", inner + inner, self.hidden)
        part = self._part("gate_up_proj", inner + inner, alternate(list(torch.arange(2 * inner).chunk(2))))
        return Mlp(
            adapted(source, linear_from(source, up), part),
            load_linear(source, inner, {"down_proj": self.hidden}),
            activation_named(self.config.hidden_act),
        )

    def _part(self, name: str, outputs: int, order: torch.Tensor) -> Part:
        stored = whole(outputs)
        return Part(name, (stored, self.hidden), rows=cut(torch.arange(stored), [outputs])[order])


class Phi3(Llama, SupportsParallelism):
    block = Phi3Block
    rotates_part = True
