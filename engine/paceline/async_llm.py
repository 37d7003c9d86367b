"""`AsyncLLM`, the Python API for asyncio."""

import asyncio
import multiprocessing
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from secrets import token_hex
from typing import Any

from paceline.config import EngineConfig
from paceline.control_api import Action, AsyncLLMControl
from paceline.frontend.arguments import (
    Prompt,
    copy_sampling_params,
    process_prompt,
    read_options,
    refuse_unsupported,
)
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import AdapterCache, LoRARequest, set_adapter
from paceline.frontend.outputs import RequestOutput, RequestOutputBuilder
from paceline.frontend.params import RequestError, RequestOutputKind, SamplingParams
from paceline.ipc.client import Generation
from paceline.ipc.client_pool import ClientPool
from paceline.ipc.engine_proc import EngineCoreProc
from paceline.ipc.launch import refuse_after_fork, start_engine
from paceline.ipc.link import Link
from paceline.messages import Adapter


@dataclass
class _OpenRequest:
    event_loop: asyncio.AbstractEventLoop
    adapter_key: str = ""
    generation: Generation | None = None  # None while the prompt is being tokenised
    aborted: bool = False

    def abort(self) -> None:
        """End the request. Only its own event loop may call this."""
        self.aborted = True
        if self.generation:
            self.generation.abort()


class AsyncLLM(AsyncLLMControl):
    """Like `LLM`, for asyncio. The engine runs in a thread, and batches requests from any event loop."""

    def __init__(self, model: str, **options: Any) -> None:
        config, assets = read_options(model, options)
        folder = tempfile.mkdtemp(prefix="paceline-", dir="/tmp")
        self._remove_folder = weakref.finalize(self, _remove_folder, folder, os.getpid())
        self._engine_stopped, stop_notifier = multiprocessing.Pipe(duplex=False)
        self._link = Link(folder, sentinel=self._engine_stopped.fileno())
        self._clients = ClientPool(self._link, assets.config.stream_interval)
        self._open_requests: dict[str, _OpenRequest] = {}
        loaded: Future[InputProcessor] = Future()
        self._engine_thread = threading.Thread(
            target=self._run_engine, args=(config, assets, loaded, stop_notifier), daemon=True
        )
        self._engine_thread.start()
        try:
            self._input_processor = loaded.result()
        except KeyboardInterrupt:  # loading cannot be stopped, but nobody could ever shut this engine down
            loaded.add_done_callback(lambda _: None if loaded.exception() else self._engine_proc.stop())
            raise
        self._adapters = AdapterCache(self._input_processor, self._send_adapter)
        self._adapter_lock = threading.Lock()

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
        **others: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Yield an output whenever there are new tokens. Leaving the iteration early aborts the request."""
        refuse_after_fork()
        refuse_unsupported(others)
        params = copy_sampling_params(sampling_params)
        if params.logits_processors:
            raise RequestError("logits_processors work only with LLM.", "logits_processors")
        request_id = request_id or token_hex(16)
        request = _OpenRequest(asyncio.get_running_loop())
        if self._open_requests.setdefault(request_id, request) is not request:
            raise RequestError(f"request_id {request_id!r} is already in use.", "request_id")
        try:
            text, choices = await asyncio.to_thread(
                process_prompt, self._input_processor, prompt, params, priority
            )
            if lora_request is not None:
                await asyncio.to_thread(self._load_adapter, request, lora_request)
                set_adapter(choices, request.adapter_key)
            outputs = RequestOutputBuilder(self._input_processor.tokenizer, request_id, text, choices)
            streaming = params.output_kind is not RequestOutputKind.FINAL_ONLY
            deltas = params.output_kind is RequestOutputKind.DELTA
            with self._clients.borrow() as client:
                request.generation = client.start(choices, streaming)
                try:
                    if request.aborted:
                        request.abort()
                    async for updated in request.generation:
                        if streaming or all(choice.finish_reason for choice in choices):
                            yield outputs.delta(updated) if deltas else outputs.cumulative()
                finally:
                    request.abort()
                    request.generation = None  # its client may now go to another event loop
        finally:
            del self._open_requests[request_id]

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End one open request or several. The last output of each then has the finish reason "abort"."""
        refuse_after_fork()
        ids = [request_id] if isinstance(request_id, str) else request_id
        for request in filter(None, map(self._open_requests.get, ids)):
            if request.event_loop is asyncio.get_running_loop():
                request.abort()
            else:
                with suppress(RuntimeError):  # its event loop has just closed
                    request.event_loop.call_soon_threadsafe(request.abort)

    def shutdown(self) -> None:
        """Stop the engine. Open requests fail."""
        refuse_after_fork()
        self._engine_proc.stop()
        self._engine_thread.join()
        self._remove_folder()

    async def _control(self, action: Action) -> Any:
        refuse_after_fork()
        return await asyncio.wrap_future(self._engine_proc.submit(action))

    def _load_adapter(self, request: _OpenRequest, lora_request: LoRARequest) -> None:
        """Load the request's adapter without evicting any that another open request needs. This blocks."""
        with self._adapter_lock:
            in_use = [each.adapter_key for each in self._open_requests.copy().values() if each.adapter_key]
            request.adapter_key = self._adapters.load(lora_request, in_use)

    def _send_adapter(self, adapter: Adapter, *kept_keys: str) -> None:
        async def send() -> None:
            with self._clients.borrow() as client:
                await client.call("load_adapter", adapter, *kept_keys)

        asyncio.run(send())  # `_load_adapter`'s thread has no event loop

    def _run_engine(
        self,
        config: EngineConfig,
        assets: Assets,
        loaded: "Future[InputProcessor]",
        stop_notifier: Connection,
    ) -> None:
        try:
            # It starts in this thread because CUDA's current stream belongs to a thread.
            engine_core = start_engine(config)
            input_processor = InputProcessor(assets, engine_core.info, config.seed)
            self._engine_proc = EngineCoreProc(engine_core, self._link)
        except BaseException as error:
            loaded.set_exception(error)
            return
        loaded.set_result(input_processor)
        try:
            self._engine_proc.run()
        finally:
            self._clients.close()
            stop_notifier.send_bytes(b"")


def _remove_folder(folder: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child that exits must leave its parent's sockets alone
        shutil.rmtree(folder, ignore_errors=True)
