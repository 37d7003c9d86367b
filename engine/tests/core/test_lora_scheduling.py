"""LoRA slots as a budget of the scheduler, on a worker with no model."""

import random
from itertools import count

import pytest
from fake_worker import FULL, VOCAB, FakeWorker, expected_reply, fake_engine
from msgspec.structs import replace

from paceline.core.lora import UnknownAdapterError
from paceline.messages import Adapter, Request
from paceline.step import KVCacheConfig, Limits


def as_salted(request):
    """The fake worker's cache and tokens depend on a request's salt."""
    return replace(request, cache_salt=request.adapter)


class SlottedWorker(FakeWorker):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.stored, self.in_slot, self.slot_of, self.fills = set(), {}, {}, 0

    def forward(self, step):
        for update in step.lora_updates:
            assert (update.adapter is None) == (update.key in self.stored)
            if update.slot is None:
                self.stored.remove(update.key)
            else:
                assert 0 <= update.slot < self.limits.max_loras
                self.stored.add(update.key)
                self.in_slot[update.slot], self.slot_of[update.key] = update.key, update.slot
                self.fills += 1
        step.new_requests = [each._replace(request=as_salted(each.request)) for each in step.new_requests]
        super().forward(step)
        for key in {self.requests[slot].adapter for slot in step.slots} - {""}:
            assert key in self.stored and self.in_slot[self.slot_of[key]] == key


def start(keys, slots, max_num_seqs=8, blocks=200, depth=2):
    limits = Limits(max_num_seqs, 16, 40, 4, queue_depth=depth, max_loras=slots)
    engine = fake_engine(limits, KVCacheConfig(blocks, (FULL,)), worker=SlottedWorker)
    for key in keys:
        engine.load_adapter(Adapter(key, b"", {}), *keys)
    return engine, engine._executor


def drive(seed):
    """Arrivals, aborts and replaced adapters, on a cache that barely holds the longest request."""
    rng, keys = random.Random(seed), list("abcd")
    engine, worker = start(
        keys, rng.randint(1, 3), rng.randint(1, 6), rng.choice([10, 16]), rng.randint(1, 2)
    )
    requests, tokens, ends = [], {}, {}
    for step in range(3000):
        while len(requests) < 24 and rng.random() < 0.4:
            prompt, key = [1] * rng.randrange(16) + [rng.randrange(VOCAB)], rng.choice(["", *keys])
            how = dict(priority=rng.choice([0, 0, 1]), adapter=key)
            requests.append(Request(len(requests), prompt, rng.randint(1, 20), **how))
            engine.add(requests[-1])
        if requests and rng.random() < 0.05:
            engine.abort(victim := rng.choice(requests).id)
            ends.setdefault(victim, "abort")
        if rng.random() < 0.05:
            keys[rng.randrange(4)] = str(step)
            engine.load_adapter(Adapter(str(step), b"", {}), *keys)
        output = engine.step()
        for owner, token in zip(output.ids, output.tokens, strict=True):
            tokens.setdefault(owner, []).append(token)
        ends |= output.finished
        if len(requests) == 24 and not engine.busy:
            break
    for request in requests:
        if ends[request.id] != "abort":
            assert tokens[request.id] == expected_reply(as_salted(request))[0]
    engine.load_adapter(Adapter("last", b"", {}))
    engine.add(Request(99, [1], 1, adapter="last"))
    engine.step()
    assert worker.stored == {"last"}
    return engine.stats()


@pytest.mark.slow
def test_every_request_ends_on_its_own_adapter():
    runs = [drive(seed) for seed in range(15)]
    assert sum(stats.preemptions for stats in runs) > 10
    assert sum(stats.prefix_hit_tokens for stats in runs) > 100


def test_a_busy_adapter_starves_no_other_and_the_base_model_never_waits():
    (engine, _), ids, first_seen = start("ab", slots=1), count(2), {}
    for step in range(30):
        engine.add(Request(next(ids), [1], 4, adapter="a"))
        if step == 5:
            engine.add(Request(0, [1], 4, adapter="b"))
            engine.add(Request(1, [1], 4))
        first_seen |= dict.fromkeys(engine.step().started, step)
    assert first_seen[1] <= 6 and first_seen[1] < first_seen[0] <= 11


def test_queued_requests_share_their_adapters_turn():
    engine, worker = start("ab", slots=1)
    for index in range(16):
        engine.add(Request(index, [1], 4, adapter="ab"[index % 2]))
    while engine.busy:
        engine.step()
    assert worker.fills == 2 and engine.stats().steps == 8


def test_a_request_for_a_dropped_adapter_leaves_no_trace():
    engine, _ = start("a", slots=1)
    engine.load_adapter(Adapter("b", b"", {}))
    with pytest.raises(UnknownAdapterError):
        engine.add(Request(0, [1], 4, adapter="a"))
    assert not engine.busy
