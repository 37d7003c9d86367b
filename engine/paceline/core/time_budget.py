"""Cuts prompts into chunks that keep a step near a target time, while other requests are decoding.

A step's time is the gap between two tokens of every stream in it. A budget of tokens cannot bound that: a
token's cost depends on the model and the device, and grows with its position.
"""

import numpy as np

from paceline.core.slots import RequestSlots
from paceline.core.step_time import StepCosts, StepTimeModel

# A longer queue than this shows that the engine is saturated, and the target grows in proportion to it.
SHORT_QUEUE = 32
MAX_ROUNDING_UP = 1.2


class TimeBudget:
    """The time that one step has left for prompt tokens."""

    def __init__(self, seconds: float, costs: StepCosts, num_decodes: int) -> None:
        self.is_spent = False
        self._seconds, self._costs = seconds, costs
        self._num_decodes = self._num_tokens = num_decodes

    def take(self, start: int, wanted: int) -> int:
        """Spend time on up to `wanted` prompt tokens from the position `start`, and return how many.

        That is at least one, until the budget is spent.
        """
        if self.is_spent:
            return 0
        total = self._num_tokens + self._costs.longest_chunk(start, max(self._seconds, 0))
        if total >= 3 * self._num_decodes:  # otherwise rounding down could leave prompts nothing
            total = round_step_size(total)
        room = max(int(total) - self._num_tokens, 1)
        length = min(wanted, room)
        self.is_spent = length == room
        self._num_tokens += length
        self._seconds -= self._costs.of_chunk(start, length)
        return length


class StepTimeTarget:
    def __init__(self, seconds: float, efficient_tokens: int, slots: RequestSlots) -> None:
        self.model = StepTimeModel(efficient_tokens)
        self._seconds, self._efficient_tokens, self._slots = seconds, efficient_tokens, slots

    def budget(self, wanted: np.ndarray, num_waiting: int) -> TimeBudget | None:
        """Return the next step's budget, or None if there is no prompt, or no stream for it to stall.

        `wanted` has the tokens that each running request would compute.
        """
        if not (num_waiting or (wanted > 1).any()):
            return None
        slots, running, costs = self._slots, self._slots.running, self.model.costs
        lengths = slots.num_expected_tokens[running]
        # This includes those that sit this step out, for a token mask or a pipeline.
        is_decoding = lengths - slots.num_computed_tokens[running] == 1
        if not (is_decoding & (lengths < slots.max_num_tokens[running])).any():
            return None
        decode_lens = lengths[wanted == 1]
        decoding = len(decode_lens) * costs.token + int(decode_lens.sum()) * costs.decode_key
        target = self._seconds * max(num_waiting / SHORT_QUEUE, 1)
        within_target = target - costs.fixed - decoding if self.model.is_measured else 0
        # Throughput comes before the target. Prompts get enough of a step to be worth reading the weights
        # for, and no less than decoding takes.
        seconds = max(within_target, self._efficient_tokens * costs.token, decoding)
        return TimeBudget(seconds, costs, len(decode_lens))


def round_step_size(num_tokens: float) -> int:
    """Round to one of 1, 2, 3, 4, 6, 8, 12, ..., 768, 1024, 2048, 3072, 4096, 5120, ...

    These fill a GEMM's tiles, a GPU's waves of them, and a CUDA graph.
    """
    most = max(int(num_tokens * MAX_ROUNDING_UP), 1)
    unit = 1024 if most >= 1024 else 1 << max(most.bit_length() - 2, 0)
    return most // unit * unit
