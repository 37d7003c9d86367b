"""The scheduler and the KV cache managers, against a fake worker that checks every read."""

import itertools
import random
import sys

import numpy as np
import pytest
from fake_worker import FULL, RECURRENT, VOCAB, expected_reply, fake_engine, pair_settings, window
from tiny_models import run

from paceline.core.kv_cache.block_pool import BlockPool
from paceline.core.kv_cache.coordinator import KVCacheCoordinator
from paceline.core.scheduler import Scheduler, SchedulingPolicy
from paceline.messages import LogitsProcessors, Media, Pooling, Request, Sampling, StepOutput, TokenLogprobs
from paceline.step import KVCacheConfig, KVCacheGroup, Limits, ModelRunnerOutput

CROSS, CHUNKED = KVCacheGroup("cross", 7), KVCacheGroup("chunked", 12)
CONTEXT = 40


def random_media(rng, prompt, cross_tokens):
    key, start = rng.choice([b"red", b"blue"]), rng.choice([2, 3, 9])
    if cross_tokens:
        return (Media(key, 0, cross_tokens, (), b""),)
    return (Media(key, start, 6, (), b""),) if start + 6 <= len(prompt) and rng.random() < 0.4 else ()


def random_request(rng, request_id, groups):
    shared = random.Random(rng.randrange(3)).choices(range(VOCAB), k=rng.randrange(20))
    if RECURRENT in groups and rng.random() < 0.7:  # a snapshot serves only those that branch after it
        shared = random.Random(0).choices(range(VOCAB), k=17)
    prompt = shared + rng.choices(range(VOCAB), k=rng.randint(1, 8))
    if not groups:
        return Request(request_id, prompt, 1, pooling=Pooling())
    return Request(
        request_id,
        prompt,
        rng.randint(1, CONTEXT + 1 - len(prompt)),
        stop_token_ids=frozenset(rng.choice([[], [], [rng.randrange(VOCAB)]])),
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice(["", "", "other"]),
        media=random_media(rng, prompt, CROSS.span * (CROSS in groups)),
        logits_processors=rng.choice(
            [None, None, LogitsProcessors(min_tokens=9, bad_words=[[1, 2], [3, 3]])]
        ),
        index=request_id % 4,
        generation_prompt_len=request_id % 3 * 2,
    )


