"""`LocalEngine`, which steps an engine core in the caller's own thread, with no link between them."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paceline.core.control import EngineControl
from paceline.core.engine_core import EngineCore
from paceline.frontend.arguments import per_prompt
from paceline.frontend.custom_processors import call_processor
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import AdapterCache, LoRARequest
from paceline.frontend.output_processor import OutputProcessor, Sequence
from paceline.frontend.params import RequestError
from paceline.interrupts import DeferredSignals
from paceline.ipc.launch import refuse_after_fork
from paceline.messages import Adapter

LoRARequestArg = LoRARequest | list[LoRARequest | None] | None


class LocalEngine:
    """Hold `exclusive()` around `load_adapters` and `run`."""

    def __init__(self, engine_core: EngineCore, input_processor: InputProcessor) -> None:
        self._engine_core, self._control = engine_core, EngineControl(engine_core)
        self._adapters = AdapterCache(input_processor, self._send_adapter)
        self._lock = threading.RLock()
        self._stepping_thread: threading.Thread | None = None

    def control(self, action: Callable[[EngineControl], Any]) -> Any:
        """Return the result of `action`, or of the future that it returns."""
        # Ctrl-C may end an update, which would otherwise wait for the caller's own iterator.
        with self.exclusive(), DeferredSignals(interruptible=EngineControl._continue_update):
            result = action(self._control)
        return result.result() if isinstance(result, Future) else result  # with no open request, it is done

    def exclusive(self) -> AbstractContextManager[Any]:
        """Return the lock that gives one call sole use of the engine core, which is not thread-safe."""
        refuse_after_fork()
        if self._stepping_thread is threading.current_thread():
            raise RuntimeError("An LLM cannot be called from its own logits processor or a signal handler.")
        return self._lock

    def load_adapters(self, requests: LoRARequestArg, num_prompts: int) -> list[str]:
        """Load the adapters of one call, and return each prompt's adapter key."""
        each_request = per_prompt("lora_request", requests, num_prompts)
        keys: dict[LoRARequest, str] = {}
        for request in each_request:
            if request is not None:
                self._adapters.check(request)
                if request not in keys:
                    keys[request] = self._adapters.load(request, keys.values())
        return [keys.get(request, "") for request in each_request]

    def _send_adapter(self, adapter: Adapter, *kept_keys: str) -> None:
        with DeferredSignals():
            self._engine_core.load_adapter(adapter, *kept_keys)

    def run(
        self, sequences: list[Sequence], show_progress: bool, processor_errors: Iterable[BaseException] = ()
    ) -> None:
        """Step until every sequence has ended. Ctrl-C and a logits processor's error raise between steps."""
        if cause := self._control.why_stopped():
            raise RequestError(cause, status=503)
        running = OutputProcessor(self._engine_core.abort)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        progress = Progress(*columns, console=Console(stderr=True), disable=not show_progress)
        with DeferredSignals(interruptible=call_processor) as signals, progress:
            bar = progress.add_task("Generating", total=len(sequences))
            self._stepping_thread = threading.current_thread()
            try:
                for sequence in sequences:
                    sequence.on_finish = lambda _: progress.advance(bar)
                    self._engine_core.add(sequence.request)
                    running.add(sequence)
                    signals.deliver()
                while running:
                    running.deliver(self._engine_core.step())
                    signals.deliver()
                    for error in processor_errors:
                        raise error
            finally:
                self._stepping_thread = None
                for request_id in running:
                    self._engine_core.abort(request_id)
