"""The LM head that drafts. With a large vocabulary it is most of a draft's cost, so it may have fewer bits.

Rounding can change a draft, and so the speed. It cannot change the output, which the model's own head gives.
"""

from dataclasses import replace

import torch
from torch import Tensor

from paceline.layers.linear import Linear
from paceline.layers.linear.gemm import GemmLinear
from paceline.layers.linear.tensor_parallel import ColumnParallelLinear
from paceline.models.draft_head import DraftVocabulary
from paceline.weights.quantization.online import OnlineQuantizer
from paceline_kernels.quant.layout import Quantized

QUANTIZERS = {"int4": OnlineQuantizer("int4", group=128), "int8": OnlineQuantizer("int8")}
MAX_QUANTIZED_TOKENS = 64  # beyond this, arithmetic and not memory limits the GEMM, so fewer bits are slower


class DraftLMHead:
    def __init__(self, vocabulary: DraftVocabulary, vocab_size: int, quantization: str) -> None:
        """The weights must have arrived. One that is quantised already, or packed for a CPU, is kept."""
        self._target_ids, self._vocab_size = vocabulary.target_ids, vocab_size
        self._exact = self._cheap = vocabulary.lm_head
        self._quantizer = QUANTIZERS.get(quantization)
        if weight := self._quantize():
            self._cheap = _with_weight(self._exact, weight)
        self._quantized_weight = weight

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return logits over the target's vocabulary: minus infinity for a token that the head lacks."""
        logits = (self._cheap if len(hidden) <= MAX_QUANTIZED_TOKENS else self._exact)(hidden)
        if self._target_ids is None:
            return logits
        everything = hidden.new_full((len(hidden), self._vocab_size), -torch.inf)
        return everything.index_copy_(1, self._target_ids, logits)

    def requantize(self) -> None:
        """Follow a change of the weights. The copy stays in place, where CUDA graphs read it."""
        if self._quantized_weight and (weight := self._quantize()):
            self._quantized_weight.codes.copy_(weight.codes)
            self._quantized_weight.scales.copy_(weight.scales)

    def _quantize(self) -> Quantized | None:
        layer = self._exact.layer if isinstance(self._exact, ColumnParallelLinear) else self._exact
        if not (self._quantizer and isinstance(layer, GemmLinear) and isinstance(layer.weight, Tensor)):
            return None
        weight = self._quantizer(layer.weight)
        return weight if isinstance(weight, Quantized) else None


def _with_weight(layer: Linear, weight: Quantized) -> Linear:
    if isinstance(layer, ColumnParallelLinear):
        return replace(layer, layer=_with_weight(layer.layer, weight))
    assert isinstance(layer, GemmLinear)
    return replace(layer, weight=weight)