def drive(seed, depth, groups, drafts=0, offloads=False, paired=False, **timing):
    """Random arrivals and aborts on a cache that barely holds the longest request."""
    rng = random.Random(seed)
    step_tokens = rng.choice([3, 8, 32]) if groups else CONTEXT
    limits = Limits(
        max_num_seqs=rng.randint(1, 6),
        max_num_batched_tokens=step_tokens,
        max_model_len=CONTEXT,
        block_size=rng.choice([1, 2, 4, 8]),
        queue_depth=depth,
        max_drafts=drafts,
        adaptive_drafts=False,
    )
    needed = KVCacheCoordinator(limits, KVCacheConfig(0, groups), True).max_blocks(
        CONTEXT // limits.block_size
    )
    host_blocks = rng.choice([1, needed // 2, 4 * needed]) if offloads else 0
    config = KVCacheConfig(
        needed + rng.choice([0, 6, 20, 60] if RECURRENT in groups else [0, 1, 6]), groups, host_blocks
    )
    if paired:
        prefill, engine = (fake_engine(limits, config, kv_transfer=each) for each in pair_settings())
    else:
        policy = dict(
            enable_prefix_caching=rng.random() < 0.8,
            enable_chunked_prefill=rng.random() < 0.8,
            long_prefill_token_threshold=rng.choice([0, 0, 5]),
        )
        prefill, engine = None, fake_engine(limits, config, **policy, **timing)
    requests = [random_request(rng, index, groups) for index in range(16)]
    coming, tokens, ends, started = requests[::-1], {request.id: [] for request in requests}, {}, set()
    for _ in range(5000):
        while coming and rng.random() < 0.3:
            engine.add(coming.pop())
        if rng.random() < 0.05 and (victim := rng.randrange(16)) < 16 - len(coming):
            engine.abort(victim)
            ends.setdefault(victim, "abort")
        if rng.random() < 0.01:
            engine.reset_prefix_cache()
        if prefill and rng.random() < 0.005:
            prefill = prefill.close()
        if prefill:
            prefill.step()
        output = engine.step()
        assert set(output.started) == set(output.ids) - started
        started.update(output.started)
        for owner, token in zip(output.ids, output.tokens, strict=True):
            assert owner not in ends
            tokens[owner].append(token)
        assert output.vectors == {id: bytes(requests[id].prompt) for id in output.finished if not groups}
        ends |= output.finished
        if not coming and not engine.busy:
            break

    for request in requests:
        expected, reason = expected_reply(request)
        if ends[request.id] == "abort":
            assert tokens[request.id] == expected[: len(tokens[request.id])]
        else:
            assert (tokens[request.id], ends[request.id]) == (expected, reason)
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    for each in filter(None, (prefill, engine) if paired else ()):
        each.close()
    if offloads:
        assert engine._scheduler.kv_cache.offload.host.num_free_blocks == host_blocks
    return stats


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize(
    "groups",
    [(FULL,), (FULL, window(5)), (CHUNKED, FULL), (FULL, CROSS)],
    ids=["full", "windowed", "chunked", "cross"],
)
def test_every_request_ends_rightly_and_every_block_returns(depth, groups):
    runs = [drive(seed, depth, groups) for seed in range(60)]
    assert sum(stats.preemptions for stats in runs) > 30
    assert sum(stats.prefix_hit_tokens for stats in runs) > 300


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_drafts_change_no_reply_and_spoil_no_block(depth):
    runs = [drive(seed, depth, (FULL, window(5)), drafts=4) for seed in range(60)]
    assert sum(stats.preemptions for stats in runs) > 30
    assert sum(stats.prefix_hit_tokens for stats in runs) > 300
    assert (
        1000 < sum(sum(stats.accepted_drafts) for stats in runs) < sum(stats.draft_tokens for stats in runs)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "cache"),
    [(1, [(FULL,)]), (2, [(FULL, window(5)), 4]), (2, [(window(5),)]), (2, [(FULL, CROSS)])],
    ids=["full", "drafts", "window", "cross"],
)
def test_evicted_blocks_come_back_from_the_host_unchanged(depth, cache):
    runs = [drive(seed, depth, *cache, offloads=True) for seed in range(25)]
    assert any(stats.preemptions for stats in runs)
    assert sum(stats.external_hit_tokens for stats in runs) > 50


@pytest.mark.slow
def test_another_instance_prefills_until_it_goes_away():
    runs = [drive(seed, 1 + seed % 2, (FULL, window(5)), offloads=True, paired=True) for seed in range(20)]
    assert sum(stats.external_hit_tokens for stats in runs) > 500


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "features"),
    [
        ((FULL, RECURRENT), dict(depth=1)),
        ((FULL, RECURRENT, window(5)), dict(depth=2, drafts=4)),
        ((RECURRENT, FULL), dict(depth=2, drafts=3, offloads=True)),
        ((FULL, RECURRENT), dict(depth=2, offloads=True, paired=True)),
        ((RECURRENT,), dict(depth=2)),
    ],
    ids=["plain", "drafts", "offload", "transfer", "no-attention"],
)
def test_a_recurrent_state_is_never_stale(groups, features):
    runs = [drive(seed, groups=groups, **features) for seed in range(16)]
    assert any(stats.preemptions for stats in runs) or FULL not in groups
    assert sum(stats.prefix_hit_tokens for stats in runs) > (200 if FULL in groups else 0)
    assert sum(stats.external_hit_tokens for stats in runs) >= 50 * features.get("offloads", 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("depth", "cache"),
    [(1, [(FULL,)]), (2, [(FULL, window(5)), 4]), (2, [(FULL, RECURRENT)]), (2, [(FULL, CROSS)])],
    ids=["full", "drafts", "recurrent", "cross"],
)
def test_a_target_for_the_step_time_changes_no_reply_whatever_the_clock_says(depth, cache):
    def erratic_clock(rng):
        return itertools.accumulate(rng.choice([0, 1e-4, 0.02, 0.02, 50]) for _ in itertools.count()).__next__

    def total_steps(**timing):
        clocks = (erratic_clock(random.Random(seed)) for seed in range(12))
        return sum(
            drive(seed, depth, *cache, clock=clock, **timing).steps for seed, clock in enumerate(clocks)
        )

    assert total_steps(target_step_ms=70, efficient_tokens=2) > total_steps()


@pytest.mark.parametrize(
    ("caching", "prompt_logprobs", "queried"), [(True, None, 13), (False, None, 0), (True, 0, 0)]
)
def test_only_a_prompt_that_was_looked_up_counts_as_a_query(caching, prompt_logprobs, queried):
    scheduler = Scheduler(
        Limits(1, 64, 16, 4),
        KVCacheConfig(4, (FULL,), num_host_blocks=8),
        VOCAB,
        SchedulingPolicy(enable_prefix_caching=caching),
    )
    scheduler.add(Request(0, [1] * 13, 1, sampling=Sampling(prompt_logprobs=prompt_logprobs)))
    assert scheduler.schedule()
    assert scheduler.totals.prefix_queried_tokens == scheduler.totals.external_queried_tokens == queried


