"""LoRA in the front end: `LoRARequest`, reading an adapter, and attaching it to sequences."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from os import PathLike, fspath
from typing import Any

from msgspec.structs import replace

from paceline.config import ConfigError
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import RequestError
from paceline.messages import Adapter
from paceline.weights.peft import read_adapter


@dataclass(frozen=True)
class LoRARequest:
    """A PEFT adapter in a folder or on the Hub. With `load_inplace`, each call reads its files again."""

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]
    base_model_name: str | None = None
    load_inplace: bool = field(default=False, compare=False)

    def __post_init__(self) -> None:
        if not (self.lora_path and isinstance(self.lora_path, str | PathLike)):
            raise RequestError("lora_path must be a folder or a Hugging Face name.", "lora_path")


def set_adapter(sequences: Iterable[Sequence], key: str) -> None:
    """Make the sequences run with the loaded adapter of this key."""
    for sequence in sequences:
        sequence.request = replace(sequence.request, adapter=key)


def read_requested_adapter(input_processor: InputProcessor, path: str) -> Adapter:
    """Read an adapter and check it against the model. A bad one is the request's error."""
    try:
        return read_adapter(path, input_processor.info, input_processor.assets.engine.max_lora_rank)
    except ConfigError as error:
        cause = str(error)
        raise RequestError(cause[0].upper() + cause[1:], "lora_path") from None


class AdapterCache:
    """The Python API's LRU cache of the adapters that the engine holds. Any other is read from its files."""

    def __init__(self, input_processor: InputProcessor, load_adapter: Callable[..., None]) -> None:
        """`load_adapter` has the signature of `EngineCore.load_adapter`."""
        self._input_processor = input_processor
        self._config = input_processor.assets.engine
        self._load_adapter = load_adapter
        self._keys: dict[LoRARequest, str] = {}  # the least recently used first

    def check(self, request: Any) -> None:
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {request!r:.50}.", "lora_request")
        if not self._config.enable_lora:
            raise RequestError("lora_request needs enable_lora=True.", "lora_request")

    def load(self, request: LoRARequest, keys_in_use: Iterable[str]) -> str:
        """Make sure that the engine holds the adapter and keeps `keys_in_use`. Return the adapter's key."""
        self.check(request)
        key = self._keys.get(request)
        if key is None or request.load_inplace:
            adapter = read_requested_adapter(self._input_processor, fspath(request.lora_path))
            self._load_adapter(adapter, *{*self._keys.values(), *keys_in_use})
            key = adapter.key
        self._keys.pop(request, None)
        self._keys[request] = key
        if len(self._keys) > (self._config.max_cpu_loras or self._config.max_loras):
            del self._keys[next(iter(self._keys))]
        return key
