"""Gemma 2 and 3, which also normalise the outputs of attention and of the MLP.

Gemma 2 soft-caps its attention scores. Gemma 3 has a norm on each query and key head instead.
"""

import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.norm import load_gemma_rms_norm
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm


class Gemma3Block(LlamaBlock):
    has_qk_norm = True

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        return load_gemma_rms_norm(self.source / name, size or self.hidden_size, self.config.rms_norm_eps)

    def adjust(self) -> None:
        self.attention.scale = self.config.query_pre_attn_scalar**-0.5
        # Llama's `post_attention_layernorm` normalises the MLP's input. Gemma's, attention's output.
        self.post_attention_norm = self.mlp_norm
        self.mlp_norm = self.load_norm("pre_feedforward_layernorm")
        self.post_mlp_norm = self.load_norm("post_feedforward_layernorm")

    def after_attention(self, x: Tensor, attn_output: Tensor) -> Tensor:
        attn_output = ops.rms_norm(self.o_proj(attn_output), self.post_attention_norm)
        mlp_input = ops.rms_norm(
            attn_output, self.mlp_norm, residual=x
        )  # adds to `x`, and normalises the sum
        return x.add_(ops.rms_norm(self.mlp(mlp_input), self.post_mlp_norm))


class Gemma2Block(Gemma3Block):
    has_qk_norm = False

    def adjust(self) -> None:
        super().adjust()
        self.attention.soft_cap = self.config.attn_logit_softcapping


class Gemma3(Llama, SupportsParallelism):
    block = Gemma3Block

    def load_final_norm(self, source: Source) -> Norm:
        return load_gemma_rms_norm(source, self.config.hidden_size, self.config.rms_norm_eps)

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        # The model was trained with this factor rounded to its own dtype.
        return x * torch.tensor(self.config.hidden_size**0.5, dtype=x.dtype).item()

    def logits(self, hidden: Tensor) -> Tensor:
        logits, soft_cap = super().logits(hidden), self.config.final_logit_softcapping
        return logits.div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else logits


class Gemma2(Gemma3, SupportsParallelism):
    block = Gemma2Block
