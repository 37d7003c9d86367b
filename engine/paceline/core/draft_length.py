"""How many tokens to draft a row: as many as give the most tokens a second, by what steps have measured."""

import math
from collections import defaultdict

import numpy as np

MEMORY = 24  # acceptance is averaged over about so many drafts, or over one step's if it has more
TRIAL_SHARE = 0.01  # of the time, what trying other lengths is expected to waste
TRIAL_STEPS = 2  # the first step that drafts again is not timed, since a drafter may have to catch up
NOISE = 1.25  # a step counts as no more than this many times slower than those before


class DraftLength:
    def __init__(self, most: int) -> None:
        self._lengths = sorted({0, most, *(2**power for power in range(most.bit_length()))})
        self._rates = np.full(most, 0.5)  # of the draft at each depth, once those before it are accepted
        self._seconds: dict[int, dict[int, float]] = defaultdict(dict)  # by batch size, then length
        self._allowance = 0.0  # the steps' worth of time that trials may waste
        self._trial: list[int] = []
        self._tries_longer = True

    def choose(self, rows: int, most: int, timed: bool) -> int:
        """Only a `timed` step, one that does nothing but decode, may try a length that seems worse."""
        seconds, lengths = self._seconds[_size_class(rows)], [each for each in self._lengths if each <= most]
        if 0 not in seconds or len(lengths) == 1:
            return 0
        gains = np.append(1, 1 + self._rates.cumprod().cumsum())
        speeds = {length: gains[length] / seconds[length] for length in lengths if length in seconds}
        best = max(speeds, key=speeds.__getitem__)
        if not timed:
            return best
        if not self._trial:
            place = lengths.index(best)
            neighbours = [length for length in lengths[max(place - 1, 0) : place + 2] if length != best]
            other = neighbours[-1 if self._tries_longer else 0]
            # Nothing else shows that a neighbour has become better: that drafts are accepted again, say.
            waste = TRIAL_STEPS * max(1 - speeds.get(other, 0) / speeds[best], 0.05)
            self._allowance += TRIAL_SHARE
            if neighbours[-1] not in speeds and gains[neighbours[-1]] > 1.1 * gains[best]:
                self._trial = [neighbours[-1]] * TRIAL_STEPS
            elif self._allowance >= waste:
                self._trial, self._allowance = [other] * TRIAL_STEPS, 0.0
                self._tries_longer = not self._tries_longer
        return min(self._trial.pop(), lengths[-1]) if self._trial else best

    def record_acceptance(self, depths: np.ndarray, gains: np.ndarray) -> None:
        """A step's entries: each one's depth, and whether it gained its token."""
        tried, deepest = (depths[1:] > 0) & (gains[:-1] > 0), depths.max()
        counts = np.bincount(depths[1:][tried] - 1, minlength=len(self._rates))
        accepted = np.bincount(depths[1:][tried] - 1, gains[1:][tried], len(self._rates))
        self._rates += (accepted - counts * self._rates) / np.maximum(counts, MEMORY)
        self._rates[deepest:] = self._rates[deepest - 1]  # the best guess is that acceptance goes on alike

    def record_time(self, rows: int, length: int, seconds: float) -> None:
        times = self._seconds[_size_class(rows)]
        before = times.get(length, seconds)
        times[length] = (before + min(seconds, before * NOISE)) / 2


def _size_class(rows: int) -> int:
    return round(2 * math.log2(rows))