def test_a_reset_empties_the_host_too():
    engine, prompt = fake_engine(Limits(1, 64, 16, 4), KVCacheConfig(4, (FULL,), num_host_blocks=8)), [1] * 13
    for reset, hit in [(False, 12), (True, 0)]:
        run(engine, [Request(0, prompt, 1), Request(1, [2] * 13, 1)])
        if reset:
            engine.reset_prefix_cache()
        assert run(engine, [Request(2, prompt, 1)])[0]["started"].cached_tokens == hit
    assert (engine.stats().external_hit_tokens, engine.stats().prefix_hit_tokens) == (24, 12)


@pytest.mark.slow
@pytest.mark.parametrize("depth", [1, 2])
def test_with_no_cache_prompts_run_whole_and_are_never_preempted(depth):
    runs = [drive(seed, depth, ()) for seed in range(60)]
    assert not any(stats.preemptions or stats.prefix_hit_tokens for stats in runs)


def test_a_window_frees_the_blocks_behind_it():
    engine = fake_engine(Limits(1, 4, 200, 4), KVCacheConfig(100, (FULL, window(8))))
    engine.add(Request(0, [1] * 4, 180))
    for _ in range(157):
        engine.step()
    assert engine.stats().used_blocks == 160 // 4 + 8 // 4


def test_a_prefix_is_shared_only_under_the_same_salt_and_never_its_last_token():
    engine, prompt = fake_engine(Limits(4, 64, 64, 4), KVCacheConfig(64, (FULL,))), [1, 2, 3, 4] * 3
    hits = [
        run(engine, [Request(0, prompt, 1, cache_salt=salt)])[0]["started"].cached_tokens for salt in "aab"
    ]
    assert hits == [0, 8, 0]


def test_priority_decides_who_runs_first():
    engine = fake_engine(Limits(1, 64, 64, 4), KVCacheConfig(64, (FULL,)))
    for request_id, priority in enumerate([0, 5, -1, 0]):
        engine.add(Request(request_id, [1], 1, priority=priority))
    assert [engine.step().ids for _ in range(4)] == [[2], [0], [3], [1]]


def test_several_tokens_in_one_step_end_at_a_stop_or_the_limit():
    scheduler = Scheduler(
        Limits(16, 64, 64, 4, max_drafts=4, adaptive_drafts=False), KVCacheConfig(64, (FULL,)), VOCAB
    )
    for request in (
        Request(7, [1], 9, stop_token_ids=frozenset([5])),
        Request(8, [1], 3),
        Request(9, [1], 9),
    ):
        scheduler.add(request)
    scheduler.update(scheduler.schedule(), ModelRunnerOutput(np.ones(3, int), np.zeros(3, int)), StepOutput())
    step = scheduler.schedule()
    assert (step.query_lens.tolist(), step.num_drafts.tolist()) == ([5, 2, 5], [4, 1, 4])
    scores = {index: TokenLogprobs(-index, 1, [], []) for index in range(9)}
    result = ModelRunnerOutput(np.array([5, 2, 2]), np.array([0, 5, 1, 5, 1, 2, 3, 5, 1]), scores)
    scheduler.update(step, result, output := StepOutput())
    assert (output.ids, output.tokens) == ([7, 7, 8, 8, 9, 9], [0, 5, 2, 3, 5, 1])
    assert output.finished == {7: "stop", 8: "length"}
    assert [output.logprobs[index].logprob for index in range(6)] == [0, -1, -5, -6, -7, -8]


def lines_run_by_a_step(running, waiting):
    """Over 16 steps, in which each request fills one block."""
    scheduler = Scheduler(Limits(running, 8192, 64, 16), KVCacheConfig(4 * running, (FULL,)), VOCAB)
    for request_id in range(running + waiting):
        scheduler.add(Request(request_id, [1] * 8, 50))
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    for number in range(17):
        sys.settrace(count if number else None)
        step = scheduler.schedule()
        scheduler.update(
            step, ModelRunnerOutput(step.samples.astype(int), np.zeros(running, np.int32)), StepOutput()
        )
        sys.settrace(None)
    return lines / 16


def test_a_steps_work_ignores_the_queue_and_grows_no_faster_than_the_batch():
    few = lines_run_by_a_step(running=64, waiting=1)
    assert lines_run_by_a_step(running=64, waiting=10_000) == few
    assert lines_run_by_a_step(running=512, waiting=10_000) < 8 * few


