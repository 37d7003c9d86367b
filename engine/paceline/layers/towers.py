"""Encoders of images and audio. They are transformers' modules, filled from our checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from paceline.messages import Media
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


@dataclass(frozen=True)
class MediaEncoder:
    kind: Literal["image", "audio"]
    # From a stack of items of one shape, and their grid, to [items, length, hidden size].
    encode: Callable[[Tensor, tuple[int, ...]], Tensor]
    largest: Media  # without its values
    at_once: int = 1  # how many such a GPU encodes together
    merge: int = 0  # if rotary positions follow an image's grid: the patches along one token's side


def load_tower(kind: Any, config: ModelConfig, source: Source) -> Any:
    from transformers.initialization import no_init_weights

    with source.device, no_init_weights():
        tower = kind._from_config(config, dtype=source.dtype, attn_implementation="sdpa")
    for name, parameter in tower.requires_grad_(False).named_parameters():
        source.fill(parameter.data, name)
    return tower.eval()
