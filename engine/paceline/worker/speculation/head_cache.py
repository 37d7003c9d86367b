"""Fills a draft head's KV cache from the target's hidden states, after every step and under a CUDA graph."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from paceline.models.draft_head import DraftHead
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.worker.cuda_graphs import GraphCapturer, graph_sizes
from paceline.worker.inputs import BatchShape
from paceline.worker.kv_cache import KVCache
from paceline.worker.speculation.drafter import Target
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens


class HeadCacheFiller:
    def __init__(
        self,
        target: Target,
        head: DraftHead,
        caches: Sequence[KVCache],
        write: Callable[[Tensor, PagedTokens], None],
    ) -> None:
        """`write` caches the features of the target's last step, padding and rejected drafts included."""
        assert isinstance(target.model, SupportsAuxHiddenStates)
        self._target, self._head, self._write = target, head, write
        # All of a head's layers read one block table.
        self._block_table = target.slots.block_tables[caches[0].block_table_ids[head.attentions[0]]]
        shape = target.limits.max_num_batched_tokens, len(head.aux_layer_ids), target.hidden.shape[1]
        self._aux_hidden_states = target.hidden.new_zeros(shape)
        target.model.record_aux_hidden_states(head.aux_layer_ids, self._aux_hidden_states)
        self._graphs: dict[int, Callable[[], None]] = {}  # by the padded size of the target's step

    def __call__(self) -> None:
        num_tokens, like = self._target.inputs.shape.num_tokens, self._aux_hidden_states
        if graph := self._graphs.get(num_tokens):
            graph()
        else:
            ops.with_cpu_threads(like.device, like.dtype, partial(self._compute, num_tokens))

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        limits = self._target.limits
        sizes = {*graph_sizes(limits.max_num_logits), *graph_sizes(limits.max_num_batched_tokens)}
        for size in sorted(sizes, reverse=True):
            self._graphs[size] = capturer.capture(partial(self._compute, size))

    def _compute(self, num_tokens: int) -> None:
        layout = self._target.inputs.device_layout(BatchShape(num_tokens, 0, ()))
        features = self._head.compute_features(self._aux_hidden_states[:num_tokens].flatten(1))
        self._write(features, PagedTokens(layout.token_slots, layout.positions, self._block_table))
