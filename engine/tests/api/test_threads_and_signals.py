"""The Python API from several threads, after a fork, and under Ctrl-C."""

import asyncio
import itertools
import multiprocessing
import signal
import subprocess
import sys
import threading
from concurrent.futures import Future
from contextlib import suppress

import pytest

from paceline import LLM, AsyncLLM, BeamSearchParams, SamplingParams

pytestmark = pytest.mark.slow

ENGINE = {"dtype": "float32", "block_size": 16, "queue_depth": 2, "num_gpu_blocks_override": 64}
PROMPTS = [list(range(first, first + 20)) for first in (20, 60, 100)]
PATIENCE = 60  # seconds after which a call counts as hung


def greedy(max_tokens=12, **fields):
    return SamplingParams(temperature=0, ignore_eos=True, max_tokens=max_tokens, **fields)


def tokens(llm, prompt):
    return llm.generate(prompt, greedy(), use_tqdm=False)[0].outputs[0].token_ids


async def async_tokens(engine, prompt):
    return [output async for output in engine.generate(prompt, greedy())][-1].outputs[0].token_ids


def in_thread(function, *arguments):
    """Return a future. The thread is a daemon, so that one that hangs fails only its own test."""
    future = Future()

    def run():
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


@pytest.fixture(autouse=True)
def sigint_raises():
    original = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    yield
    signal.signal(signal.SIGINT, original)


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **ENGINE)


@pytest.fixture(scope="module")
def expected(llm):
    return [tokens(llm, prompt) for prompt in PROMPTS]


@pytest.fixture
def async_llm(folder):
    engine = AsyncLLM(folder, **ENGINE)
    yield engine
    engine.shutdown()


def test_every_block_returns_wherever_an_interrupt_lands(llm, expected):
    def generate_with_interrupt(at_line):
        """Send SIGINT at the nth line that the engine's core runs. Return whether it ran that many."""
        lines = itertools.count()

        def trace(frame, event, _):
            if "/paceline/core/" not in frame.f_code.co_filename:
                return None
            if event == "line" and next(lines) == at_line:
                signal.raise_signal(signal.SIGINT)
            return trace

        sys.settrace(trace)
        try:
            llm.generate(PROMPTS[0], greedy(2), use_tqdm=False)
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        assert next(lines) <= at_line, "the interrupt was swallowed"
        return False

    at_line = 0
    while generate_with_interrupt(at_line):
        stats = llm._engine_core.stats()
        assert (stats.used_blocks, stats.running, stats.waiting) == (0, 0, 0), at_line
        at_line += 5
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert at_line > 100 and tokens(llm, PROMPTS[0]) == expected[0]


@pytest.mark.parametrize("method", ["generate", "beam_search"])
def test_an_interrupt_arrives_from_code_that_swallows_exceptions(llm, method):
    def token_ids():
        with suppress(KeyboardInterrupt):  # as msgspec does while it looks a type up
            signal.raise_signal(signal.SIGINT)
        yield from PROMPTS[0]

    params = greedy() if method == "generate" else BeamSearchParams(1, 1)
    with pytest.raises(KeyboardInterrupt):
        getattr(llm, method)({"prompt_token_ids": token_ids()}, params, use_tqdm=False)


def test_any_signal_can_interrupt_a_logits_processor(llm, expected):
    went_on = []

    def processor(output, logits):
        signal.raise_signal(signal.SIGUSR1)
        went_on.append(True)
        return logits

    original = signal.signal(signal.SIGUSR1, lambda *_: sys.exit(3))
    try:
        with pytest.raises(SystemExit):
            llm.generate(PROMPTS, greedy(logits_processors=[processor]), use_tqdm=False)
    finally:
        signal.signal(signal.SIGUSR1, original)
    assert (went_on, llm._engine_core.stats().used_blocks) == ([], 0)
    assert tokens(llm, PROMPTS[0]) == expected[0]


def test_threads_share_an_llm(llm, expected):
    futures = [in_thread(tokens, llm, prompt) for prompt in PROMPTS]
    assert [future.result(PATIENCE) for future in futures] == expected


def test_a_logits_processor_cannot_call_its_own_llm(llm):
    params = greedy(logits_processors=[lambda output, logits: tokens(llm, PROMPTS[1])])
    with pytest.raises(RuntimeError, match="its own logits processor"):
        llm.generate(PROMPTS[0], params, use_tqdm=False)


def test_event_loops_in_several_threads_share_an_async_llm(async_llm, expected):
    for _ in range(2):
        futures = [in_thread(asyncio.run, async_tokens(async_llm, prompt)) for prompt in PROMPTS]
        assert [future.result(PATIENCE) for future in futures] == expected


def test_abort_and_shutdown_reach_a_request_on_another_event_loop(async_llm):
    def start_long_request():
        started = threading.Event()

        async def finish_reason():
            async for output in async_llm.generate(PROMPTS[0], greedy(480, n=8), "long"):  # noqa: B007
                started.set()
            return output.outputs[0].finish_reason

        future = in_thread(asyncio.run, finish_reason())
        assert started.wait(PATIENCE)
        return future

    aborted = start_long_request()
    asyncio.run(async_llm.abort(["unknown", "long"]))
    assert aborted.result(PATIENCE) == "abort"
    failed = start_long_request()
    async_llm.shutdown()
    for future in (failed, in_thread(asyncio.run, async_tokens(async_llm, PROMPTS[0]))):
        with pytest.raises(RuntimeError, match="engine has stopped"):
            future.result(PATIENCE)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_told_why_it_cannot_generate(llm, async_llm, folder, expected):
    def child():
        for call in (
            lambda: asyncio.run(async_tokens(async_llm, PROMPTS[0])),
            lambda: tokens(llm, PROMPTS[0]),
            lambda: LLM(folder, **ENGINE),
        ):
            with pytest.raises(RuntimeError, match="spawn"):
                call()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(PATIENCE)
    process.kill()
    assert process.exitcode == 0
    assert asyncio.run(async_tokens(async_llm, PROMPTS[0])) == expected[0]


@pytest.mark.nightly
def test_workers_end_quietly_with_a_child_of_multiprocessing(folder, tmp_path):
    (script := tmp_path / "job.py").write_text(f"""
import multiprocessing, paceline
def job():
    global llm
    llm = paceline.LLM({folder!r}, tensor_parallel_size=2, device="cpu", num_gpu_blocks_override=100)
if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=job)).start()
    child.join()
    raise SystemExit(child.exitcode)
""")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert "Traceback" not in done.stderr