def test_first_come_first_served_ignores_priority():
    engine = fake_engine(Limits(1, 64, 64, 4), KVCacheConfig(64, (FULL,)), scheduling_policy="fcfs")
    for request_id, priority in enumerate([0, 5, -1, 0]):
        engine.add(Request(request_id, [1], 1, priority=priority))
    assert [engine.step().ids for _ in range(4)] == [[0], [1], [2], [3]]


def query_lens_of(requests, **policy):
    """Each step's token counts, until every request has finished."""
    engine, seen = fake_engine(Limits(4, 16, 64, 4), KVCacheConfig(64, (FULL,)), **policy), []
    for index, length in enumerate(requests):
        engine.add(Request(index, [index] * length, 1))
    while engine.busy:
        engine.step()
        seen.append(engine._executor.step.query_lens.tolist())
    return seen


def test_a_long_prefill_threshold_leaves_room_for_the_next_request():
    assert query_lens_of([30, 3]) == [[16], [14, 2], [1]]
    assert query_lens_of([30, 3], long_prefill_token_threshold=6) == [[6, 3], [16], [8]]


@pytest.mark.parametrize("policy", [{}, dict(long_prefill_token_threshold=5), dict(target_step_ms=1e-6)])
def test_no_step_ends_inside_an_indivisible_image(policy):
    rng, limits = random.Random(0), Limits(4, 16, 64, 4, queue_depth=2)
    engine = fake_engine(limits, KVCacheConfig(30, (FULL,)), **policy)
    requests = []
    for index in range(40):
        starts = rng.choice([0, 3, 9]), rng.choice([25, 28])
        length = rng.choice([7, 16])
        images = tuple(Media(bytes([length]), start, length, (), b"", indivisible=True) for start in starts)
        requests.append(Request(index, [1] * 46, rng.randint(1, 12), media=images))
    assert [reply["tokens"] for reply in run(engine, requests)] == [
        expected_reply(each)[0] for each in requests
    ]
    assert engine.stats().prefix_hit_tokens


def test_without_chunked_prefill_a_prompt_waits_for_a_step_that_holds_it():
    assert query_lens_of([10, 10]) == [[10, 6], [4]]
    assert query_lens_of([10, 10], enable_chunked_prefill=False) == [[10], [10]]


@pytest.mark.parametrize("step_tokens", [16, 512])
@pytest.mark.parametrize("groups", [(FULL,), (FULL, window(8))], ids=["full", "windowed"])
def test_requests_that_arrive_together_compute_their_prefix_once(groups, step_tokens):
    engine = fake_engine(Limits(8, step_tokens, 64, 4, queue_depth=2), KVCacheConfig(400, groups))
    requests = [Request(index, [1, 2, 3, 4] * 10 + [index % VOCAB, index // VOCAB], 1) for index in range(8)]
    replies = run(engine, requests)
    assert [reply["tokens"] for reply in replies] == [expected_reply(request)[0] for request in requests]
    assert [reply["started"].cached_tokens for reply in replies] == [0] + [40] * 7
    assert engine._executor.num_computed == 40 + 8 * 2


@pytest.mark.slow
@pytest.mark.parametrize(("max_num_seqs", "num_blocks"), [(8, 1000), (256, 40)], ids=["slots", "blocks"])
def test_a_call_with_many_choices_does_not_hold_up_the_next(max_num_seqs, num_blocks):
    engine = fake_engine(Limits(max_num_seqs, 512, 64, 4), KVCacheConfig(num_blocks, (FULL,)))
    for index in range(256):
        engine.add(Request(index, [1] * 4, 40, index=index))
    engine.step()
    engine.add(Request(999, [2] * 4, 10))
    steps = next(number for number in range(1, 5000) if 999 in engine.step().finished)
    assert steps <= 12  # its own ten, and those that make room for it
    finished = set()
    while engine.busy:
        finished.update(engine.step().finished)
    assert finished == set(range(256))


def test_a_failed_forward_pass_leaves_no_unwritten_block_in_the_prefix_cache(monkeypatch):
    engine, request = fake_engine(Limits(1, 64, 64, 4), KVCacheConfig(64, (FULL,))), Request(0, [1] * 13, 1)
    engine.add(request)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(engine._executor, "forward", lambda step: 1 / 0)
        engine.step()
    engine.abort(0)
    assert run(engine, [request])[0]["started"].cached_tokens == 0


def test_a_cached_block_that_is_computed_again_counts_as_used():
    """A hybrid computes a cached prefix again to snapshot it, and the first copy keeps the key."""
    pool = BlockPool(3)
    first, other = pool.take(), pool.take()
    pool.publish(first, (0, b"prefix"))
    pool.publish(other, (0, b"other"))
    pool.release([first, other])
    pool.publish(pool.take(), (0, b"prefix"))
    assert pool.take() == other and pool.find((0, b"prefix")) == first
