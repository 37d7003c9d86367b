"""How likely each request's next drafts are to be accepted, from all requests' record and from its own."""

import numpy as np

FIRST_RATE = 0.7  # the guess before any draft has been verified
MEMORY = 0.97  # the share of a depth's record that outlasts a step which tries it
REQUEST_MEMORY = 0.93  # the share of a request's own record that outlasts a step
# An estimate leans on the next more general one as if that had been seen in so many drafts.
DEPTH_PRIOR, REQUEST_PRIOR = 2.0, 5.0


class Acceptance:
    """A draft's depth is its index among its step's drafts. For a suffix draft, the match's length is added.

    Each depth has a rate: how often a draft there is accepted, once those before it are. A request adds to
    those rates the margin by which its own drafts have lately beaten them.
    """

    def __init__(self, num_slots: int, num_depths: int, guesses: np.ndarray | None = None) -> None:
        """Without `guesses` of the rates, a depth that is seldom tried is taken to be like the one before."""
        self._guesses = guesses
        self._rates = np.full(num_depths, FIRST_RATE) if guesses is None else guesses.copy()
        self._tried, self._accepted = np.zeros((2, num_depths))
        self._own_tried, self._own_surplus = np.zeros((2, num_slots))

    def reset(self, slot: int) -> None:
        self._own_tried[slot] = self._own_surplus[slot] = 0

    def chances(self, slots: np.ndarray, depths: np.ndarray) -> np.ndarray:
        """Return, for the drafts at `depths` [slots, drafts], the chance that each ends up in the output.

        Call it once a step, since it also ages these requests' records: one that gets no drafts returns to
        the common rates, and so is tried again.
        """
        self._own_tried[slots] *= REQUEST_MEMORY
        self._own_surplus[slots] *= REQUEST_MEMORY
        margins = self._own_surplus[slots] / (self._own_tried[slots] + REQUEST_PRIOR)
        return (self._rates[depths] + margins[:, None]).clip(0, 1).cumprod(1)

    def record(
        self, slots: np.ndarray, depths: np.ndarray, num_drafts: np.ndarray, num_accepted: np.ndarray
    ) -> None:
        indices, size = np.arange(depths.shape[1]), len(self._rates)
        accepted = indices < num_accepted[:, None]
        tried = indices < np.minimum(num_accepted + 1, num_drafts)[:, None]
        tries = np.bincount(depths[tried], minlength=size)
        memory = np.where(tries, MEMORY, 1)
        self._tried = memory * self._tried + tries
        self._accepted = memory * self._accepted + np.bincount(depths[accepted], minlength=size)
        rate = FIRST_RATE
        for depth, (hits, count) in enumerate(
            zip(self._accepted.tolist(), self._tried.tolist(), strict=True)
        ):
            guess = rate if self._guesses is None else self._guesses[depth]
            self._rates[depth] = rate = (hits + DEPTH_PRIOR * guess) / (count + DEPTH_PRIOR)
        self._own_tried[slots] += tried.sum(1)
        self._own_surplus[slots] += num_accepted - (self._rates[depths] * tried).sum(1)
