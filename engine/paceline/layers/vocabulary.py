"""The two ends of a language model: token ids to vectors, and vectors to logits."""

import torch.nn.functional as F
from torch import Tensor

from paceline.layers.linear import Linear, linear_from, load_linear
from paceline.layers.packed import PackedLinear, pack_weight, packs_weights
from paceline.weights.matrices import widen
from paceline.weights.source import Source
from paceline_kernels.cpu.calls import embed_cpu


class Vocabulary:
    def __init__(self, source: Source, size: int, hidden: int, embedding: str, head: str, tied: bool) -> None:
        packed = packs_weights(source)
        if not (packed and source.config.quantization == "int8"):
            source = source.unrounded
        table = source.matrix(embedding, size, hidden)
        # Rows are read back from a packed table, so that no second copy stays.
        self._table = pack_weight(source, table) if packed else widen(table, source.dtype)
        del table  # before the head takes as much again
        self.head: Linear
        if not tied:
            self.head = load_linear(source, hidden, {head: size})
            return
        source.skip(f"{head}.weight")
        held = self._table
        self.head = linear_from(source, held) if isinstance(held, Tensor) else PackedLinear(held, None)

    def embed(self, ids: Tensor) -> Tensor:
        table = self._table
        return F.embedding(ids, table) if isinstance(table, Tensor) else embed_cpu(ids, table)
