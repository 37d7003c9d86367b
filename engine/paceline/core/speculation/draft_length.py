"""Chooses the draft length that gives the most tokens a second, from measured step times and acceptance."""

import math
from collections import defaultdict

import numpy as np

ACCEPTANCE_WINDOW = 24  # acceptance is averaged over about this many drafts, or one step's if it has more
TRIAL_SHARE = 0.01  # the share of time that trying other lengths is expected to waste
TRIAL_STEPS = 2  # the first step that drafts again is not timed, since a drafter may have to catch up
MAX_SLOWDOWN = 1.25  # an outlier counts as no more than this many times slower than the steps before it


class DraftLength:
    def __init__(self, max_drafts: int) -> None:
        self._lengths = sorted({0, max_drafts, *(2**power for power in range(max_drafts.bit_length()))})
        # For each draft position, the chance of acceptance once the drafts before it are accepted.
        self._acceptance = np.full(max_drafts, 0.5)
        self._seconds: dict[int, dict[int, float]] = defaultdict(dict)  # by batch size class, then length
        self._trial_budget = 0.0  # in steps' worth of time
        self._trial: list[int] = []  # the lengths of the coming steps
        self._tries_longer = True

    def choose(self, batch_size: int, max_drafts: int, timed: bool) -> int:
        """Return the next step's draft length.

        Only a `timed` step, which is one that does nothing but decode, may try a length that seems worse.
        """
        seconds = self._seconds[_size_class(batch_size)]
        lengths = [length for length in self._lengths if length <= max_drafts]
        if 0 not in seconds or len(lengths) == 1:
            return 0
        tokens_per_step = np.append(1, 1 + self._acceptance.cumprod().cumsum())
        speeds = {
            length: tokens_per_step[length] / seconds[length] for length in lengths if length in seconds
        }
        best = max(speeds, key=speeds.__getitem__)
        if not timed:
            return best
        if not self._trial:
            place = lengths.index(best)
            neighbours = [length for length in lengths[max(place - 1, 0) : place + 2] if length != best]
            longer, other = neighbours[-1], neighbours[-1 if self._tries_longer else 0]
            # Only a trial can show that another length has become better, as when drafts are accepted again.
            waste = TRIAL_STEPS * max(1 - speeds.get(other, 0) / speeds[best], 0.05)
            self._trial_budget += TRIAL_SHARE
            if longer not in speeds and tokens_per_step[longer] > 1.1 * tokens_per_step[best]:
                self._trial = [longer] * TRIAL_STEPS
            elif self._trial_budget >= waste:
                self._trial, self._trial_budget = [other] * TRIAL_STEPS, 0.0
                self._tries_longer = not self._tries_longer
        return min(self._trial.pop(), lengths[-1]) if self._trial else best

    def record_acceptance(self, num_drafts: np.ndarray, num_accepted: np.ndarray) -> None:
        """Learn from one step's sequences."""
        positions = np.arange(len(self._acceptance))[:, None]
        tried = ((positions < num_drafts) & (positions <= num_accepted)).sum(1)
        accepted = (positions < num_accepted).sum(1)
        self._acceptance += (accepted - tried * self._acceptance) / np.maximum(tried, ACCEPTANCE_WINDOW)
        longest = num_drafts.max()
        self._acceptance[longest:] = self._acceptance[longest - 1]  # assume that later drafts fare alike

    def record_time(self, batch_size: int, length: int, seconds: float) -> None:
        times = self._seconds[_size_class(batch_size)]
        before = times.get(length, seconds)
        times[length] = (before + min(seconds, before * MAX_SLOWDOWN)) / 2


def _size_class(batch_size: int) -> int:
    return round(2 * math.log2(batch_size))
