"""Pauses and updates beside open requests: no reply mixes two versions unless a pause kept it."""

import pytest
from tiny_checkpoints import rewritten
from tiny_engines import prompts, start
from tiny_hybrids import write_hybrid
from tiny_models import greedy, run

from paceline.core.control import EngineControl, EngineStateError
from paceline.messages import Request

PROMPT = prompts(40)[0]


class Bench:
    """An engine with two steps in flight, and all that it has said so far."""

    def __init__(self, old, new):
        self.old, self.new = old, new
        self.control = EngineControl(start(old, queue_depth=2, enable_sleep_mode=True))
        self.tokens, self.finished, self.refused = {}, {}, []

    def add(self, id, max_tokens=24):
        self.tokens[id] = []
        self.control.add(Request(id, PROMPT, max_tokens))

    def step(self, limit=1000):
        while self.control.busy and (limit := limit - 1) >= 0:
            output = self.control.step()
            for id, token in zip(output.ids, output.tokens, strict=True):
                self.tokens[id].append(token)
            self.finished |= output.finished
            self.refused += output.refused


def continuation(folder, prompt=PROMPT, length=24):
    return run(start(folder), greedy([prompt], length))[0]["tokens"]


def negated(tensors):
    return {name: -each if "layers.0." in name and each.ndim == 2 else each for name, each in tensors.items()}


@pytest.fixture
def bench(tiny_model, tmp_path):
    bench = Bench(tiny_model(), str(rewritten(tiny_model(), tmp_path, negated)))
    bench.add(0)
    bench.step(5)
    return bench


def test_an_update_waits_for_open_requests_and_holds_back_new_ones(bench):
    update = bench.control.update_from_checkpoint(bench.new)
    bench.add(1)
    bench.add(2)
    bench.control.abort(2)
    assert not update.done()
    bench.step()
    assert update.result() is None
    old, new = continuation(bench.old), continuation(bench.new)
    assert old != new and bench.tokens == {0: old, 1: new, 2: []}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3.5"])
@pytest.mark.parametrize("level", [0, 2])
def test_a_kept_request_goes_on_as_the_new_weights_would(family, level, tiny_model, tmp_path):
    old = tiny_model() if family == "llama" else write_hybrid(tmp_path / "old", family)
    bench = Bench(old, str(rewritten(old, tmp_path / "new", negated)))
    bench.add(0)
    bench.step(12)
    bench.control.sleep(level, "keep").result()
    bench.add(1)
    bench.step()
    before = list(bench.tokens[0])
    assert 0 < len(before) < 24 and not bench.tokens[1] and not bench.finished
    if level:
        bench.control.wake_up(["weights"]).result()
    bench.control.update_from_checkpoint(bench.new).result()
    bench.control.wake_up().result()
    bench.step()
    assert bench.tokens[0] == before + continuation(bench.new, PROMPT + before, 24 - len(before))
    assert bench.tokens[1] == continuation(bench.new)


def test_a_pause_aborts_by_default_and_refuses_until_resume(bench):
    bench.control.pause().result()
    bench.add(1)
    bench.step()
    assert (bench.finished, bench.refused) == ({0: "abort", 1: "error"}, [1])
    assert bench.tokens[0] == continuation(bench.old)[: len(bench.tokens[0])] != []
    bench.control.resume().result()
    bench.add(2)
    bench.step()
    assert bench.finished[2] == "length"


def test_a_pause_that_waits_ends_with_the_last_request_and_later_calls_follow_it(bench):
    pause = bench.control.pause("wait")
    bench.add(1)
    resume = bench.control.resume()
    assert not (pause.done() or resume.done() or bench.control.is_paused())
    bench.step()
    assert (pause.result(), resume.result(), bench.control.is_paused()) == (None, None, False)
    assert (bench.finished, bench.refused) == ({0: "length", 1: "error"}, [1])


def test_a_pause_that_waits_lets_kept_requests_finish_or_says_that_they_cannot(bench):
    bench.control.sleep(1, "keep").result()
    with pytest.raises(EngineStateError, match=r"cannot be waited for\. The engine is asleep"):
        bench.control.pause("wait")
    bench.control.wake_up().result()
    bench.control.pause("keep").result()
    sleep = bench.control.sleep(1, "wait")
    assert not sleep.done()
    bench.step()
    assert sleep.result() is None and bench.control.is_paused()
    assert bench.tokens[0] == continuation(bench.old)


def test_requests_are_refused_between_the_start_and_the_end_of_an_update(bench):
    with pytest.raises(EngineStateError, match="start_weight_update comes first"):
        bench.control.finish_weight_update().result()
    started = bench.control.start_weight_update()
    bench.step()
    bench.add(1)
    bench.step()
    assert (started.result(), bench.finished) == (None, {0: "length", 1: "error"})
    bench.control.update_from_checkpoint(bench.old).result()  # it replaces the one that was left open
    assert bench.control.refusal() is None
