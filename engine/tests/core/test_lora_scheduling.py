"""Adapters' slots as a budget of the scheduler, on a worker with no model."""

import random
from itertools import count

import pytest
from fake_worker import VOCAB, FakeWorker, expected_reply
from msgspec.structs import replace

from paceline.core.engine_core import EngineCore
from paceline.core.lora import UnknownAdapterError
from paceline.core.scheduler import Scheduler
from paceline.messages import Adapter, EngineInfo, Request
from paceline.step import CacheLayout, Limits


def as_salted(request):
    """The fake worker's cache and tokens depend on a request's salt."""
    return replace(request, cache_salt=request.adapter)


class SlottedWorker(FakeWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stored, self.in_slot, self.slot_of, self.fills = set(), {}, {}, 0

    def forward(self, plan):
        for move in plan.adapter_moves:
            assert (move.adapter is None) == (move.key in self.stored)
            if move.slot is None:
                self.stored.remove(move.key)
            else:
                assert 0 <= move.slot < self.limits.adapter_slots
                self.stored.add(move.key)
                self.in_slot[move.slot], self.slot_of[move.key] = move.key, move.slot
                self.fills += 1
        plan.admissions = [each._replace(request=as_salted(each.request)) for each in plan.admissions]
        super().forward(plan)
        for key in {self.requests[row].adapter for row in plan.rows} - {""}:
            assert key in self.stored and self.in_slot[self.slot_of[key]] == key


def start(keys, slots, rows=8, blocks=200, depth=2):
    limits, layout = Limits(rows, 16, 40, 4, adapter_slots=slots), CacheLayout(blocks, (None,))
    worker, info = SlottedWorker(limits, layout), EngineInfo("none", "none", VOCAB, 40, 0)
    loop = EngineCore(Scheduler(limits, layout, VOCAB, True), worker, depth, info)
    for key in keys:
        loop.load_adapter(Adapter(key, b"", {}), *keys)
    return loop, worker


def drive(seed):
    """Arrivals, aborts and replaced adapters, on a cache that barely holds the longest request."""
    rng, keys = random.Random(seed), list("abcd")
    loop, worker = start(keys, rng.randint(1, 3), rng.randint(1, 6), rng.choice([10, 16]), rng.randint(1, 2))
    requests, tokens, ends = [], {}, {}
    for step in range(3000):
        while len(requests) < 24 and rng.random() < 0.4:
            prompt, key = [1] * rng.randrange(16) + [rng.randrange(VOCAB)], rng.choice(["", *keys])
            how = dict(priority=rng.choice([0, 0, 1]), adapter=key)
            requests.append(Request(len(requests), prompt, rng.randint(1, 20), **how))
            loop.add(requests[-1])
        if requests and rng.random() < 0.05:
            loop.abort(victim := rng.choice(requests).id)
            ends.setdefault(victim, "abort")
        if rng.random() < 0.05:
            keys[rng.randrange(4)] = str(step)
            loop.load_adapter(Adapter(str(step), b"", {}), *keys)
        output = loop.step()
        for owner, token in zip(output.ids, output.tokens, strict=True):
            tokens.setdefault(owner, []).append(token)
        ends |= output.finished
        if len(requests) == 24 and not loop.busy:
            break
    for request in requests:
        if ends[request.id] != "abort":
            assert tokens[request.id] == expected_reply(as_salted(request))[0]
    loop.load_adapter(Adapter("last", b"", {}))
    loop.add(Request(99, [1], 1, adapter="last"))
    loop.step()
    assert worker.stored == {"last"}
    return loop.stats()


def test_every_request_ends_on_its_own_adapter():
    runs = [drive(seed) for seed in range(15)]
    assert sum(stats.preemptions for stats in runs) > 10
    assert sum(stats.prefix_hit_tokens for stats in runs) > 100


def test_a_busy_adapter_starves_no_other_and_the_base_model_never_waits():
    (loop, _), ids, first_seen = start("ab", slots=1), count(2), {}
    for step in range(30):
        loop.add(Request(next(ids), [1], 4, adapter="a"))
        if step == 5:
            loop.add(Request(0, [1], 4, adapter="b"))
            loop.add(Request(1, [1], 4))
        first_seen |= dict.fromkeys(loop.step().started, step)
    assert first_seen[1] <= 6 and first_seen[1] < first_seen[0] <= 11


def test_queued_requests_share_their_adapters_turn():
    loop, worker = start("ab", slots=1)
    for index in range(16):
        loop.add(Request(index, [1], 4, adapter="ab"[index % 2]))
    while loop.busy:
        loop.step()
    assert worker.fills == 2 and loop.stats().steps == 8


def test_a_request_for_a_dropped_adapter_leaves_no_trace():
    loop, _ = start("a", slots=1)
    loop.load_adapter(Adapter("b", b"", {}))
    with pytest.raises(UnknownAdapterError):
        loop.add(Request(0, [1], 4, adapter="a"))
    assert not loop.busy
