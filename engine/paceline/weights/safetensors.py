"""Find a model's safetensors files, and the tensors in them."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.config import ConfigError, EngineConfig

INDEX = "model.safetensors.index.json"


def safetensors_of(config: EngineConfig) -> dict[str, Callable[[], Tensor]]:
    tensors: dict[str, Callable[[], Tensor]] = {}
    for path in _shards(config):
        try:
            file = safe_open(path, "pt")
        except (OSError, SafetensorError) as error:
            raise ConfigError(f"cannot read {path}: {error}") from error
        tensors |= {name: partial(file.get_tensor, name) for name in file.offset_keys()}
    if "embed_tokens.weight" in tensors:  # a decoder that was saved without its head
        return {f"model.{name}": tensor for name, tensor in tensors.items()}
    return tensors


def _shards(config: EngineConfig) -> list[Path]:
    folder = Path(config.model)
    if not folder.is_dir():
        from huggingface_hub import snapshot_download

        try:
            patterns = ["model*.safetensors", INDEX]
            folder = Path(snapshot_download(config.model, revision=config.revision, allow_patterns=patterns))
        except OSError as error:
            raise ConfigError(f"cannot download the weights of {config.model}: {error}") from error
    if (folder / INDEX).exists():
        try:
            names = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        except (ValueError, KeyError) as error:
            raise ConfigError(f"{folder / INDEX} is not a safetensors index: {error!r}") from error
        return [folder / name for name in sorted(names)]
    if not (folder / "model.safetensors").exists():
        raise ConfigError(
            f"{config.model} has no model.safetensors; --load-format dummy runs without weights"
        )
    return [folder / "model.safetensors"]
