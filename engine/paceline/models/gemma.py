"""Gemma normalises what each half of a block adds. Gemma 2 caps its scores; Gemma 3 normalises heads."""

import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm


def load_norm(source: Source, name: str, size: int, eps: float) -> Norm:
    """Gemma stores each gain less one. Adding that back in 16 bits would round the gain away."""
    gain = source.fill(source.empty(size).float(), f"{name}.weight")
    source.checkpoint.wait()
    return Norm(gain + 1, eps)


class Gemma3Block(LlamaBlock):
    head_norms = True

    def norm(self, name: str, size: int | None = None) -> Norm:
        return load_norm(self.source, name, size or self.hidden, self.config.rms_norm_eps)

    def adjust(self) -> None:
        self.attention.scale = self.config.query_pre_attn_scalar**-0.5
        # Here the norm that Llama puts before its MLP does follow attention, as its name says.
        self.attended_norm, self.mlp_norm = self.mlp_norm, self.norm("pre_feedforward_layernorm")
        self.result_norm = self.norm("post_feedforward_layernorm")

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        added = ops.rms_norm(self.output(attended), self.attended_norm)
        result = self.mlp(ops.rms_norm(added, self.mlp_norm, residual=x))
        return x.add_(ops.rms_norm(result, self.result_norm))


class Gemma2Block(Gemma3Block):
    head_norms = False

    def adjust(self) -> None:
        super().adjust()
        self.attention.soft_cap = self.config.attn_logit_softcapping


class Gemma3(Llama, SupportsParallelism):
    block = Gemma3Block

    def load_norm(self, source: Source) -> Norm:
        return load_norm(source, "norm", self.config.hidden_size, self.config.rms_norm_eps)

    def embed(self, batch: Batch) -> Tensor:
        x = super().embed(batch)
        # The model was trained with the factor rounded to its own type.
        return x * torch.tensor(self.config.hidden_size**0.5, dtype=x.dtype).item()

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = super().logits(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class Gemma2(Gemma3, SupportsParallelism):
    block = Gemma2Block
