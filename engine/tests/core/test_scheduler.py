import random
import sys

import numpy as np
import pytest
from fake_worker import VOCAB, expected_reply, fake_loop, pair_settings
from tiny_models import run

from paceline.core.scheduler import Scheduler
from paceline.messages import Media, Pooling, Request, TokenLogprobs
from paceline.step import CacheLayout, Limits, ModelRunnerOutput

CONTEXT = 40


def random_media(rng, prompt, cross_tokens):
    key, start = rng.choice([b"red", b"blue"]), rng.choice([2, 3, 9])
    if cross_tokens:
        return (Media(key, 0, cross_tokens, (), b""),)
    return (Media(key, start, 6, (), b""),) if start + 6 <= len(prompt) and rng.random() < 0.4 else ()


def random_request(rng, request_id, layout):
    shared = random.Random(rng.randrange(3)).choices(range(VOCAB), k=rng.randrange(20))
    prompt = shared + rng.choices(range(VOCAB), k=rng.randint(1, 8))
    if not layout.windows:
        return Request(request_id, prompt, 1, pooling=Pooling())
    return Request(
        request_id,
        prompt,
        rng.randint(1, CONTEXT + 1 - len(prompt)),
        stop_token_ids=frozenset(rng.choice([[], [], [rng.randrange(VOCAB)]])),
        priority=rng.choice([0, 0, 0, -1, 1]),
        cache_salt=rng.choice(["", "", "other"]),
        media=random_media(rng, prompt, layout.cross_tokens),
    )


