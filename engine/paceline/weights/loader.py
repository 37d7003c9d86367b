"""Open a model's weights: find its files, their tensors and their quantisation format."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from paceline.config import ConfigError, EngineConfig
from paceline.weights.bucket import DEFAULT_CONCURRENCY, Bucket, BucketFile, MissingObjectError, is_bucket_url
from paceline.weights.checkpoint import COPY_THREADS, Checkpoint, DummyCheckpoint, LazyTensors
from paceline.weights.files import read_json, unreadable
from paceline.weights.gguf.header import Header, is_gguf
from paceline.weights.gguf.tensors import gguf_tensors
from paceline.weights.hub import fetch_files
from paceline.weights.model_config import read_config_dict
from paceline.weights.quantization.online import ONLINE_QUANTIZERS
from paceline.weights.quantization.registry import find_format
from paceline.weights.safetensors_file import map_safetensors, stream_safetensors
from paceline.weights.streamed import LocalFile
from paceline.weights.tensorizer_file import TENSORS_FILE, stream_tensorizer

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def open_checkpoint(config: EngineConfig) -> Checkpoint:
    """Map the weights into memory, once they are downloaded if need be, or prepare to stream them."""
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
    if config.load_format == "tensorizer":
        return _tensorizer_tensors(config)
    if is_bucket_url(config.model):
        return _bucket_tensors(config)
    paths = _safetensors_paths(config)
    return {name: tensor for path in paths for name, tensor in map_safetensors(path).items()}


def _safetensors_paths(config: EngineConfig) -> list[Path]:
    folder = fetch_files(config.model, config.revision, ["config.json", WEIGHTS_FILE, INDEX_FILE])
    # As in transformers, a single file is preferred to an index, which an earlier save may have left.
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    names = _shard_names(config, folder)
    folder = fetch_files(config.model, config.revision, [INDEX_FILE, *names])
    return [folder / name for name in names]


def _bucket_tensors(config: EngineConfig) -> LazyTensors:
    bucket = _open_bucket(config)

    def open_file(name: str) -> LazyTensors:
        return stream_safetensors(BucketFile(bucket, f"{config.model.rstrip('/')}/{name}"))

    with suppress(MissingObjectError):
        return open_file(WEIGHTS_FILE)
    names = _shard_names(config, fetch_files(config.model, None, ["config.json", INDEX_FILE]))
    with ThreadPoolExecutor(COPY_THREADS) as threads:
        return {name: tensor for file in threads.map(open_file, names) for name, tensor in file.items()}


def _tensorizer_tensors(config: EngineConfig) -> LazyTensors:
    settings = config.model_loader_extra_config
    folder = settings.get("tensorizer_dir") or config.model
    path = settings.get("tensorizer_uri") or f"{folder.rstrip('/')}/{TENSORS_FILE}"
    file = BucketFile(_open_bucket(config), path) if is_bucket_url(path) else LocalFile(Path(path))
    return stream_tensorizer(file, read_config_dict(config))


def _open_bucket(config: EngineConfig) -> Bucket:
    settings = config.model_loader_extra_config
    return Bucket(settings.get("concurrency") or settings.get("num_readers") or DEFAULT_CONCURRENCY)


def _shard_names(config: EngineConfig, folder: Path) -> list[str]:
    """Return the files that the index in `folder` lists."""
    if not (folder / INDEX_FILE).exists():
        raise ConfigError(
            f"{config.model} has no {WEIGHTS_FILE} or {INDEX_FILE}, and pytorch_model.bin is never read; "
            "--load-format dummy runs without weights"
        )
    weight_map = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(weight_map, dict):
        raise unreadable(folder / INDEX_FILE, "it has no weight_map")
    return sorted(set(map(str, weight_map.values())))
