"""Holds back Ctrl-C and other signals until a point where it is safe to raise."""

import inspect
import signal
import threading
import traceback
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")

_SIGNALS = signal.valid_signals()


class DeferredSignals:
    """Within this context, Python's signal handlers run only at `deliver` and at the exit.

    A handler may raise, as Ctrl-C's does, between any two bytecodes. Inside the scheduler that would leak
    blocks, and a finaliser or a C extension may swallow the exception. Handlers run only in the main thread,
    so in any other this does nothing.
    """

    def __init__(self, interruptible: Callable[..., Any] | None = None) -> None:
        """A signal is handled at once while `interruptible` runs, so its caller must catch any exception."""
        self._interruptible = interruptible.__code__ if interruptible else None
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._pending: list[int] = []
        self._deferring = False

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():
            try:
                for number in _SIGNALS:
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        signal.signal(number, self._on_signal)
            except BaseException:
                self._restore_handlers()
                raise
        self._deferring = True
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._restore_handlers()
        finally:
            self._deferring = False
            self._restore_handlers()  # again, in case a restored handler raised before the rest were back
            self.deliver()

    def deliver(self) -> None:
        """Run the handlers of the signals that have come, which may raise."""
        while self._pending:
            number = self._pending.pop(0)
            self._handlers[number](number, inspect.currentframe())

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        stack = traceback.walk_stack(frame)
        if not self._deferring or any(each.f_code is self._interruptible for each, _ in stack):
            self._handlers[number](number, frame)
        elif number not in self._pending:
            self._pending.append(number)

    def _restore_handlers(self) -> None:
        for number, handler in self._handlers.items():
            if signal.getsignal(number) == self._on_signal:  # unless a handler has installed another
                signal.signal(number, handler)


def map_between_signals(function: Callable[..., Result], *iterables: Iterable[Any]) -> list[Result]:
    """Like `map`, but signals are handled only between two calls of `function`."""
    results = []
    with DeferredSignals() as signals:
        for result in map(function, *iterables):
            results.append(result)
            signals.deliver()
    return results
