"""The adapters that a step loop starts with, and the rules for naming one more."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from paceline.config import ConfigError, EngineConfig
from paceline.weights.peft import read_adapter

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

Name = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
Location = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class Module(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of `lora_modules`."""

    name: Name
    path: Location
    base_model_name: str | None = None  # vLLM only shows it


def load_at_start(config: EngineConfig, loop: "EngineCore") -> None:
    if loop.info.task != "generate":
        raise ConfigError("enable_lora needs a model that generates")
    named: dict[str, tuple[str, str]] = {}
    for module in map(_read_module, config.lora_modules):
        if module.name in named:
            raise ConfigError(f"lora_modules names {module.name} twice")
        check_room(config, named, module.name)
        adapter = read_adapter(module.path, loop.info, config.max_lora_rank)
        named[module.name] = adapter.key, module.path
        loop.load_adapter(adapter, *(key for key, _ in named.values()))
    loop.info = msgspec.structs.replace(loop.info, adapters=named)


def check_room(config: EngineConfig, loaded: Collection[str], name: str) -> None:
    if name not in loaded and len(loaded) == config.max_cpu_loras:
        raise ConfigError(f"there is no room for the adapter {name}: max_cpu_loras is {len(loaded)}")


def _read_module(given: str | dict[str, Any]) -> Module:
    try:
        if isinstance(given, dict):
            return msgspec.convert(given, Module)
        if given.lstrip().startswith("{"):
            return msgspec.json.decode(given, type=Module)
        return msgspec.convert(dict(zip(("name", "path"), given.split("=", 1), strict=False)), Module)
    except ValueError as error:
        raise ConfigError(f"lora_modules takes NAME=PATH or JSON, not {given!r}: {error}") from None
