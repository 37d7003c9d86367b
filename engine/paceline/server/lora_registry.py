"""The names under which a server offers its LoRA adapters. The engine knows an adapter only by its key."""

import asyncio
import fcntl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from paceline.config import ConfigError
from paceline.frontend.input_processor import InputProcessor
from paceline.messages import EngineInfo
from paceline.server.settings import ServerConfig


class ServedAdapter(NamedTuple):
    key: str
    path: str


class LoRARegistry:
    """Maps names to adapters. Once they have been changed, the front ends share them through a file."""

    def __init__(self, config: ServerConfig, input_processor: InputProcessor, folder: str) -> None:
        self.updatable = input_processor.assets.engine.enable_lora and config.allow_runtime_lora_updating
        self._initial = {name: ServedAdapter(*entry) for name, entry in input_processor.info.adapters.items()}
        self._file = Path(folder, "adapters.json")

    def read(self) -> dict[str, ServedAdapter]:
        if self.updatable and self._file.exists():
            return msgspec.json.decode(self._file.read_bytes(), type=dict[str, ServedAdapter])
        return self._initial

    @asynccontextmanager
    async def update(self) -> AsyncIterator[dict[str, ServedAdapter]]:
        """Yield the mapping to change, under a lock across processes. An error discards the change."""
        with self._file.with_suffix(".lock").open("w") as lock:
            await _acquire(lock.fileno())
            adapters = dict(self.read())
            yield adapters
            new_file = self._file.with_suffix(".new")
            new_file.write_bytes(msgspec.json.encode(adapters))
            new_file.replace(self._file)


def check_adapter_names(config: ServerConfig, model: str, info: EngineInfo) -> None:
    """Refuse a `--lora-modules` name that the base model would hide."""
    if taken := info.adapters.keys() & set(config.served_model_name or [model]):
        raise ConfigError(f"lora_modules names {min(taken)}, which is a name of the base model")


async def _acquire(lock: int) -> None:
    """Poll for a file lock. Waiting in the thread pool could take the very thread that the holder needs."""
    while True:
        try:
            return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            await asyncio.sleep(0.01)
