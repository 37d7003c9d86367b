"""Multimodal encoders. The vision and audio towers are transformers' modules, filled from our checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from paceline.messages import Media
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


@dataclass(frozen=True)
class MediaEncoder:
    """What the worker needs to know to run a model's image or audio encoder."""

    kind: Literal["image", "audio"]
    # Takes a stack of items of one shape, and their grid. Returns embeddings, [items, tokens, hidden size].
    encode: Callable[[Tensor, tuple[int, ...]], Tensor]
    largest: Media  # the shape of the largest item, without values, for profiling memory
    max_batch_size: int = 1  # how many items of that size a GPU encodes in one batch
    merge: int = 0  # for M-RoPE, the spatial merge size: the patches along one token's side. Otherwise 0


def dummy_media(num_tokens: int, shape: tuple[int, ...], grid: tuple[int, ...] = ()) -> Media:
    """Describe an item by its size alone, for `MediaEncoder.largest`."""
    return Media(key=b"", start=0, length=num_tokens, shape=shape, values=b"", grid=grid)


def load_tower(model_class: Any, config: ModelConfig, source: Source) -> Any:
    """Build a transformers module on the device, and start loading its parameters."""
    from transformers.initialization import no_init_weights

    with source.device, no_init_weights():
        tower = model_class._from_config(config, dtype=source.dtype, attn_implementation="sdpa")
    for name, parameter in tower.requires_grad_(False).named_parameters():
        source.fill(parameter.data, name)
    return tower.eval()
