"""Suffix drafts: the search, what a request may draw on, and a host that is a step behind the device."""

import random

import numpy as np
import pytest
from fake_worker import FULL, VOCAB, FakeWorker, expected_reply, fake_engine
from tiny_models import run

from paceline.core.speculation import suffix
from paceline.core.speculation.suffix import END, MAX_MATCH, ReplyHistory, search
from paceline.messages import Request
from paceline.step import KVCacheConfig, Limits


@pytest.mark.parametrize(
    ("tokens", "length", "continuation"),
    [
        ([1, 2, 3, 4, 5, 9, 3, 6, 2, 3], 2, [4, 5, 9]),  # longer beats later
        ([1, 7, 5, 1, 7, 6, 0, 1, 8, 9, 1], 1, [7, 6, 0]),  # more often beats later, which breaks a tie
        ([5, 6, 5], 1, [6, 5, 6]),
        ([4] * 99, MAX_MATCH, [4, 4, 4]),
        ([1, 2, 3], 0, []),
        ([7], 0, []),
    ],
)
def test_the_longest_match_is_continued(tokens, length, continuation):
    tokens = np.array(tokens)
    match = search(tokens, tokens)
    assert (match.length, match.continuation[:3].tolist()) == (length, continuation)


def test_the_match_is_as_long_as_a_plain_search_finds():
    choose = random.Random(0)
    for _ in range(200):
        text, tokens = ("".join(choose.choices("012", k=choose.randint(1, most))) for most in (60, 9))
        longest = max(
            length for length in range(len(tokens) + 1) if tokens[len(tokens) - length :] in text[:-1]
        )
        match = search(np.array(list(text), int), np.array(list(tokens), int))
        assert match.length == longest
        assert tokens[len(tokens) - longest :] + "".join(map(str, match.continuation)) in text


def test_a_continuation_ends_with_its_reply():
    history = np.array([1, 2, 3, END, 4, 5, 1, END])
    assert search(history, np.array([5, 1])).continuation.tolist() == [2, 3]


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(suffix, "MAX_SALT_TOKENS", 6)
    monkeypatch.setattr(suffix, "MAX_HISTORY_TOKENS", 14)
    history = ReplyHistory()
    for salt, token in ("a", 1), ("b", 2), ("a", 3), ("c", 4):
        history.add(salt, np.full(3, token))
    assert [history.get(salt).tolist() for salt in "abc"] == [[1, END, 3, 3, 3, END], [], [4, 4, 4, END]]


class SuffixWorker(FakeWorker):
    def forward(self, step):
        listed = [] if step.draft_tokens is None else step.draft_tokens.reshape(3, -1).T.tolist()
        self.listed = {(slot, position): token for slot, position, token in listed}
        return super().forward(step)

    def propose(self, slot, count):
        return [self.listed[slot, len(self.tokens[slot]) + index] for index in range(count)]


def accepted_on_repeating(first_salt, second_salt, depth=1, **settings):
    """The fake model's reply is noise, so only an earlier reply to the same request can predict it."""
    settings = dict(max_drafts=4, adaptive_drafts=False, draft_method="suffix") | settings
    engine = fake_engine(
        Limits(2, 32, 128, 4, depth, **settings), KVCacheConfig(99, (FULL,)), worker=SuffixWorker
    )
    request = Request(0, [1, 2], 100, cache_salt=second_salt)
    reply = expected_reply(request)[0]
    with pytest.MonkeyPatch.context() as patch:  # so that the salt does not change the reply
        patch.setattr("fake_worker.next_token", lambda _, tokens, allowed: [*reply, 0, 0][len(tokens) - 2])
        run(engine, [Request(0, [1, 2], 100, cache_salt=first_salt)])
        before = sum(engine.stats().accepted_drafts)
        assert run(engine, [request])[0]["tokens"] == reply
    return sum(engine.stats().accepted_drafts) - before


@pytest.mark.parametrize("depth", [1, 2])
def test_an_earlier_reply_under_the_same_salt_is_drafted(depth):
    assert accepted_on_repeating("mine", "mine", depth) > 70


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "second", "keeps"),
    [("", "", True), ("yours", "mine", True), ("yours", "", True), ("mine", "mine", False)],
)
def test_no_other_reply_is(first, second, keeps):
    assert accepted_on_repeating(first, second, drafts_from_replies=keeps) < 2 * 100 / VOCAB


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_every_draft_is_listed_however_far_the_device_has_got(depth, monkeypatch):
    monkeypatch.setattr(suffix, "MAX_SEARCHES", 2)
    limits = Limits(4, 16, 64, 4, depth, max_drafts=3, adaptive_drafts=False, draft_method="suffix")
    engine = fake_engine(limits, KVCacheConfig(24, (FULL,)), worker=SuffixWorker)
    requests = [Request(index, [index % 3] * 5, 30 + index, cache_salt="one") for index in range(12)]
    assert [each["tokens"] for each in run(engine, requests)] == [
        expected_reply(each)[0] for each in requests
    ]
    assert engine.stats().preemptions and sum(engine.stats().accepted_drafts) > 50
