"""Reads a PEFT adapter's files, and refuses what the model cannot run exactly. Needs no torch."""

import re
from hashlib import sha256
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from safetensors import SafetensorError, deserialize

from paceline.config import ConfigError
from paceline.messages import Adapter, EngineInfo
from paceline.weights.files import read_json, unreadable
from paceline.weights.hub import fetch_files

SETTINGS, TENSORS = "adapter_config.json", "adapter_model.safetensors"

# Checkpoints and transformers' modules differ in what they put before a decoder's blocks.
_BLOCK = re.compile(r"(?:(?:model|transformer|language_model|text_model)\.)*((?:layers|h)\.\d+\..+)")
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_TYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
# These describe the adapter or its training. Any setting that is named neither here nor below must be off.
_HARMLESS = frozenset(
    """
    auto_mapping base_model_name_or_path ensure_weight_tying eva_config fan_in_fan_out inference_mode
    layers_pattern lora_dropout megatron_core peft_version qalora_group_size revision runtime_config
    """.split()  # noqa: SIM905
)

Rank = Annotated[int, msgspec.Meta(ge=1)]


class Settings(msgspec.Struct):
    peft_type: Literal["LORA"]
    r: Rank
    lora_alpha: float
    target_modules: str | list[str]
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    rank_pattern: dict[str, Rank] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    task_type: Literal["CAUSAL_LM"] | None = None
    bias: Literal["none"] = "none"
    # PEFT's other ways to start, such as PiSSA, change the base's weights as the adapter loads.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    def targets(self, module: str) -> bool:
        layers = self.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        layer = next(int(word) for word in module.split(".") if word.isdigit())
        named = self.target_modules == "all-linear" or _names(self.target_modules, module)
        return named and not _names(self.exclude_modules or [], module) and (not layers or layer in layers)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def choose(patterns: dict[str, Any] | None, usual: Any) -> Any:
            own = (value for end, value in (patterns or {}).items() if re.match(rf"(.*\.)?({end})$", module))
            return next(own, usual)

        rank, alpha = choose(self.rank_pattern, self.r), choose(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def name_in_blocks(name: str) -> str | None:
    """A matrix's name from its block on, if it lies in one of the decoder's."""
    found = _BLOCK.fullmatch(name)
    return found[1] if found else None


def read_adapter(path: str, info: EngineInfo, most_rank: int) -> Adapter:
    """From a folder, or the Hugging Face repository of that name."""
    try:
        folder = fetch_files(path, None, [SETTINGS, TENSORS])
        settings = _read_settings(read_json(_present(folder / SETTINGS)))
        if (rank := max([settings.r, *(settings.rank_pattern or {}).values()])) > most_rank:
            raise ConfigError(f"it has rank {rank}, and max_lora_rank is {most_rank}")
        tensors = _present(folder / TENSORS).read_bytes()
        targets = _match(settings, dict(deserialize(tensors)), info)
    except SafetensorError as error:
        raise unreadable(folder / TENSORS, f"it is truncated or damaged ({error})") from None
    except (ConfigError, OSError, re.error) as error:
        raise ConfigError(f"the adapter {path} cannot be used: {error}") from None
    key = sha256(tensors)
    key.update(msgspec.json.encode(targets, order="sorted"))
    return Adapter(key.hexdigest(), tensors, targets)


def _present(path: Path) -> Path:
    if not path.is_file():
        raise ConfigError(f"it has no {path.name}")
    return path


def _read_settings(given: dict[str, Any]) -> Settings:
    others = given.keys() - _HARMLESS - set(Settings.__struct_fields__)
    if on := sorted(name for name in others if given[name]):
        raise ConfigError(f"its {SETTINGS} sets {', '.join(on)}, which paceline does not support")
    try:
        return msgspec.convert(given, Settings)
    except msgspec.ValidationError as error:
        raise ConfigError(f"its {SETTINGS} is invalid or not supported: {error}") from None


def _names(patterns: str | list[str], module: str) -> bool:
    if isinstance(patterns, str):
        return bool(re.fullmatch(patterns, module))
    return any(f".{module}".endswith(f".{end}") for end in patterns)


def _match(
    settings: Settings, tensors: dict[str, Any], info: EngineInfo
) -> dict[str, tuple[str, str, float]]:
    """The file must hold both factors for every matrix that its settings target, and nothing else."""
    if not tensors:
        raise ConfigError("it holds no tensors")
    for name in sorted(tensors, reverse=True):
        found = _FACTOR.fullmatch(name)
        matrix = found and name_in_blocks(found[1])
        if not (found and matrix and matrix in info.adaptable):
            raise ConfigError(f"{name} is not a LoRA factor of a matrix that can be adapted in this model")
        trunk = found[1].removesuffix(matrix)
    targets, unused = {}, set(tensors)
    for matrix, (outputs, inputs) in info.adaptable.items():
        if settings.targets(module := trunk + matrix):
            rank, scale = settings.rank_and_scale(module)
            down, up = (f"base_model.model.{module}.lora_{letter}.weight" for letter in "AB")
            _check(tensors, down, [rank, inputs], 1.0, info.dtype)
            _check(tensors, up, [outputs, rank], scale, info.dtype)
            targets[matrix], unused = (down, up, scale), unused - {down, up}
    if unused:
        raise ConfigError(f"it holds {min(unused)}, which its {SETTINGS} does not target")
    return targets


def _check(tensors: dict[str, Any], name: str, shape: list[int], scale: float, dtype: str) -> None:
    if name not in tensors:
        raise ConfigError(f"it lacks {name}")
    stored = tensors[name]
    if stored["shape"] != shape:
        raise ConfigError(f"{name} has shape {stored['shape']}, but the model and its rank imply {shape}")
    if stored["dtype"] not in _TYPES:
        raise ConfigError(f"{name} holds {stored['dtype']}, not one of {', '.join(_TYPES)}")
    values: Any = np.frombuffer(stored["data"], _TYPES[stored["dtype"]])
    if stored["dtype"] == "BF16":
        values = (values.astype(np.uint32) << 16).view(np.float32)
    # Adapters share a product in which each is zero for the others' tokens, and 0 times infinity is not.
    if not float(np.abs(values).max()) * abs(scale) < (65504 if dtype == "float16" else 3e38):
        raise ConfigError(f"{name} holds values that are not finite in {dtype}")
