"""Drafts with a head that runs token by token on the target's hidden states: MTP, or EAGLE-3."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.models.draft_head import AutoregressiveHead
from paceline.step import SchedulerOutput
from paceline.worker.cuda_graphs import GraphCapturer
from paceline.worker.kv_cache import KVCache
from paceline.worker.speculation.autoregressive import AutoregressiveDrafter
from paceline.worker.speculation.drafter import Target
from paceline.worker.speculation.head_cache import HeadCacheFiller
from paceline.worker.speculation.lm_head import DraftLMHead
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens


class DraftStep:
    """A head as a `Model` that takes each request's newest token."""

    def __init__(self, head: AutoregressiveHead, lm_head: DraftLMHead, features: Tensor) -> None:
        self._head, self.attentions, self.logits = head, head.attentions, lm_head
        self.features = features  # by request slot, those of the token before its newest

    def forward(self, batch: Batch) -> Tensor:
        (tokens,) = batch.groups
        # A token is cached one position back, where its features came from.
        shifted = tokens._replace(positions=(tokens.positions - 1).clamp_(min=0))
        features = self.features.index_select(0, tokens.request_slots)
        hidden, features = self._head.forward(features, replace(batch, groups=[shifted]))
        self.features[tokens.request_slots] = features
        return hidden


class EagleDrafter(AutoregressiveDrafter):
    def __init__(
        self, target: Target, head: AutoregressiveHead, lm_head: DraftLMHead, caches: Sequence[KVCache]
    ) -> None:
        self.head, self.lm_head = head, lm_head
        # By request slot, the features of the last token that the target has computed.
        self._last_features = target.hidden.new_zeros(len(target.slots.state), head.hidden_size)
        self._step = DraftStep(head, lm_head, self._last_features.clone())
        limits = replace(target.limits, max_drafts=0, max_num_batched_tokens=target.limits.max_num_seqs)
        super().__init__(target, self._step, head.hidden_size, caches, limits, decode_only=True)
        self._fill_cache = HeadCacheFiller(target, head, caches, self._write_cache)

    def propose(self, step: SchedulerOutput) -> None:
        if step.num_drafts is not None:
            self._step.features.copy_(self._last_features)
            super().propose(step)

    def observe(self, held_slots: np.ndarray | None) -> None:
        self._fill_cache()

    def dummy_run(self, num_tokens: int) -> None:
        super().dummy_run(num_tokens)
        self._fill_cache()

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        super().capture_graphs(capturer)
        self._fill_cache.capture_graphs(capturer)

    def _write_cache(self, features: Tensor, tokens: PagedTokens) -> None:
        slots = self._target.slots
        next_ids = ops.gather_head_inputs(
            slots.state, slots.tokens, tokens.request_slots, tokens.positions, features, self._last_features
        )
        self.head.write_cache(next_ids, features, tokens)
