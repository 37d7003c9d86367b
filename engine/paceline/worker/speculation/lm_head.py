"""The LM head that drafts. With a large vocabulary it is most of a draft's cost, so it may have fewer bits.

Rounding can change a draft, and so the speed. It cannot change the output, which the model's own head gives.
"""

from dataclasses import replace

import torch
from torch import Tensor

from paceline.layers.linear import Linear
from paceline.layers.linear.gemm import GemmLinear, make_gemm_linear
from paceline.layers.linear.tensor_parallel import ColumnParallelLinear
from paceline.models.draft_head import DraftVocabulary
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.source import Source

QUANTIZERS = {"int4": OnlineQuantizer("int4", group=128), "int8": OnlineQuantizer("int8")}
MAX_QUANTIZED_TOKENS = 64  # beyond this, arithmetic and not memory limits the GEMM, so fewer bits are slower


class DraftLMHead:
    def __init__(
        self, vocabulary: DraftVocabulary, source: Source, vocab_size: int, quantization: str
    ) -> None:
        """`source` is the one that loaded the matrix, so that a weight update reaches the copy too."""
        self._target_ids, self._vocab_size = vocabulary.target_ids, vocab_size
        self._exact = self._cheap = vocabulary.lm_head
        if quantization in QUANTIZERS:
            self._cheap = _quantized(self._exact, source, QUANTIZERS[quantization])

    def __call__(self, hidden: Tensor) -> Tensor:
        """Return logits over the target's vocabulary: minus infinity for a token that the head lacks."""
        logits = (self._cheap if len(hidden) <= MAX_QUANTIZED_TOKENS else self._exact)(hidden)
        if self._target_ids is None:
            return logits
        everything = hidden.new_full((len(hidden), self._vocab_size), -torch.inf)
        return everything.index_copy_(1, self._target_ids, logits)


def _quantized(layer: Linear, source: Source, quantizer: OnlineQuantizer) -> Linear:
    """Return a copy with fewer bits, unless the matrix is quantised already, or packed for a CPU."""
    if isinstance(layer, ColumnParallelLinear):
        return replace(layer, layer=_quantized(layer.layer, source, quantizer))
    if isinstance(layer, GemmLinear) and isinstance(layer.weight, Tensor):
        weight = source.derive(quantizer, layer.weight)
        return make_gemm_linear(source.without_online_quantization(), weight, layer.bias)
    return layer
