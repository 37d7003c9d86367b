"""Drafts with a DFlash head: one forward pass and one sampling for all of a step's drafts."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.copies import upload
from paceline.models.dflash import DFlash
from paceline.step import SchedulerOutput
from paceline.worker.cuda_graphs import GraphCapturer, PaddedGraphs
from paceline.worker.forward import ModelForward
from paceline.worker.kv_cache import KVCache
from paceline.worker.speculation.drafter import Drafter, Target, drafter_step
from paceline.worker.speculation.head_cache import HeadCacheFiller
from paceline.worker.speculation.lm_head import DraftLMHead
from paceline_kernels import ops
from paceline_kernels.slots import NUM_TOKENS


class DFlashDrafter(Drafter):
    """It is also the `Model` of its own forward pass, whose runs are those that the target then verifies."""

    def __init__(self, target: Target, head: DFlash, lm_head: DraftLMHead, caches: Sequence[KVCache]) -> None:
        self.head, self.attentions, self.logits, self.caches = head, head.attentions, lm_head, caches
        self._slots, max_tokens = target.slots, target.limits.max_num_logits
        self._hidden = target.hidden.new_zeros(max_tokens, head.hidden_size)
        self._lookahead = target.slots.state.new_zeros(max_tokens)
        self._rows = torch.arange(max_tokens, dtype=torch.int32, device=self._hidden.device)
        limits = replace(target.limits, max_num_batched_tokens=max_tokens)
        self._forward = ModelForward(self, caches, target.slots, limits, self._hidden, decode_only=True)
        self._sample = PaddedGraphs(self._compute_and_sample)
        self._fill_cache = HeadCacheFiller(target, head, caches, head.write_cache)

    def propose(self, step: SchedulerOutput) -> None:
        if step.num_drafts is None:
            return
        drafting = step.num_drafts > 0
        query_lens = step.query_lens[drafting]
        ends = query_lens.cumsum()
        lookahead = np.zeros(len(self._lookahead), np.int32)
        lookahead[: ends[-1]] = ends.repeat(query_lens) - 1 - np.arange(ends[-1])
        self._lookahead.copy_(upload(lookahead, self._lookahead))
        own = drafter_step(step.slots[drafting], step.seq_lens[drafting], query_lens)
        self._forward.run(replace(own, num_drafts=query_lens - 1))
        self._sample(int(ends[-1]))

    def forward(self, batch: Batch) -> Tensor:
        num_tokens = len(batch.ids)
        is_draft = self._forward.inputs.logits_offsets[:num_tokens] > 0
        return self.head.forward(batch, is_draft, self._lookahead[:num_tokens])

    def observe(self, held_slots: np.ndarray | None) -> None:
        self._fill_cache()

    def dummy_run(self, num_tokens: int) -> None:
        self._forward.dummy_run(min(num_tokens, len(self._hidden)))
        self._compute_and_sample(min(num_tokens, len(self._hidden)))
        self._fill_cache()

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        self._forward.capture_graphs(capturer)
        self._sample.capture(capturer, len(self._hidden))
        self._fill_cache.capture_graphs(capturer)

    def _compute_and_sample(self, num_tokens: int) -> None:
        """Draw each draft with the noise that the target will have there, and write it in its place."""
        inputs = self._forward.inputs
        slots, offsets = inputs.logits_slots[:num_tokens], inputs.logits_offsets[:num_tokens]
        state = self._slots.state.index_select(0, slots)
        positions = state[:, NUM_TOKENS].add_((offsets - 1).clamp_(min=0))
        drafts = ops.sample(self.logits(self._hidden[:num_tokens]), state, self._rows[:num_tokens])
        # A run's first token is no draft, so what was drawn there goes to the scratch slot, past the one
        # token that padding reads.
        self._slots.tokens[slots.masked_fill(offsets == 0, self._slots.scratch), positions] = drafts
