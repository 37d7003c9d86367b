"""The requests of a pass as a record holds them: one column for each time and each count."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np

TIMES = ("due", "ready", "taken", "sent", "first", "last", "end")


def _no_column() -> np.ndarray:
    """Stand in for a column that older records lack. `Requests` fills it with its usual value."""
    return np.empty(0)


@dataclass
class Requests:
    """Columns with one entry a request. Times are seconds from the start of the pass; NaN if never."""

    due: np.ndarray
    """When the schedule wanted it sent."""
    ready: np.ndarray
    """When it was due and had a slot under the concurrency cap."""
    taken: np.ndarray
    """When the client began to handle it. The time from here to `sent` went on connecting."""
    sent: np.ndarray
    first: np.ndarray
    """When its first token arrived."""
    last: np.ndarray
    """When its last token arrived."""
    end: np.ndarray
    """When its finish reason, its whole unstreamed reply or its failure arrived."""
    input_tokens: np.ndarray
    output_tokens: np.ndarray
    cached_tokens: np.ndarray
    wanted_input: np.ndarray
    """The prompt tokens that the server should count, or 0 if that is unknown, as with media."""
    wanted_output: np.ndarray
    """The output tokens that were asked for, or 0 if there is nothing to check."""
    estimated: np.ndarray
    """True where the server gave no usage, and the tokenizer counted."""
    group: np.ndarray
    """In a latency test, the number of its batch. In any other, its priority."""
    error: np.ndarray
    """The cause of a failure, or the empty string."""
    gap_counts: np.ndarray
    gaps: np.ndarray
    """The seconds between token chunks, of all requests in turn: request i has `gap_counts[i]` of them."""
    first_chunk_tokens: np.ndarray = field(default_factory=_no_column)
    """How many tokens the first chunk held, summed over its choices."""
    choices: np.ndarray = field(default_factory=_no_column)
    """Its `n`. Output tokens and gaps are those of all its choices."""
    session: np.ndarray = field(default_factory=_no_column)
    """The number of its session, whose requests lie together."""
    turn: np.ndarray = field(default_factory=_no_column)
    """How many turns its agent had before it. A sub-agent counts its own."""
    session_cut: np.ndarray = field(default_factory=_no_column)
    """True if its session still had turns to send when the pass's time was up."""
    reusable_tokens: np.ndarray = field(default_factory=_no_column)
    """The prompt tokens that an unlimited prefix cache would have held, or -1 if that was not worked out."""
    injected: np.ndarray = field(default_factory=_no_column)

    def __post_init__(self) -> None:
        usual = {"first_chunk_tokens": 1, "choices": 1, "session": np.arange(len(self)), "turn": 0}
        usual |= {"session_cut": False, "reusable_tokens": -1, "injected": False}
        for name, value in usual.items():
            if not len(getattr(self, name)):
                setattr(self, name, np.full(len(self), value))

    def __len__(self) -> int:
        return len(self.due)

    def where(self, kept: np.ndarray) -> Self:
        """Return the requests for which `kept` is true."""
        if kept.all():
            return self
        columns = {name: column[kept] for name, column in vars(self).items() if name != "gaps"}
        return type(self)(**columns, gaps=self.gaps[np.repeat(kept, self.gap_counts)])

    @property
    def session_starts(self) -> np.ndarray:
        """The index of each session's first request."""
        return np.flatnonzero(np.diff(self.session, prepend=-1))

    @property
    def gap_owners(self) -> np.ndarray:
        """The index of each gap's request."""
        return np.repeat(np.arange(len(self)), self.gap_counts)

    @property
    def gaps_by_request(self) -> list[np.ndarray]:
        return np.split(self.gaps, np.cumsum(self.gap_counts)[:-1])

    @property
    def longest_gap(self) -> np.ndarray:
        """It is 0 for a reply of one chunk."""
        longest = np.zeros(len(self))
        np.maximum.at(longest, self.gap_owners, self.gaps)
        return longest

    @property
    def ok(self) -> np.ndarray:
        return self.error == ""

    @property
    def ttft(self) -> np.ndarray:
        return np.where(self.ok, self.first - self.sent, np.nan)

    @property
    def e2el(self) -> np.ndarray:
        return np.where(self.ok, self.end - self.sent, np.nan)

    @property
    def tpot(self) -> np.ndarray:
        streaming = self.last - self.first
        if (several := self.choices > 1).any():  # Their streams overlap, so each is timed by itself.
            streaming = np.where(several, np.bincount(self.gap_owners, self.gaps, len(self)), streaming)
        return streaming / np.where(self.ok & (self.later_tokens > 0), self.later_tokens, np.nan)

    @property
    def later_tokens(self) -> np.ndarray:
        """How many tokens came after the first chunk."""
        return self.output_tokens - self.first_chunk_tokens

    @property
    def itl(self) -> np.ndarray:
        return self.gaps[np.repeat(self.ok, self.gap_counts)]
