"""The token embedding and the LM head, which may share one matrix."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from paceline.layers.collectives import all_reduce
from paceline.layers.linear import Linear, load_linear, make_linear
from paceline.layers.linear.cpu import CpuLinear, pack_for_cpu, uses_cpu_kernels
from paceline.layers.linear.tensor_parallel import ColumnParallelLinear
from paceline.weights.quantization.matrices import dequantize_weight
from paceline.weights.shards import Dim, local_range
from paceline.weights.source import Source
from paceline_kernels.cpu.calls import embed_cpu
from paceline_kernels.cpu.packing import PackedWeight


class Vocabulary:
    """A vocabulary-parallel embedding (`embed`) and LM head (`head`): each rank holds some of the tokens.

    In a pipeline only the first stage can embed, and only the last has the head.
    """

    head: Linear

    def __init__(self, source: Source, size: int, hidden: int, embedding: str, head: str, tied: bool) -> None:
        """`embedding` and `head` name the two modules in the checkpoint. `tied` is `tie_word_embeddings`."""
        self._shard = shard = source.shard
        tokens = shard.split_with_overlap(size)
        self._local_ids = local_range(tokens)
        # As in transformers, the checkpoint overrules the config: it may hold two different matrices, or
        # one under either name.
        tied = tied and not source.checkpoint.differ(f"{embedding}.weight", f"{head}.weight")
        if tied and f"{embedding}.weight" not in source and f"{head}.weight" in source:
            embedding = head
        if not (uses_cpu_kernels(source) and source.config.quantization == "int8"):
            source = source.without_online_quantization()

        if shard.is_first_stage or (tied and shard.is_last_stage):
            self._table = _load_table(source, embedding, tokens, hidden)
        if shard.pp_size > 1:
            source.skip_modules(embedding, head)
        if not shard.is_last_stage:
            return
        if tied:
            source.skip(f"{head}.weight")
            table = self._table
            self.head = make_linear(source, table) if isinstance(table, Tensor) else CpuLinear(table, None)
        else:
            self.head = load_linear(source, hidden, {head: tokens})
        if shard.tp_group:
            self.head = ColumnParallelLinear(self.head, shard, size)

    def embed(self, ids: Tensor) -> Tensor:
        if not self._shard.tp_group:
            return _look_up(self._table, ids)
        # Each rank looks up its own tokens and gives zeros for the rest, so the sum holds every embedding.
        on_other_rank = ids // len(self._local_ids) != self._shard.tp_rank
        embeddings = _look_up(self._table, (ids - self._local_ids.start).masked_fill_(on_other_rank, 0))
        return all_reduce(embeddings.masked_fill_(on_other_rank[:, None], 0), self._shard)


def load_embedding(source: Source, name: str, size: int, width: int) -> Callable[[Tensor], Tensor]:
    """Load a further embedding table, which every rank holds whole, as a function of token ids."""
    return partial(_look_up, _load_table(source.without_online_quantization(), name, size, width))


def _look_up(table: Tensor | PackedWeight, ids: Tensor) -> Tensor:
    return F.embedding(ids, table) if isinstance(table, Tensor) else embed_cpu(ids, table)


def _load_table(source: Source, name: str, tokens: Dim, hidden: int) -> Tensor | PackedWeight:
    """The CPU kernels look rows up in the packed matrix, so a tied head needs no second copy."""
    table = source.matrix(name, tokens, hidden)
    if uses_cpu_kernels(source):
        return pack_for_cpu(source, table)
    return table if isinstance(table, Tensor) else source.derive(dequantize_weight, table, source.dtype)
