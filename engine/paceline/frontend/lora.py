"""How a request gets its adapter, and the adapters that the Python API is asked for."""

from collections.abc import Iterable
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


def give_adapter(sequences: Iterable[Sequence], key: str) -> None:
    for sequence in sequences:
        sequence.request = replace(sequence.request, adapter=key)


def admit_adapter(input_processor: InputProcessor, path: str) -> Adapter:
    try:
        return read_adapter(path, input_processor.info, input_processor.assets.engine.max_lora_rank)
    except ConfigError as error:
        cause = str(error)
        raise RequestError(cause[0].upper() + cause[1:], "lora_path") from None


class RecentAdapters:
    """The latest that were asked for. The step loop holds these, and any other is read again."""

    def __init__(self, input_processor: InputProcessor) -> None:
        self._input_processor, self._config = input_processor, input_processor.assets.engine
        self.keys: dict[LoRARequest, str] = {}  # the least recently used first

    def check(self, request: Any) -> LoRARequest:
        if not isinstance(request, LoRARequest):
            raise RequestError(f"lora_request must be a LoRARequest, not {request!r:.50}.", "lora_request")
        if not self._config.enable_lora:
            raise RequestError("lora_request needs enable_lora=True.", "lora_request")
        return request

    def read_if_absent(self, request: LoRARequest) -> Adapter | None:
        held = request in self.keys and not request.load_inplace
        return None if held else admit_adapter(self._input_processor, fspath(request.lora_path))

    def use(self, request: LoRARequest, loaded: Adapter | None) -> str:
        """Returns its key."""
        earlier = self.keys.pop(request, "")
        key = self.keys[request] = loaded.key if loaded else earlier
        if len(self.keys) > (self._config.max_cpu_loras or self._config.max_loras):
            del self.keys[next(iter(self.keys))]
        return key
