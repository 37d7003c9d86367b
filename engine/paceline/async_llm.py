"""The Python API for asyncio."""

import asyncio
import tempfile
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import suppress
from secrets import token_hex
from typing import Any

from paceline.config import EngineConfig
from paceline.frontend.arguments import Prompt, admit_prompt, own_copy, read_options, refuse_others
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import LoRARequest, RecentAdapters, give_adapter
from paceline.frontend.outputs import Outputs, RequestOutput
from paceline.frontend.params import RequestError, RequestOutputKind, SamplingParams
from paceline.ipc.client import EngineClient, EngineDeadError
from paceline.ipc.engine_proc import EngineCoreProc
from paceline.ipc.launch import start_engine
from paceline.ipc.link import Link


class AsyncLLM:
    """Like `LLM`, for asyncio: the step loop runs in a thread, and requests join it as they come."""

    def __init__(self, model: str, **options: Any) -> None:
        engine, assets = read_options(model, options)
        self._folder = tempfile.TemporaryDirectory(prefix="paceline-", dir="/tmp")
        self._link = Link(self._folder.name)
        self._client: EngineClient | None = None
        self._aborters: dict[str, Callable[[], None]] = {}  # of the open requests, by id
        loaded: Future[InputProcessor] = Future()
        self._thread = threading.Thread(target=self._run, args=(engine, assets, loaded), daemon=True)
        self._thread.start()
        self._input_processor = loaded.result()
        self._adapters = RecentAdapters(self._input_processor)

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
        """Yields an output whenever there are new tokens. Leaving the loop early ends the request."""
        refuse_others(others)
        sampling_params = own_copy(sampling_params)
        if sampling_params.logits_processors:
            raise RequestError("logits_processors work only with LLM.", "logits_processors")
        request_id = request_id or token_hex(16)
        if request_id in self._aborters:
            raise RequestError(f"request_id {request_id!r} is already in use.", "request_id")
        kind = sampling_params.output_kind
        aborted_early = asyncio.Event()  # while its prompt is being tokenised
        self._aborters[request_id] = aborted_early.set
        try:
            text, choices = await asyncio.to_thread(
                admit_prompt, self._input_processor, prompt, sampling_params, priority
            )
            client = self._connect()
            if lora_request is not None:
                give_adapter(choices, await self._load_adapter(client, self._adapters.check(lora_request)))
            generation = client.start(choices, streaming=kind is not RequestOutputKind.FINAL_ONLY)
            self._aborters[request_id] = generation.abort
            if aborted_early.is_set():
                generation.abort()
            outputs = Outputs(self._input_processor.tokenizer, request_id, text, choices)
            async for news in generation:
                if kind is not RequestOutputKind.FINAL_ONLY or all(each.finish_reason for each in choices):
                    yield outputs.make(news if kind is RequestOutputKind.DELTA else None)
        finally:
            self._aborters.pop(request_id)()

    async def abort(self, request_id: str) -> None:
        if abort := self._aborters.get(request_id):
            abort()

    def shutdown(self) -> None:
        """Stop the step loop. Open requests fail."""
        self._host.stop()
        self._thread.join()
        if self._client:
            self._client.close()
        self._folder.cleanup()

    async def _load_adapter(self, client: EngineClient, request: LoRARequest) -> str:
        """Its key, which is good until the caller next waits."""
        async with self._loading:
            if adapter := await asyncio.to_thread(self._adapters.read_if_absent, request):
                await client.call("load_adapter", adapter, *self._adapters.keys.values())
            return self._adapters.use(request, adapter)

    def _connect(self) -> EngineClient:
        if not self._thread.is_alive():
            raise EngineDeadError
        if self._client is None or self._client.events is not asyncio.get_running_loop():
            if self._client:
                self._client.close()
            self._client, self._loading = EngineClient(self._link), asyncio.Lock()
        return self._client

    def _run(self, engine: EngineConfig, assets: Assets, loaded: "Future[InputProcessor]") -> None:
        try:
            loop = start_engine(engine)  # here, because a device's current stream belongs to a thread
            self._host = EngineCoreProc(loop, self._link)
        except Exception as error:
            return loaded.set_exception(error)
        loaded.set_result(InputProcessor(assets, loop.info, engine.seed))
        try:
            return self._host.run()
        finally:
            if self._client:
                with suppress(RuntimeError):  # its event loop has closed
                    self._client.events.call_soon_threadsafe(self._client.close)
