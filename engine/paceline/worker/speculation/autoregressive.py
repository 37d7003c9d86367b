"""The base of drafters that decode with a model of their own, one token after another.

The drafter works on a copy of the slots' state, so the tokens that it samples land where drafts belong. It
draws with the target's noise, and so agrees with the target more often than an independent draw would.
"""

from collections.abc import Sequence

import numpy as np

from paceline.models.interfaces import Model, is_capturable
from paceline.step import Limits, SchedulerOutput
from paceline.worker.cuda_graphs import GraphCapturer, PaddedGraphs
from paceline.worker.forward import ModelForward
from paceline.worker.kv_cache import KVCache
from paceline.worker.speculation.drafter import Drafter, Target, drafter_step
from paceline_kernels import ops


class AutoregressiveDrafter(Drafter):
    def __init__(
        self,
        target: Target,
        model: Model,
        hidden_size: int,
        caches: Sequence[KVCache],
        limits: Limits,
        decode_only: bool = False,
    ) -> None:
        """`caches` hold the model's layers, and `limits` are those of its own steps."""
        self._target, self._model, self._limits = target, model, limits
        self.caches = [cache for cache in caches if cache is not target.cache]
        self._slots = target.slots.with_own_state()
        self._hidden = target.hidden.new_zeros(limits.max_num_logits, hidden_size)
        self._forward = ModelForward(
            model,
            caches,
            self._slots,
            limits,
            self._hidden,
            num_in_flight=limits.queue_depth * 2 * target.limits.max_drafts,  # a draft sends up to twice
            decode_only=decode_only,
        )
        self._sample = PaddedGraphs(self._compute_and_sample)

    def propose(self, step: SchedulerOutput) -> None:
        if step.num_drafts is None:
            return
        self._slots.state.copy_(self._target.slots.state)
        for position in range(int(step.num_drafts.max())):
            drafting = step.num_drafts > position
            slots, seq_lens = step.slots[drafting], (step.seq_lens - step.num_drafts + position)[drafting]
            if position == 0:
                self._first_forward(slots, seq_lens)
            else:
                self._later_forward(slots, seq_lens, position)
            self._sample(len(slots))

    def dummy_run(self, num_tokens: int) -> None:
        self._forward.dummy_run(min(num_tokens, self._limits.max_num_batched_tokens))
        self._compute_and_sample(min(num_tokens, self._limits.max_num_seqs))

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        if is_capturable(self._model):
            self._forward.capture_graphs(capturer)
            self._sample.capture(capturer, self._limits.max_num_seqs)

    def _first_forward(self, slots: np.ndarray, seq_lens: np.ndarray) -> None:
        """Run the forward pass that gives each sequence's first draft."""
        self._forward.run(drafter_step(slots, seq_lens))

    def _later_forward(self, slots: np.ndarray, seq_lens: np.ndarray, num_drafted: int) -> None:
        """Run the forward pass that gives each sequence's next draft."""
        self._forward.run(drafter_step(slots, seq_lens))

    def _compute_and_sample(self, num_seqs: int) -> None:
        state, inputs = self._slots.state, self._forward.inputs
        slots = inputs.slots[:num_seqs]
        tokens = ops.sample(self._model.logits(self._hidden[:num_seqs]), state, slots)
        ops.advance_slots(state, self._slots.tokens, slots, inputs.query_start_loc, tokens)
