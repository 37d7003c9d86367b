"""Open a model's weights: find its files, the tensors in them and their format."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paceline.config import ConfigError, EngineConfig
from paceline.weights.files import read_json, unreadable
from paceline.weights.gguf.header import Header, is_gguf
from paceline.weights.gguf.tensors import gguf_tensors
from paceline.weights.hub import fetch_files
from paceline.weights.model_config import read_fields
from paceline.weights.quantization.registry import ROUNDINGS, find_format
from paceline.weights.tensors import Checkpoint, RandomCheckpoint, Tensors

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    format = find_format(config, read_fields(config).get("quantization_config"))
    rounding = ROUNDINGS[config.quantization] if config.quantization and not format else None
    if config.load_format != "dummy":
        return Checkpoint(config.model, stored_tensors(config), format, rounding)
    if format and not format.imitation:
        raise ConfigError(f"load_format dummy cannot imitate {format.settings['quant_method']}")
    return RandomCheckpoint(config.seed or 0, format.imitation if format else rounding)


def stored_tensors(config: EngineConfig) -> Tensors:
    if is_gguf(config.model):
        return gguf_tensors(Header(Path(config.model)))
    return {name: tensor for path in _shards(config) for name, tensor in map_safetensors(path).items()}


def map_safetensors(path: Path) -> Tensors:
    try:
        file = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise unreadable(path, f"it is truncated or damaged ({error})") from error
    return {name: partial(file.get_tensor, name) for name in file.offset_keys()}


def _shards(config: EngineConfig) -> list[Path]:
    folder = fetch_files(config.model, config.revision, ["config.json", SINGLE, INDEX])
    if (folder / SINGLE).exists():  # as in transformers, it outranks an index that an earlier save left
        return [folder / SINGLE]
    if not (folder / INDEX).exists():
        raise ConfigError(
            f"{config.model} has no {SINGLE} or {INDEX}, and pytorch_model.bin is never read; "
            "--load-format dummy runs without weights"
        )
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict):
        raise unreadable(folder / INDEX, "it has no weight_map")
    names = sorted(set(map(str, files.values())))
    folder = fetch_files(config.model, config.revision, [INDEX, *names])
    return [folder / name for name in names]
