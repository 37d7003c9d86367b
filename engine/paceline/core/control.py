"""`EngineControl`: pausing, sleep and weight updates, and the requests that each of them stops.

It stands between an engine core and whoever feeds it requests. Its calls take effect in the order that they
were made. One that must wait for the open requests to end holds back the calls and the requests after it.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, NamedTuple, get_args

from paceline.config import ConfigError
from paceline.core.engine_core import EngineCore
from paceline.core.lora import UnknownAdapterError
from paceline.messages import MemoryTag, PauseMode, Refusal, Request, StepOutput

MEMORY_TAGS = frozenset(get_args(MemoryTag))
WAKE_TAGS = MEMORY_TAGS | {"scheduling"}


class EngineStateError(RuntimeError):
    """The call does not fit the engine's state, such as an update while its weights are asleep."""


class _Call(NamedTuple):
    action: Callable[[], Any]
    waits_for_requests: bool
    result: Future[Any]


class EngineControl:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self._calls: deque[_Call] = deque()
        self._held: dict[int, Request] = {}  # by id, those that came while a call was waiting
        self._output = StepOutput()  # what happened to requests outside a step
        self._paused = False
        self._pause_admits: bool | None = None  # whether new requests queue; None outside a pause
        self._asleep: set[str] = set()  # memory tags
        self._updating = False
        self._has_whole_weights = True
        self._weight_version = "default"

    # Requests

    @property
    def busy(self) -> bool:
        has_output = bool(self._output.ids or self._output.finished)
        return has_output or bool(self._calls) or (self._core.busy and not self._is_stopped)

    def why_stopped(self) -> str | None:
        """Return why a new request would not run now, if it would not."""
        if self._asleep:
            return "The engine is asleep. wake_up makes it serve again."
        if self._updating:
            return "The engine's weights are being updated."
        if not self._has_whole_weights:
            return (
                "The engine's weights are incomplete, since an update broke off or sleep level 2 "
                "discarded them. It serves again after a whole update."
            )
        return None if self._pause_admits is None else "The engine is paused."

    def refusal(self) -> str | None:
        """Return why a new request is refused, or None if it would run or wait its turn."""
        return None if self._pause_admits else self.why_stopped()

    def add(self, request: Request) -> None:
        if cause := self.refusal():
            self._refuse(request, "not_serving", cause)
        elif self._calls:
            self._held[request.id] = request
        else:
            try:
                self._core.add(request)
            except UnknownAdapterError:
                cause = "The request's LoRA adapter was unloaded or replaced before the request started."
                self._refuse(request, "adapter_changed", cause)

    def abort(self, request_id: int) -> None:
        self._held.pop(request_id, None)
        self._core.abort(request_id)

    def abort_all(self) -> int:
        """End every open request with the tokens that it has. Return how many there were."""
        self._check_is_alone()
        self._core.finish_steps(self._output)
        request_ids = [*self._core.request_ids, *self._held]
        for request_id in request_ids:
            self.abort(request_id)
            self._output.finished[request_id] = "abort"
        return len(request_ids)

    def step(self) -> StepOutput:
        if self._calls:
            self._run_calls()
        if self._output.ids or self._output.finished or self._is_stopped or not self._core.busy:
            output, self._output = self._output, StepOutput()
            return output
        return self._core.step()

    # Pausing and sleep

    def pause(self, mode: PauseMode = "abort", clear_cache: bool = False) -> Future[None]:
        """Stop stepping. Open requests are aborted, waited for or kept. Only "keep" admits new ones."""
        clears = clear_cache and mode != "keep"
        return self._pause(mode, mode == "keep", self._drop_kv_cache if clears else lambda: None)

    def resume(self) -> Future[None]:
        def resume() -> None:
            if self._asleep:
                raise EngineStateError("the engine is asleep, so it needs wake_up")
            self._paused, self._pause_admits = False, None

        return self._call(resume)

    def is_paused(self) -> bool:
        return self._paused

    def sleep(self, level: int = 1, mode: PauseMode = "abort") -> Future[None]:
        """Pause. Level 1 also frees the device's memory, and level 2 keeps no copy of the weights."""
        if level not in (0, 1, 2):
            raise ConfigError(f"the sleep level must be 0, 1 or 2, not {level!r}")
        if level and not self._core.can_sleep:
            raise ConfigError(f"sleep level {level} needs enable_sleep_mode (--enable-sleep-mode)")

        def free_memory() -> None:
            if not level:
                return
            self._end_update()
            self._drop_kv_cache()
            self._asleep = set(MEMORY_TAGS)
            try:
                self._core.call_workers("sleep", level)
            finally:
                self._check_weights()

        return self._pause(mode, mode == "keep" or not level, free_memory)

    def wake_up(self, tags: Iterable[str] | None = None) -> Future[bool]:
        """Take back the memory with these tags, or all. Once none is asleep, resume and return True."""
        wanted = set([tags] if isinstance(tags, str) else tags or WAKE_TAGS)
        if unknown := wanted - WAKE_TAGS:
            raise ConfigError(f"the tags are {', '.join(sorted(WAKE_TAGS))}, not {unknown.pop()!r}")

        def wake_up() -> bool:
            for tag in sorted(wanted & self._asleep, reverse=True):  # the weights first
                self._core.call_workers("wake_up", tag)
                self._asleep.remove(tag)
            if not self._asleep:
                self._paused, self._pause_admits = False, None
            return not self._asleep

        return self._call(wake_up)

    # Weight updates

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> Future[None]:
        """Have the workers join a trainer's process group."""
        return self._call(lambda: self._core.call_workers("join_trainer", init_info))

    def shutdown_weight_transfer_engine(self) -> Future[None]:
        return self._call(lambda: self._core.call_workers("leave_trainer"))

    def start_weight_update(self) -> Future[None]:
        """Begin an update that comes in parts, once the open requests have ended or were kept by a pause."""
        return self._call(self._start_update, waits_for_requests=True)

    def receive_weights(self, update_info: dict[str, Any]) -> Future[None]:
        """Take the tensors that the trainer broadcasts, as one part of the update that has been started."""
        return self._call(lambda: self._continue_update([("receive_tensors", update_info)]))

    def finish_weight_update(self, weight_version: str | None = None) -> Future[None]:
        return self._call(lambda: self._finish_update(weight_version))

    def update_from_checkpoint(self, path: str | None, weight_version: str | None = None) -> Future[None]:
        """Load a whole checkpoint, which by default is the one that the engine started with."""
        return self._whole_update([("load_checkpoint", path)], weight_version)

    def update_from_tensors(
        self, named_tensors: Iterable[tuple[str, Any]], weight_version: str | None = None
    ) -> Future[None]:
        return self._whole_update((("load_tensor", *pair) for pair in named_tensors), weight_version)

    def get_weight_version(self) -> str:
        return self._weight_version

    def update_weight_version(self, weight_version: str) -> None:
        self._weight_version = weight_version

    @property
    def _is_stopped(self) -> bool:
        return self._paused or self._updating or not self._has_whole_weights

    def _refuse(self, request: Request, refusal: Refusal, cause: str) -> None:
        self._output.finished[request.id], self._output.errors[request.id] = "error", cause
        self._output.refused[request.id] = refusal

    def _check_is_alone(self) -> None:
        if self._core.has_peer:
            raise EngineStateError("an engine with a kv_transfer_config cannot pause, sleep or be updated")

    def _call(self, action: Callable[[], Any], waits_for_requests: bool = False) -> Future[Any]:
        self._check_is_alone()
        self._calls.append(call := _Call(action, waits_for_requests, Future()))
        self._run_calls()
        return call.result

    def _run_calls(self) -> None:
        while self._calls:
            if self._calls[0].waits_for_requests and self._core.request_ids and not self._is_stopped:
                return
            call = self._calls.popleft()
            try:
                self._core.finish_steps(self._output)
                call.result.set_result(call.action())
            except Exception as error:  # it goes to the caller, and the engine lives on
                call.result.set_exception(error)
        held, self._held = self._held, {}
        for request in held.values():
            self.add(request)

    def _pause(self, mode: PauseMode, admits: bool, then: Callable[[], None]) -> Future[None]:
        if mode not in get_args(PauseMode):
            raise ConfigError(f"the mode must be abort, wait or keep, not {mode!r}")
        self._check_is_alone()
        if mode == "wait" and self._core.request_ids:  # an earlier pause may have kept them
            if self._asleep or self._updating or not self._has_whole_weights:
                raise EngineStateError(f"the kept requests cannot be waited for. {self.why_stopped()}")
            self._paused = False
        self._pause_admits = admits  # at once, so that no new request waits only to be refused
        if mode == "abort":
            self.abort_all()

        def pause() -> None:
            self._paused, self._pause_admits = True, admits
            then()

        return self._call(pause, waits_for_requests=mode == "wait")

    def _drop_kv_cache(self) -> None:
        """Forget all that is cached. Requests that were kept will compute theirs again."""
        self._core.preempt_all()
        self._core.reset_prefix_cache()

    def _whole_update(self, parts: Iterable[tuple[Any, ...]], weight_version: str | None) -> Future[None]:
        def update() -> None:
            self._start_update()
            self._continue_update(parts)
            self._finish_update(weight_version)

        return self._call(update, waits_for_requests=True)

    def _start_update(self) -> None:
        if "weights" in self._asleep:
            raise EngineStateError('the weights are asleep, so wake_up with the tag "weights" comes first')
        self._end_update()  # one that a trainer began and never finished
        self._drop_kv_cache()
        self._updating = True
        self._continue_update([("start_update",)])

    def _continue_update(self, worker_calls: Iterable[tuple[Any, ...]]) -> None:
        """Any failure, even Ctrl-C in the caller's own iterator, ends the update."""
        if not self._updating:
            raise EngineStateError("no update is under way, so start_weight_update comes first")
        try:
            for call in worker_calls:
                self._core.call_workers(*call)
        except BaseException:
            with suppress(Exception):  # the first error says more
                self._end_update()
            raise

    def _finish_update(self, weight_version: str | None) -> None:
        self._continue_update([("finish_update",)])
        self._end_update()
        self._weight_version = self._weight_version if weight_version is None else weight_version

    def _end_update(self) -> None:
        if self._updating:
            self._updating, self._has_whole_weights = False, False
            self._core.call_workers("end_update")
            self._check_weights()

    def _check_weights(self) -> None:
        self._has_whole_weights = False  # should the workers not answer
        self._has_whole_weights = all(self._core.call_workers("has_whole_weights"))
