"""Helper processes: a call that crashes, hangs or takes too much memory fails alone."""

import ctypes
import multiprocessing
import os
import re
import signal
import threading
import time

import psutil
import pytest

from paceline.frontend.isolation import IsolatedPool, LimitError, ResourceLimits

LIMITS = ResourceLimits(cpu_seconds=0.3, memory_bytes=2**27)


@pytest.fixture(scope="module")
def pool():
    return IsolatedPool(1)


@pytest.mark.slow
def test_results_and_exceptions_come_back_from_one_process(pool):
    helper = pool.call(LIMITS, os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        pool.call(LIMITS, int, "a")
    assert pool.call(LIMITS, os.write, 1, b"what a library prints\n") == 22
    assert pool.call(LIMITS, time.sleep, 2 * LIMITS.cpu_seconds) is None  # waiting is not work
    assert pool.submit(LIMITS, os.getpid).result() == helper != os.getpid()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ((ctypes.string_at, 0), "SIGSEGV"),
        ((bytearray, 2**28), "more than 128 MiB"),
        ((re.match, "(a*)*b", "a" * 99), "more than 0.3 s of CPU time"),
    ],
    ids=["crash", "memory", "time"],
)
def test_a_call_past_its_limits_fails_and_the_next_works(pool, call, cause):
    with pytest.raises(LimitError, match=cause):
        pool.call(LIMITS, *call)
    assert pool.call(LIMITS, abs, -1) == 1


def test_a_helper_that_was_killed_while_idle_is_replaced(pool):
    helper = psutil.Process(pool.call(LIMITS, os.getpid))
    helper.kill()
    os.waitid(os.P_PID, helper.pid, os.WEXITED | os.WNOWAIT)
    assert pool.call(LIMITS, abs, -1) == 1


def test_an_interrupted_call_leaves_no_stale_answer(pool, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    pool.call(LIMITS, abs, 0)
    threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        pool.call(LIMITS, time.sleep, 60)
    assert pool.call(LIMITS, abs, -1) == 1


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_starts_helpers_of_its_own(pool):
    def in_fork():
        assert pool.submit(LIMITS, os.getppid).result() == os.getpid()

    pool.submit(LIMITS, abs, 0).result()
    fork = multiprocessing.get_context("fork").Process(target=in_fork)
    fork.start()
    fork.join()
    assert (fork.exitcode, pool.call(LIMITS, os.getppid)) == (0, os.getpid())
