"""Chooses each request's draft length, so that the step gives the most tokens for its time.

A draft is worth verifying if its chance of acceptance is above its price: the tokens that the batch would
make in the time that it takes. Every longest length is costed with those drafts, and the best is taken.
"""

import numpy as np

from paceline.core.speculation.step_cost import StepCost, size_class

TRIAL_SHARE = 0.004  # the share of time that trying other lengths is expected to waste
NEW_SIZE_BUDGET = 0.25  # in steps' worth of time: what trials may waste at once on a batch size that is new
MIN_TRIAL_WASTE = 0.1


class DraftLengths:
    def __init__(self, trial_steps: int = 1) -> None:
        self.cost = StepCost()
        self._trial_steps = trial_steps
        self._trial_budget = 0.0  # in steps' worth of time
        self._trial: list[int] = []  # the lengths of the coming steps
        self._tries_longer = True
        self._seen_sizes: set[int] = set()

    def choose(self, chances: np.ndarray, batch_size: int, room: int, may_try: bool) -> np.ndarray:
        """Return a length for each row of `chances`, [requests, drafts], which is -1 where no draft can be.

        The lengths sum to at most `room`. If `may_try`, they are sometimes ones that seem worse, since only a
        trial can show that costs or acceptance have changed.
        """
        costs, kept = self.cost.costs(batch_size), likeliest(chances, room)
        speed = 1.0  # over plain decoding's
        for _ in range(2):  # the price depends on the speed, and the speed on the drafts that are bought
            bought = kept & (chances > speed * costs[2])
            speeds = _speeds(chances, bought, costs, batch_size)
            longest = int(speeds.argmax())
            speed = speeds[longest]
            if not longest:
                break
        if may_try and self._can_afford_a_trial(batch_size):
            self._plan_trial(longest, _speeds(chances, kept, costs, batch_size) / speed)
        if may_try and self._trial:
            bought, longest = kept, self._trial.pop()
        return bought[:, :longest].sum(1)

    def _can_afford_a_trial(self, batch_size: int) -> bool:
        """Add this step's share to the budget, and return whether that pays for the cheapest trial."""
        if (size := size_class(batch_size)) not in self._seen_sizes:
            self._seen_sizes.add(size)
            self._trial_budget = max(self._trial_budget, NEW_SIZE_BUDGET)
        self._trial_budget += TRIAL_SHARE
        return not self._trial and self._trial_budget >= self._trial_steps * MIN_TRIAL_WASTE

    def _plan_trial(self, best: int, relative_speeds: np.ndarray) -> None:
        """Try a longer and a shorter length in turn, once the budget pays for what that should lose."""
        longer = min(max(2 * best, 1), len(relative_speeds) - 1)
        other = longer if longer > best and (self._tries_longer or not best) else best * 2 // 3
        waste = self._trial_steps * max(1 / relative_speeds[other] - 1, MIN_TRIAL_WASTE)
        if self._trial_budget >= waste:
            self._trial_budget -= waste
            self._trial, self._tries_longer = [other] * self._trial_steps, not self._tries_longer


def likeliest(chances: np.ndarray, count: int) -> np.ndarray:
    """Mark the possible drafts, or the `count` likeliest if there are more. Earlier drafts win ties."""
    possible = chances >= 0
    if possible.sum() <= count:
        return possible
    marked = np.zeros(chances.size, bool)
    marked[np.argsort(-chances.T.ravel(), kind="stable")[:count]] = True
    return marked.reshape(chances.shape[::-1]).T


def _speeds(chances: np.ndarray, drafted: np.ndarray, costs: np.ndarray, batch_size: int) -> np.ndarray:
    """Return the speed over plain decoding's, if the `drafted` are cut to a length of 0, 1, 2 and so on."""
    counts = drafted.sum(0)
    tokens = 1 + (chances * drafted).sum(0).cumsum() / batch_size
    times = 1 + costs[0] + costs[1] * np.arange(1, len(counts) + 1) + costs[2] * counts.cumsum() / batch_size
    return np.append(1.0, tokens / times)
