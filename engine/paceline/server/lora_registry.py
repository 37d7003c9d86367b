"""The names of the served adapters."""

import asyncio
import fcntl
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec

from paceline.config import ConfigError
from paceline.frontend.input_processor import InputProcessor
from paceline.messages import EngineInfo
from paceline.server.settings import ServerConfig

Named = dict[str, tuple[str, str]]  # by name, each adapter's key and path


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
