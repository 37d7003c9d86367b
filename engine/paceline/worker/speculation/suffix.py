"""Puts the scheduler's suffix drafts in their slots. core/speculation/suffix.py finds them."""

from paceline.layers.copies import upload
from paceline.step import SchedulerOutput
from paceline.worker.slots import DeviceSlots
from paceline.worker.speculation.drafter import Drafter
from paceline_kernels.slots import NUM_TOKENS


class SuffixDrafter(Drafter):
    def __init__(self, slots: DeviceSlots) -> None:
        self._slots = slots

    def propose(self, step: SchedulerOutput) -> None:
        if step.draft_tokens is None:
            return
        state = self._slots.state
        slots, positions, tokens = upload(step.draft_tokens, state).view(3, -1)
        # The steps in flight have sampled some of these positions since, and those tokens must stay.
        is_taken = positions < state[slots, NUM_TOKENS]
        self._slots.tokens[slots.masked_fill(is_taken, self._slots.scratch), positions] = tokens

    def dummy_run(self, num_tokens: int) -> None:
        pass
