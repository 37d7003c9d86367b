"""The driver's handling of sessions, on random ones, with a stand-in for the network."""

import asyncio
import random
from math import inf

import pytest

from paceline_bench.client.driver import TIME_WAS_UP, Call, Driver, Pacing, Target


class Offline(Driver):
    """Answers each call after a moment, or fails it."""

    def connect_for(self, exchange):
        exchange.sent = exchange.taken
        failure = ("timeout", "") if self.rng.random() < self.failing else None
        self.loop.call_later(self.rng.random() * 0.002, self.finish, exchange, failure)


def random_calls(rng):
    calls = []
    for _ in range(rng.randint(1, 8)):
        calls.append(Call(b"", 0))
        for place in range(1, rng.randint(1, 6)):
            after = tuple(rng.sample(range(place), rng.randint(0, min(place, 3))))
            calls.append(Call(b"", rng.choice([0, 0.002]), follows=True, after=after))
    return calls


@pytest.mark.slow
@pytest.mark.parametrize(("stop_s", "failing"), [(inf, 0), (0.005, 0), (inf, 0.9), (0.005, 0.5)])
def test_every_pass_ends_with_its_order_and_its_cap_kept(stop_s, failing):
    async def check(rng):
        pacing = Pacing(rng.randint(1, 3), stop_s, stagger_s=rng.choice([0, 0.002]))
        driver = Offline(Target("", 0, False, timeout_s=0.001), random_calls(rng), pacing)
        driver.rng, driver.failing = rng, failing
        with driver.spill:
            await asyncio.wait_for(driver.run(asyncio.get_running_loop().time(), lambda finished: None), 30)
        sent = [each for each in driver.exchanges if each.sent > 0]
        for each in driver.exchanges:
            if each in sent:
                assert all(each.session.exchanges[place].ended <= each.sent for place in each.call.after)
            else:
                assert (
                    stop_s < inf if each.failure == TIME_WAS_UP else failing and each.failure[0] == "not_sent"
                )
        spans = {
            each.session: (each.session.first.sent, max(e.ended for e in sent if e.session is each.session))
            for each in sent
        }.values()
        assert all(sum(a <= start < b for a, b in spans) <= pacing.concurrency for start, _ in spans)

    for seed in range(40):
        asyncio.run(check(random.Random(seed)))
