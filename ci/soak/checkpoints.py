"""Writes what the soak serves: a random checkpoint, a second version of its weights, and adapters."""

import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from ci.soak import hybrid
from ci.soak.cases import SERVED_ADAPTERS, Json
from paceline_bench.checkpoints.locate import published_files, random_config
from paceline_bench.checkpoints.write_random import write_adapters, write_checkpoint

HYBRID = "hybrid"
ADAPTERS, RANK = SERVED_ADAPTERS + 3, 8


@dataclass
class Checkpoints:
    config: Json
    versions: list[str]  # folders. The server starts with the first
    adapters: dict[str, str]  # each one's path, by its name


def write_checkpoints(model: str, features: Collection[str], folder: Path) -> Checkpoints:
    first, second, adapters, sources = (folder / name for name in ("first", "second", "adapters", "sources"))
    for each in (first, adapters, sources):
        each.mkdir()
    if model == HYBRID:
        hybrid.write_sources(sources)
        model = f"random:{sources}"
    config = random_config(model)
    write_checkpoint(config, first, published_files(model))
    for shard in first.glob("*.safetensors") if config == hybrid.CONFIG else ():
        save_file(_with_long_memory(load_file(shard)), shard)
    if "updates" in features:
        for shard in Path(shutil.copytree(first, second)).glob("*.safetensors"):
            save_file({name: _changed(tensor) for name, tensor in load_file(shard).items()}, shard)
    if "adapters" in features:
        write_adapters(config, adapters, ADAPTERS, RANK)
    versions = [str(each) for each in (first, second) if each.exists()]
    return Checkpoints(config, versions, {path.name: str(path) for path in sorted(adapters.iterdir())})


def _with_long_memory(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Slow the states' decay. As drawn, they forget within a few tokens, and a wrong one would not show."""
    return {name: torch.full_like(each, -6) if "A_log" in name else each for name, each in tensors.items()}


def _changed(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.roll(1, 0) if tensor.ndim > 1 else tensor
