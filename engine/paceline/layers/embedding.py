"""The two ends of a language model: token ids to vectors, and vectors to logits."""

import torch.nn.functional as F
from torch import Tensor

from paceline.layers.collectives import ColumnParallelLinear, all_reduce
from paceline.layers.linear import Linear, linear_from, load_linear
from paceline.layers.linear.cpu import PackedLinear, pack_weight, packs_weights
from paceline.weights.quantization.matrices import widen
from paceline.weights.shards import held_range
from paceline.weights.source import Source
from paceline_kernels.cpu.calls import embed_cpu


class Vocabulary:
    """Ranks share out the tokens. Only a pipeline's first stage can embed, and only its last has the head."""

    head: Linear

    def __init__(self, source: Source, size: int, hidden: int, embedding: str, head: str, tied: bool) -> None:
        self._shard = shard = source.shard
        packed, own = packs_weights(source), shard.covering(size)
        self._own = held_range(own)
        # As in transformers, what is stored outranks the config: two matrices, or one under either name.
        tied = tied and not source.checkpoint.differ(f"{embedding}.weight", f"{head}.weight")
        if tied and f"{embedding}.weight" not in source and f"{head}.weight" in source:
            embedding = head
        if not (packed and source.config.quantization == "int8"):
            source = source.unrounded
        if not shard.stage or (tied and shard.is_last):
            table = source.matrix(embedding, own, hidden)
            # Rows are read back from a packed table, so that no second copy stays.
            self._table = pack_weight(source, table) if packed else widen(table, source.dtype)
            del table  # before the head takes as much again
        if shard.stages > 1:
            source.skip_all(embedding, head)
        if not shard.is_last:
            return
        if tied:
            source.skip(f"{head}.weight")
            held = self._table
            self.head = linear_from(source, held) if isinstance(held, Tensor) else PackedLinear(held, None)
        else:
            self.head = load_linear(source, hidden, {head: own})
        if shard.group:
            self.head = ColumnParallelLinear(self.head, shard, size)

    def embed(self, ids: Tensor) -> Tensor:
        if not self._shard.group:
            return self._look_up(ids)
        elsewhere = ids // len(self._own) != self._shard.rank
        vectors = self._look_up((ids - self._own.start).masked_fill_(elsewhere, 0))
        return all_reduce(vectors.masked_fill_(elsewhere[:, None], 0), self._shard)

    def _look_up(self, ids: Tensor) -> Tensor:
        table = self._table
        return F.embedding(ids, table) if isinstance(table, Tensor) else embed_cpu(ids, table)
