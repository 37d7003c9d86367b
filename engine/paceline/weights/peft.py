"""Read a PEFT LoRA adapter's files, and refuse one that the model cannot run exactly. Imports no torch."""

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
_NAME_IN_DECODER = re.compile(
    r"(?:(?:model|transformer|language_model|text_model|backbone)\.)*((?:layers|h)\.\d+\..+)"
)
_LORA_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_NUMPY_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
# These describe the adapter or its training. A setting in neither this set nor PeftConfig must be off.
_IGNORED_SETTINGS = frozenset(
    """
    auto_mapping base_model_name_or_path ensure_weight_tying eva_config fan_in_fan_out inference_mode
    layers_pattern lora_dropout megatron_core peft_version qalora_group_size revision runtime_config
    """.split()  # noqa: SIM905
)

Rank = Annotated[int, msgspec.Meta(ge=1)]


class PeftConfig(msgspec.Struct):
    """The settings of adapter_config.json that we implement, with the values that we support."""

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
    # PEFT's other initialisations, such as PiSSA, change the base model's weights as the adapter loads.
    init_lora_weights: bool | Literal["gaussian", "eva", "orthogonal"] = True

    def targets(self, module: str) -> bool:
        """Return whether the adapter changes the module with this full name."""
        layers = self.layers_to_transform
        layers = [layers] if isinstance(layers, int) else layers
        layer = next(int(word) for word in module.split(".") if word.isdigit())
        is_named = self.target_modules == "all-linear" or _matches(self.target_modules, module)
        # As in PEFT, layers_to_transform does not limit a module that is listed by its full name.
        is_listed = isinstance(self.target_modules, list) and module in self.target_modules
        is_in_layers = is_listed or not layers or layer in layers
        return is_named and is_in_layers and not _matches(self.exclude_modules or [], module)

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        """Return the module's rank, and the factor by which its `B @ A` is multiplied."""

        def first_match(patterns: dict[str, Any] | None, default: Any) -> Any:
            for pattern, value in (patterns or {}).items():
                if re.match(rf"(.*\.)?({pattern})$", module):
                    return value
            return default

        rank = first_match(self.rank_pattern, self.r)
        alpha = first_match(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (rank**0.5 if self.use_rslora else rank)


def name_within_decoder(name: str) -> str | None:
    """Shorten "model.layers.0.mlp.up_proj" to "layers.0.mlp.up_proj". Return None outside those layers."""
    found = _NAME_IN_DECODER.fullmatch(name)
    return found[1] if found else None


def read_adapter(path: str, info: EngineInfo, max_rank: int) -> Adapter:
    """Read an adapter from a folder or a Hugging Face repository, and check it against the model."""
    try:
        folder = fetch_files(path, None, [SETTINGS, TENSORS])
        settings = _parse_config(read_json(_require_file(folder / SETTINGS)))
        if (rank := max([settings.r, *(settings.rank_pattern or {}).values()])) > max_rank:
            raise ConfigError(f"it has rank {rank}, and max_lora_rank is {max_rank}")
        tensors = _require_file(folder / TENSORS).read_bytes()
        targets = _match_tensors(settings, dict(deserialize(tensors)), info)
    except SafetensorError as error:
        raise unreadable(folder / TENSORS, f"it is truncated or damaged ({error})") from None
    except (ConfigError, OSError, re.error) as error:
        raise ConfigError(f"the adapter {path} cannot be used: {error}") from None
    key = sha256(tensors)
    key.update(msgspec.json.encode(targets, order="sorted"))
    return Adapter(key.hexdigest(), tensors, targets)


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ConfigError(f"it has no {path.name}")
    return path


def _parse_config(given: dict[str, Any]) -> PeftConfig:
    others = given.keys() - _IGNORED_SETTINGS - set(PeftConfig.__struct_fields__)
    if enabled := sorted(name for name in others if given[name]):
        raise ConfigError(f"its {SETTINGS} sets {', '.join(enabled)}, which paceline does not support")
    try:
        return msgspec.convert(given, PeftConfig)
    except msgspec.ValidationError as error:
        raise ConfigError(f"its {SETTINGS} is invalid or not supported: {error}") from None


def _matches(patterns: str | list[str], module: str) -> bool:
    """As in PEFT, a string is a regular expression for the whole name, and a list holds name endings."""
    if isinstance(patterns, str):
        return bool(re.fullmatch(patterns, module))
    return any(f".{module}".endswith(f".{end}") for end in patterns)


def _match_tensors(
    settings: PeftConfig, tensors: dict[str, Any], info: EngineInfo
) -> dict[str, tuple[str, str, float]]:
    """Return, for each targeted matrix, the names of its LoRA A and B tensors and its scale.

    The file must hold both tensors for every matrix that the config targets, and nothing else.
    """
    if not tensors:
        raise ConfigError("it holds no tensors")
    for name in sorted(tensors, reverse=True):
        found = _LORA_TENSOR_NAME.fullmatch(name)
        matrix = found and name_within_decoder(found[1])
        if not (found and matrix and matrix in info.adaptable):
            raise ConfigError(f"{name} is not a LoRA factor of a matrix that can be adapted in this model")
        prefix = found[1].removesuffix(matrix)
    targets, unused = {}, set(tensors)
    for matrix, (outputs, inputs) in info.adaptable.items():
        if settings.targets(module := prefix + matrix):
            rank, scale = settings.rank_and_scale(module)
            lora_a, lora_b = (f"base_model.model.{module}.lora_{letter}.weight" for letter in "AB")
            _check_tensor(tensors, lora_a, [rank, inputs], 1.0, info.dtype)
            _check_tensor(tensors, lora_b, [outputs, rank], scale, info.dtype)
            targets[matrix] = lora_a, lora_b, scale
            unused -= {lora_a, lora_b}
    if unused:
        raise ConfigError(f"it holds {min(unused)}, which its {SETTINGS} does not target")
    return targets


def _check_tensor(tensors: dict[str, Any], name: str, shape: list[int], scale: float, dtype: str) -> None:
    if name not in tensors:
        raise ConfigError(f"it lacks {name}")
    stored = tensors[name]
    if stored["shape"] != shape:
        raise ConfigError(f"{name} has shape {stored['shape']}, but the model and its rank imply {shape}")
    if stored["dtype"] not in _NUMPY_DTYPES:
        raise ConfigError(f"{name} holds {stored['dtype']}, not one of {', '.join(_NUMPY_DTYPES)}")
    values: Any = np.frombuffer(stored["data"], _NUMPY_DTYPES[stored["dtype"]])
    if stored["dtype"] == "BF16":  # NumPy has no bfloat16, which is the upper half of a float32
        values = (values.astype(np.uint32) << 16).view(np.float32)
    # One GEMM serves all adapters, masking each with zeros for the others' tokens. An infinite weight would
    # turn those zeros into NaN, and so damage other requests.
    if not float(np.abs(values).max()) * abs(scale) < (65504 if dtype == "float16" else 3e38):
        raise ConfigError(f"{name} holds values that are not finite in {dtype}")
