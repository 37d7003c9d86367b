"""Open a model's weights: find its safetensors or GGUF files, their tensors and their quantisation format."""

from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open

from paceline.config import ConfigError, EngineConfig
from paceline.weights.checkpoint import Checkpoint, DummyCheckpoint, LazyTensors
from paceline.weights.files import read_json, unreadable
from paceline.weights.gguf.header import Header, is_gguf
from paceline.weights.gguf.tensors import gguf_tensors
from paceline.weights.hub import fetch_files
from paceline.weights.model_config import read_config_dict
from paceline.weights.quantization.online import ONLINE_QUANTIZERS
from paceline.weights.quantization.registry import find_format

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    """Download the weights if need be, and map them into memory."""
    format = find_format(config, read_config_dict(config).get("quantization_config"))
    quantizer = ONLINE_QUANTIZERS[config.quantization] if config.quantization and not format else None
    if config.load_format != "dummy":
        return Checkpoint(config.model, stored_tensors(config), format, quantizer)
    if format and not format.dummy_quantizer:
        raise ConfigError(f"load_format dummy cannot imitate {format.settings['quant_method']}")
    return DummyCheckpoint(config.seed or 0, format.dummy_quantizer if format else quantizer)


def stored_tensors(config: EngineConfig) -> LazyTensors:
    if is_gguf(config.model):
        return gguf_tensors(Header(Path(config.model)))
    paths = _safetensors_paths(config)
    return {name: tensor for path in paths for name, tensor in map_safetensors(path).items()}


def map_safetensors(path: Path) -> LazyTensors:
    try:
        file = safe_open(path, "pt")
    except (OSError, SafetensorError) as error:
        raise unreadable(path, f"it is truncated or damaged ({error})") from error
    return {name: partial(file.get_tensor, name) for name in file.offset_keys()}


def _safetensors_paths(config: EngineConfig) -> list[Path]:
    folder = fetch_files(config.model, config.revision, ["config.json", WEIGHTS_FILE, INDEX_FILE])
    # As in transformers, a single file is preferred to an index, which an earlier save may have left.
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        raise ConfigError(
            f"{config.model} has no {WEIGHTS_FILE} or {INDEX_FILE}, and pytorch_model.bin is never read; "
            "--load-format dummy runs without weights"
        )
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise unreadable(folder / INDEX_FILE, "it has no weight_map")
    names = sorted(set(map(str, weight_map.values())))
    folder = fetch_files(config.model, config.revision, [INDEX_FILE, *names])
    return [folder / name for name in names]
