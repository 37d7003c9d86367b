"""Suffix drafts: find the longest earlier match of a request's last tokens, and draft what followed it.

The text searched is the request's own, and the earlier replies under its `cache_salt`. Acceptance shows in
timing, so a request with no salt neither reads other replies nor leaves its own.

The search runs on the host, which knows how long each match is, and so which drafts are worth a place in the
step. The host may be a step behind the device, so a continuation starts at the last token that it has seen.
"""

from collections import Counter, OrderedDict
from typing import NamedTuple

import numpy as np

from paceline.core.sequence import Sequence
from paceline.core.slots import RequestSlots

MAX_MATCH = 24  # tokens; a longer match is no better a sign
MAX_CONTINUATION = 256  # tokens. While the output follows one, there is no need to search again
MAX_VOTERS = 64  # where matches go on differently, the latest so many decide
MAX_SEARCHES = 32  # in one step, so that the host keeps up with a large batch
MAX_SALT_TOKENS, MAX_HISTORY_TOKENS = 1 << 16, 1 << 22  # of replies kept: for one salt, and in all
END = -1  # follows each reply in a history
NO_TOKENS = np.zeros(0, np.int32)


class Match(NamedTuple):
    length: int  # how many of the sequence's last tokens match
    continuation: np.ndarray


NO_MATCH = Match(0, NO_TOKENS)


class ReplyHistory:
    """The latest replies under each salt, end to end. The salts least recently written to are forgotten."""

    def __init__(self) -> None:
        self._by_salt: OrderedDict[str, np.ndarray] = OrderedDict()
        self._size = 0

    def get(self, salt: str) -> np.ndarray:
        return self._by_salt.get(salt, NO_TOKENS)

    def add(self, salt: str, reply: np.ndarray) -> None:
        self._forget(salt, earlier := self.get(salt))
        joined = np.concatenate([earlier, reply, [END]], dtype=np.int32)
        self._by_salt[salt] = text = joined[-MAX_SALT_TOKENS:]
        self._size += len(text) + len(salt)
        while self._size > MAX_HISTORY_TOKENS:
            self._forget(*next(iter(self._by_salt.items())))

    def _forget(self, salt: str, text: np.ndarray) -> None:
        if self._by_salt.pop(salt, None) is not None:
            self._size -= len(text) + len(salt)


class SuffixLookup:
    def __init__(self, slots: RequestSlots, keeps_replies: bool) -> None:
        self._slots, self._keeps_replies = slots, keeps_replies
        self._history = ReplyHistory()
        self._matches: dict[int, tuple[int, Match]] = {}  # by slot, with the sequence's length at the time

    def reset(self, slot: int) -> None:
        self._matches.pop(slot, None)

    def remember(self, sequence: Sequence) -> None:
        """Keep the reply of a request that has ended."""
        request = sequence.request
        reply = self._slots.known_tokens(sequence)[len(request.prompt) :]
        if self._keeps_replies and request.cache_salt and len(reply):
            self._history.add(request.cache_salt, reply)

    def find(self, slots: list[int], num_wanted: list[int]) -> list[Match]:
        """Return each slot's match, whose continuation starts after the tokens that the host has seen."""
        found = {slot: self._follow(slot, wanted) for slot, wanted in zip(slots, num_wanted, strict=True)}
        lost = [slot for slot, match in found.items() if match is None]
        # Those that have gone the most tokens without a search come first.
        lost.sort(key=lambda slot: self._matches.get(slot, (0,))[0] - self._slots.num_tokens[slot])
        for slot in lost[:MAX_SEARCHES]:
            sequence = self._slots.sequences[slot]
            tokens = self._slots.known_tokens(sequence)
            texts = tokens, self._history.get(sequence.request.cache_salt)
            found[slot] = match = max((search(text, tokens) for text in texts), key=lambda each: each.length)
            self._matches[slot] = len(tokens), match
        return [match or NO_MATCH for match in found.values()]

    def _follow(self, slot: int, num_wanted: int) -> Match | None:
        """Return the slot's last match, moved on, if the output has followed it and enough of it is left."""
        start, match = self._matches.get(slot, (0, NO_MATCH))
        new = self._slots.tokens[slot, start : self._slots.num_tokens[slot]]
        if len(new) + num_wanted > len(match.continuation) or (match.continuation[: len(new)] != new).any():
            return None
        return Match(min(match.length + len(new), MAX_MATCH), match.continuation[len(new) :])


def search(text: np.ndarray, tokens: np.ndarray) -> Match:
    """Find the longest matches in `text` of the end of `tokens`, and return what most often followed them."""
    ends = np.flatnonzero(text[:-1] == tokens[-1]) + 1
    ends, length = ends[text[ends] != END], 1
    if not len(ends):
        return NO_MATCH
    while length < min(MAX_MATCH, len(tokens)):
        longer = ends[(ends > length) & (text[ends - length - 1] == tokens[-length - 1])]
        if not len(longer):
            break
        ends, length = longer, length + 1
    continuation = text[(end := _most_typical(text, ends[-MAX_VOTERS:])) : end + MAX_CONTINUATION]
    if text is tokens:  # a match near the end runs into its own continuation, which therefore repeats
        return Match(length, np.resize(continuation, MAX_CONTINUATION))
    return Match(length, continuation[: np.append(continuation == END, True).argmax()])


def _most_typical(text: np.ndarray, ends: np.ndarray) -> int:
    """Follow the matches token by token, keeping the majority. The latest of them wins a tie."""
    voters = ends[::-1].tolist()
    for offset in range(MAX_MATCH):
        votes = {end: text[end + offset] for end in voters if end + offset < len(text)}
        if len(votes) < 2:
            break
        ((winner, _),) = Counter(votes.values()).most_common(1)
        voters = [end for end, vote in votes.items() if vote == winner]
    return voters[0]
