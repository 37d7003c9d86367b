"""Runs native libraries on untrusted input in helper processes, under limits on CPU time and memory.

A stack overflow, a failed allocation or an endless loop in such a library cannot be caught in Python.
In a helper process it costs one request a clear error, and the next call starts a new helper.

A helper answers pickled calls until its standard input closes.
"""

import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from queue import LifoQueue
from typing import Any, BinaryIO, TypeVar

import psutil

from paceline.matchers import STACK_BYTES

Result = TypeVar("Result")

# A grammar that compiles on a helper's stack has room to spare on the engine's.
_HELPER_STACK_BYTES = STACK_BYTES // 4
_HELPER_RECURSION_LIMIT = 20_000
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}


@dataclass(frozen=True)
class ResourceLimits:
    """What one call may use. CPU time is counted, so that a busy machine refuses nothing more."""

    cpu_seconds: float
    memory_bytes: int


class LimitError(Exception):
    """A call passed its limits, or crashed its helper. The message is a clause that says which."""


class IsolatedPool:
    """Up to `size` helper processes, each started when it is first needed. Any thread may use the pool.

    A helper imports the modules in `preload` as it starts, so that no later call makes it wait or grow.
    """

    def __init__(self, size: int, preload: Sequence[str] = ()) -> None:
        self._size = size
        self._preload = preload
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a fork must not share its parent's pipes

    def call(self, limits: ResourceLimits, function: Callable[..., Result], *arguments: Any) -> Result:
        """Return `function(*arguments)` as a helper computes it, or raise what it raises."""
        helper = self._idle.get()
        try:
            return helper.call(limits, function, arguments)
        finally:
            self._idle.put(helper)

    def submit(
        self, limits: ResourceLimits, function: Callable[..., Result], *arguments: Any
    ) -> Future[Result]:
        """Start `call` without waiting for it."""
        return self._waiting_threads.submit(self.call, limits, function, *arguments)

    def _reset(self) -> None:
        self._waiting_threads = ThreadPoolExecutor(self._size, "isolation")
        self._idle: LifoQueue[_Helper] = LifoQueue()  # the last one used is the one that has started
        for _ in range(self._size):
            self._idle.put(_Helper(self._preload))


class _Helper:
    """The caller's end of one helper process."""

    def __init__(self, preload: Sequence[str]) -> None:
        self._preload = preload
        self._process: subprocess.Popen[bytes] | None = None

    def call(
        self, limits: ResourceLimits, function: Callable[..., Result], arguments: tuple[Any, ...]
    ) -> Result:
        if self._process is None or self._process.poll() is not None:
            self._process = _start_helper(self._preload)
        process = self._process
        assert process.stdin and process.stdout
        try:
            pickle.dump((limits, function, arguments), process.stdin)
            process.stdin.flush()
            result, error = pickle.load(process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            raise _explain_exit(process.wait(), limits) from None
        except BaseException:  # after Ctrl-C, the next call would get this call's answer
            process.kill()
            process.wait()
            raise
        try:
            if error:
                raise error
            return result
        finally:
            del error  # its traceback holds this frame, and the cycle would keep the whole request


def _start_helper(preload: Sequence[str]) -> subprocess.Popen[bytes]:
    # Not multiprocessing, which would import the user's main module again.
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()", *preload],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )


def _explain_exit(status: int, limits: ResourceLimits) -> Exception:
    if status == -signal.SIGPROF:
        return LimitError(f"it takes more than {limits.cpu_seconds:g} s of CPU time")
    if status < 0:
        return LimitError(f"{_too_large(limits)} ({signal.Signals(-status).name})")
    return RuntimeError(f"A helper process exited with status {status}.")


def _too_large(limits: ResourceLimits) -> str:
    return (
        f"it is nested too deeply, is damaged, or takes more than {limits.memory_bytes >> 20} MiB of memory"
    )


def serve() -> None:
    """Be a helper process, whose arguments name the modules to preload."""
    # These reach the whole process group, while the server may still be finishing its requests.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the answers
    for module in sys.argv[1:]:
        import_module(module)
    sys.setrecursionlimit(_HELPER_RECURSION_LIMIT)
    threading.stack_size(_HELPER_STACK_BYTES)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(_answer_calls, sys.stdin.buffer, answers).result()


def _answer_calls(calls: BinaryIO, answers: BinaryIO) -> None:
    with suppress(EOFError, BrokenPipeError), answers:
        while True:
            pickle.dump(_call_within(*pickle.load(calls)), answers)
            answers.flush()


def _call_within(
    limits: ResourceLimits, function: Callable[..., Any], arguments: tuple[Any, ...]
) -> tuple[Any, Exception | None]:
    """Return the call's result and its exception, one of which is None."""
    usual_limit, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
    memory_limit = psutil.Process().memory_info().vms + limits.memory_bytes
    if usual_limit != resource.RLIM_INFINITY:
        memory_limit = min(memory_limit, usual_limit)
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, hard_limit))
    # The timer's signal ends the process, even in native code.
    signal.setitimer(signal.ITIMER_PROF, limits.cpu_seconds)
    try:
        return function(*arguments), None
    except (MemoryError, RecursionError):
        return None, LimitError(_too_large(limits))
    except Exception as error:
        return None, error
    except BaseException as panic:  # how a panic in a Rust library arrives
        return None, LimitError(f"a library failed on it ({panic})")
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (usual_limit, hard_limit))