def drive(seed, depth, windows, cross_tokens=0, drafts=0, offloads=False, paired=False):
    """Random arrivals and aborts on a cache that barely holds the longest request."""
    rng = random.Random(seed)
    step_tokens = rng.choice([3, 8, 32]) if windows else CONTEXT
    limits = Limits(
        rng.randint(1, 6) + 2 * drafts,
        step_tokens,
        CONTEXT,
        rng.choice([1, 2, 4, 8]),
        drafts,
        False,
        2 * drafts,
    )
    needed = CacheLayout(0, windows, cross_tokens).blocks_a_row(CONTEXT, limits.block_size)
    slots = rng.choice([1, needed // 2, 4 * needed]) if offloads else 0
    layout = CacheLayout(needed + rng.choice([0, 1, 6]), windows, cross_tokens, slots)
    if paired:
        prefill, loop = (fake_loop(limits, layout, depth, pairing=each) for each in pair_settings())
    else:
        prefill, loop = None, fake_loop(limits, layout, depth, prefix_caching=rng.random() < 0.8)
    requests = [random_request(rng, index, layout) for index in range(16)]
    coming, tokens, ends, started = requests[::-1], {request.id: [] for request in requests}, {}, set()
    for _ in range(5000):
        while coming and rng.random() < 0.3:
            loop.add(coming.pop())
        if rng.random() < 0.05 and (victim := rng.randrange(16)) < 16 - len(coming):
            loop.abort(victim)
            ends.setdefault(victim, "abort")
        if rng.random() < 0.01:
            loop.reset_prefix_cache()
        if prefill and rng.random() < 0.005:
            prefill = prefill.close()
        if prefill:
            prefill.step()
        output = loop.step()
        assert set(output.started) == set(output.ids) - started
        started.update(output.started)
        for owner, token in zip(output.ids, output.tokens, strict=True):
            assert owner not in ends
            tokens[owner].append(token)
        assert output.vectors == {id: bytes(requests[id].prompt) for id in output.finished if not windows}
        ends |= output.finished
        if not coming and not loop.busy:
            break

    for request in requests:
        expected, reason = expected_reply(request)
        if ends[request.id] == "abort":
            assert tokens[request.id] == expected[: len(tokens[request.id])]
        else:
            assert (tokens[request.id], ends[request.id]) == (expected, reason)
    stats = loop.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    for each in filter(None, (prefill, loop) if paired else ()):
        each.close()
    if offloads:
        assert loop._scheduler.tables.offload.host.free == slots
    return stats


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("cache", [[(None,)], [(None, 5)], [(None,), 7]], ids=["full", "windowed", "cross"])
def test_every_request_ends_rightly_and_every_block_returns(depth, cache):
    runs = [drive(seed, depth, *cache) for seed in range(60)]
    assert sum(stats.preemptions for stats in runs) > 30
    assert sum(stats.prefix_hit_tokens for stats in runs) > 300


@pytest.mark.parametrize("depth", [1, 2])
def test_drafts_change_no_reply_and_spoil_no_block(depth):
    runs = [drive(seed, depth, (None, 5), drafts=4) for seed in range(60)]
    assert sum(stats.preemptions for stats in runs) > 30
    assert sum(stats.prefix_hit_tokens for stats in runs) > 300
    assert (
        1000 < sum(sum(stats.accepted_drafts) for stats in runs) < sum(stats.draft_tokens for stats in runs)
    )


@pytest.mark.parametrize(
    ("depth", "cache"),
    [(1, [(None,)]), (2, [(None, 5), 0, 4]), (2, [(5,)]), (2, [(None,), 7])],
    ids=["full", "drafts", "window", "cross"],
)
def test_evicted_blocks_come_back_from_the_host_unchanged(depth, cache):
    runs = [drive(seed, depth, *cache, offloads=True) for seed in range(20)]
    assert any(stats.preemptions for stats in runs)
    assert sum(stats.external_hit_tokens for stats in runs) > 50


def test_another_instance_prefills_until_it_goes_away():
    runs = [drive(seed, 1 + seed % 2, (None, 5), offloads=True, paired=True) for seed in range(20)]
    assert sum(stats.external_hit_tokens for stats in runs) > 500


def test_a_reset_empties_the_host_too():
    loop, prompt = fake_loop(Limits(1, 64, 16, 4), CacheLayout(4, (None,), host_blocks=8)), [1] * 13
    for reset, hit in [(False, 12), (True, 0)]:
        run(loop, [Request(0, prompt, 1), Request(1, [2] * 13, 1)])
        if reset:
            loop.reset_prefix_cache()
        assert run(loop, [Request(2, prompt, 1)])[0]["started"].cached_tokens == hit
    assert (loop.stats().external_hit_tokens, loop.stats().prefix_hit_tokens) == (24, 12)


@pytest.mark.parametrize("depth", [1, 2])
def test_with_no_cache_prompts_run_whole_and_are_never_preempted(depth):
    runs = [drive(seed, depth, ()) for seed in range(60)]
    assert not any(stats.preemptions or stats.prefix_hit_tokens for stats in runs)


def test_a_window_frees_the_blocks_behind_it():
    loop = fake_loop(Limits(1, 4, 200, 4), CacheLayout(100, (None, 8)))
    loop.add(Request(0, [1] * 4, 180))
    for _ in range(157):
        loop.step()
    assert loop.stats().used_blocks == 160 // 4 + 8 // 4


def test_a_prefix_is_shared_only_under_the_same_salt_and_never_its_last_token():
    loop, prompt = fake_loop(Limits(4, 64, 64, 4), CacheLayout(64, (None,))), [1, 2, 3, 4] * 3
    hits = [run(loop, [Request(0, prompt, 1, cache_salt=salt)])[0]["started"].cached_tokens for salt in "aab"]
    assert hits == [0, 8, 0]


def test_priority_decides_who_runs_first():
    loop = fake_loop(Limits(1, 64, 64, 4), CacheLayout(64, (None,)))
    for request_id, priority in enumerate([0, 5, -1, 0]):
        loop.add(Request(request_id, [1], 1, priority=priority))
    assert [loop.step().ids for _ in range(4)] == [[2], [0], [3], [1]]


def test_several_tokens_in_one_step_end_at_a_stop_or_the_limit():
    scheduler = Scheduler(
        Limits(16, 64, 64, 4, drafts=4, adapts_drafts=False), CacheLayout(64, (None,)), VOCAB, True
    )
    for request in (
        Request(7, [1], 9, stop_token_ids=frozenset([5])),
        Request(8, [1], 3),
        Request(9, [1], 9),
    ):
        scheduler.add(request)
    scheduler.update(scheduler.schedule(), ModelRunnerOutput(np.ones(3, int), np.zeros(3, int)))
    plan = scheduler.schedule()
    assert plan.depths.tolist() == [0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 3, 4]
    scores = {index: TokenLogprobs(-index, 1, [], []) for index in range(9)}
    result = ModelRunnerOutput(np.array([1] * 9 + [0] * 3), np.array([0, 5, 1, 5, 1, 2, 3, 5, 1]), scores)
    output = scheduler.update(plan, result)
    assert (output.ids, output.tokens) == ([7, 7, 8, 8, 9, 9], [0, 5, 2, 3, 5, 1])
    assert output.finished == {7: "stop", 8: "length"}
    assert [output.logprobs[index].logprob for index in range(6)] == [0, -1, -5, -6, -7, -8]


def lines_run_by_a_step(running, waiting):
    """Over 16 steps, in which each row fills one block."""
    scheduler = Scheduler(Limits(running, 8192, 64, 16), CacheLayout(4 * running, (None,)), VOCAB, True)
    for request_id in range(running + waiting):
        scheduler.add(Request(request_id, [1] * 8, 50))
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    for step in range(17):
        sys.settrace(count if step else None)
        plan = scheduler.schedule()
        scheduler.update(plan, ModelRunnerOutput(plan.yields, np.zeros(running, np.int32)))
        sys.settrace(None)
    return lines / 16


def test_a_steps_work_ignores_the_queue_and_grows_no_faster_than_the_rows():
    few = lines_run_by_a_step(running=64, waiting=1)
    assert lines_run_by_a_step(running=64, waiting=10_000) == few
    assert lines_run_by_a_step(running=512, waiting=10_000) < 8 * few
