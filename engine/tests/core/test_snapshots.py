"""Where a hybrid model's state is snapshotted, and what that saves."""

import random

import pytest
from fake_worker import FULL, RECURRENT, VOCAB, expected_reply, fake_engine
from tiny_models import run

from paceline.messages import Request
from paceline.step import KVCacheConfig, Limits

BLOCK = 64
THINK = [5, 5, 5]  # a generation prompt, which the history drops


def text(length, seed=0):
    return random.Random(seed).choices(range(VOCAB - 1), k=length)


def hybrid_engine(step_tokens=2048, drafts=0, groups=(FULL, RECURRENT), **policy):
    limits = Limits(8, step_tokens, 1024, BLOCK, queue_depth=2, max_drafts=drafts, adaptive_drafts=False)
    return fake_engine(limits, KVCacheConfig(200, groups), **policy)


def cached_tokens(engine, *requests):
    replies = run(engine, requests)
    assert [reply["tokens"] for reply in replies] == [expected_reply(request)[0] for request in requests]
    return [reply["started"].cached_tokens for reply in replies]


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [0, 5])
def test_a_second_turn_starts_at_the_end_of_the_reply(drafts):
    engine, first = hybrid_engine(drafts=drafts), Request(0, text(100), 180)
    cached_tokens(engine, first)
    history = first.prompt + expected_reply(first)[0]
    assert cached_tokens(engine, Request(1, history + text(30), 1)) == [256]
    # The reply's earlier snapshots gave their blocks to the later ones.
    assert cached_tokens(engine, Request(2, history[:200] + THINK, 1)) == [64]


@pytest.mark.slow
@pytest.mark.parametrize("length", [127, 128, 150, 191])
def test_a_second_turn_starts_before_the_generation_prompt_if_the_reply_is_rewritten(length):
    engine, question = hybrid_engine(), text(length)
    cached_tokens(engine, Request(0, question + THINK, 100, generation_prompt_len=len(THINK)))
    assert cached_tokens(engine, Request(1, question + text(90, seed=1), 1)) == [length // BLOCK * BLOCK]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("groups", [(FULL, RECURRENT), (RECURRENT,)], ids=["hybrid", "no attention"])
def test_the_third_request_skips_a_shared_system_prompt(together, groups):
    engine = hybrid_engine(groups=groups)
    requests = [Request(index, text(200) + text(150, seed=index + 1), 2) for index in range(4)]
    batches = [requests] if together else [[request] for request in requests]
    assert [hit for batch in batches for hit in cached_tokens(engine, *batch)] == [0, 0, 192, 192]


@pytest.mark.parametrize("step_tokens", [50, 2048])
def test_choices_compute_their_prompt_once(step_tokens):
    engine = hybrid_engine(step_tokens)
    hits = cached_tokens(engine, *(Request(index, text(300), 1, index=index) for index in range(8)))
    assert hits == [0] + [256] * 7
    assert engine._executor.num_computed == 256 + 8 * 44


def test_a_request_that_waits_for_a_snapshot_holds_up_no_other_and_survives_an_abort():
    engine = hybrid_engine(long_prefill_token_threshold=50)
    for request in Request(0, text(300), 1), Request(1, text(300), 1), Request(2, text(9, seed=1), 1):
        engine.add(request)
    assert engine.step().ids == [2]
    engine.abort(0)
    assert [owner for _ in range(5) for owner in engine.step().ids] == [1]


def test_without_prefix_caching_a_state_is_never_snapshotted():
    engine = hybrid_engine(enable_prefix_caching=False)
    assert cached_tokens(engine, Request(0, text(300), 1), Request(1, text(300), 1)) == [0, 0]
    assert engine._executor.snapshot_positions == {0: [0, 0], 1: [0, 0]}
