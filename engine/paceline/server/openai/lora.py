"""The names of the served adapters, and the two routes that change them."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from paceline.config import ConfigError
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import admit_adapter
from paceline.frontend.params import RequestError
from paceline.lora_modules import Location, Name, check_room
from paceline.messages import EngineInfo
from paceline.server.openai.schemas import Body
from paceline.server.settings import ServerConfig

if TYPE_CHECKING:
    from paceline.server.service import Service

Named = dict[str, tuple[str, str]]  # by name, each adapter's key and path


class LoadRequest(Body, kw_only=True):
    lora_name: Name
    lora_path: Location
    load_inplace: bool = False


class UnloadRequest(Body, kw_only=True):
    lora_name: Name


class AdapterNames:
    """Step loops know an adapter only by its key. Front ends share the names in a file, once they change."""

    def __init__(self, config: ServerConfig, input_processor: InputProcessor, folder: str) -> None:
        asked = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in ("1", "true")
        self.may_change = input_processor.assets.engine.enable_lora and (
            config.allow_runtime_lora_updating or asked
        )
        self._at_start, self._file = input_processor.info.adapters, Path(folder, "adapters.json")

    def read(self) -> Named:
        if self.may_change and self._file.exists():
            return msgspec.json.decode(self._file.read_bytes(), type=Named)
        return self._at_start

    @asynccontextmanager
    async def changing(self) -> AsyncIterator[Named]:
        """One change at a time, across processes. It counts only if no error is raised."""
        with self._file.with_suffix(".lock").open("w") as lock:
            await _take(lock.fileno())
            yield (named := dict(self.read()))
            draft = self._file.with_suffix(".new")
            draft.write_bytes(msgspec.json.encode(named))
            draft.replace(self._file)


def check_adapter_names(config: ServerConfig, model: str, info: EngineInfo) -> None:
    if taken := info.adapters.keys() & set(config.served_model_name or [model]):
        raise ConfigError(f"lora_modules names {min(taken)}, which is a name of the base model")


async def _take(lock: int) -> None:
    """A thread that waited for the lock could be one that its holder needs."""
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(0.01)


async def load(service: "Service", body: LoadRequest, request_id: str) -> str:
    name = body.lora_name
    if name in service.names:
        raise RequestError(f"{name!r} is a name of the base model.", "lora_name")
    async with service.adapters.changing() as named:
        if name in named and not body.load_inplace:
            raise RequestError(
                f"The adapter {name!r} is loaded; set load_inplace to replace it.", "lora_name"
            )
        try:
            check_room(service.input_processor.assets.engine, named, name)
        except ConfigError as error:
            raise RequestError(f"Unload an adapter first, since {error}.", "lora_name") from None
        adapter = await asyncio.to_thread(admit_adapter, service.input_processor, body.lora_path)
        # One that is replaced stays until the next load, for requests that are on their way.
        await service.client.call("load_adapter", adapter, *(key for key, _ in named.values()))
        named[name] = adapter.key, body.lora_path
    return f"Success: LoRA adapter '{name}' added successfully."


async def unload(service: "Service", body: UnloadRequest, request_id: str) -> str:
    async with service.adapters.changing() as named:
        if not named.pop(body.lora_name, None):
            raise RequestError(f"The adapter {body.lora_name!r} is not loaded.", "lora_name", 404)
    return f"Success: LoRA adapter '{body.lora_name}' removed successfully."
