"""`--lora-modules`: the adapters that an engine loads at start, and the limits on any named adapter."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Annotated, Any

import msgspec

from paceline.config import ConfigError, EngineConfig
from paceline.weights.peft import read_adapter

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

AdapterName = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]
AdapterPath = Annotated[str, msgspec.Meta(min_length=1, max_length=4096)]


class LoRAModule(msgspec.Struct, forbid_unknown_fields=True):
    """An entry of `lora_modules`."""

    name: AdapterName
    path: AdapterPath
    base_model_name: str | None = None  # accepted for vLLM, which only displays it


def load_at_start(config: EngineConfig, engine_core: "EngineCore") -> None:
    if engine_core.info.task != "generate":
        raise ConfigError("enable_lora needs a model that generates")
    named: dict[str, tuple[str, str]] = {}  # each adapter's key and path
    for module in map(_read_module, config.lora_modules):
        if module.name in named:
            raise ConfigError(f"lora_modules names {module.name} twice")
        check_capacity(config, named, module.name)
        adapter = read_adapter(module.path, engine_core.info, config.max_lora_rank)
        named[module.name] = adapter.key, module.path
        engine_core.load_adapter(adapter, *(key for key, _ in named.values()))
    engine_core.info = msgspec.structs.replace(engine_core.info, adapters=named)


def check_capacity(config: EngineConfig, loaded: Collection[str], name: str) -> None:
    """Raise if `max_cpu_loras` leaves no room for an adapter of this name."""
    if name not in loaded and len(loaded) == config.max_cpu_loras:
        raise ConfigError(f"there is no room for the adapter {name}: max_cpu_loras is {len(loaded)}")


def _read_module(given: str | dict[str, Any]) -> LoRAModule:
    try:
        if isinstance(given, dict):
            return msgspec.convert(given, LoRAModule)
        if given.lstrip().startswith("{"):
            return msgspec.json.decode(given, type=LoRAModule)
        return msgspec.convert(dict(zip(("name", "path"), given.split("=", 1), strict=False)), LoRAModule)
    except ValueError as error:
        raise ConfigError(f"lora_modules takes NAME=PATH or JSON, not {given!r}: {error}") from None
