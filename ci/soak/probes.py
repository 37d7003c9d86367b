"""Holds each probe to its first answer under the same weights, whatever the load and the caches."""

from collections.abc import Iterable

from ci.soak.cases import Case
from ci.soak.replies import Choice, require

# How far rounding may move a log-probability. It differs with the batch, most in 16 bits.
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-4, 0.1


class Probes:
    def __init__(self, dtype: str) -> None:
        self.largest_error = 0.0
        self._is_exact = dtype == "float32"
        self._first_answers: dict[tuple[bytes, int], Choice] = {}  # by request and version of the weights

    def record(self, case: Case, answer: Choice, version: int) -> None:
        self._first_answers[case.request, version] = answer
        earlier = self._first_answers.get((case.request, version - 1))
        require(not earlier or earlier.logprobs != answer.logprobs, "new weights gave the old answer")

    def check(self, case: Case, answer: Choice, versions: Iterable[int]) -> None:
        """Require the answer of one of these versions, or its beginning if the request was aborted."""
        firsts = [self._first_answers.get((case.request, version)) for version in versions]
        if None in firsts:  # its failure has been reported
            return
        error = min(self._error(first, answer) for first in filter(None, firsts))
        tolerance = EXACT_TOLERANCE if self._is_exact else ROUNDED_TOLERANCE
        require(error <= tolerance, f"a probe's log-probabilities are {error:.2g} from its first answer's")
        self.largest_error = max(self.largest_error, error)

    def _error(self, first: Choice, answer: Choice) -> float:
        """Compare the best log-probability at each position, as far as the two have the same context."""
        error = 0.0
        for index, (token, own) in enumerate(zip(first.token_ids, answer.token_ids, strict=False)):
            error = max(error, abs(first.best_logprobs[index] - answer.best_logprobs[index]))
            if token != own:  # rounding may break a tie the other way, and in 16 bits many draws are ties
                return max(error, abs(first.logprobs[index] - answer.logprobs[index]) * self._is_exact)
            error = max(error, abs(first.logprobs[index] - answer.logprobs[index]))
        return error
