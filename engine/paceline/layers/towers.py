"""Multimodal encoders. The vision and audio towers are transformers' modules, filled from our checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from torch import Tensor

from paceline.messages import Media
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


@dataclass(frozen=True)
class MediaEncoder:
    """What the worker needs to know to run a model's encoder of images, audio or text."""

    kind: Literal["image", "audio", "text"]
    # Takes a stack of items of one shape, and their grid. Returns embeddings, [items, tokens, hidden size].
    # A text encoder takes `Prompts` of any lengths, and returns [their tokens, hidden size].
    encode: Callable[..., Tensor]
    largest: Media  # the shape of the largest item, without values, for profiling memory
    max_batch_size: int = 1  # how many items of that size a GPU encodes in one batch
    max_batch_tokens: int = 0  # smaller items share a batch on any device, up to this many tokens
    merge: int = 0  # for M-RoPE, the spatial merge size: the patches along one token's side. Otherwise 0
    # An embedding is this many hidden sizes wide. Those past the first are DeepStack's, for later blocks.
    num_features: int = 1
    bidirectional: bool = False  # whether some layers let an image's tokens see the later ones of that image


def dummy_media(num_tokens: int, shape: tuple[int, ...], grid: tuple[int, ...] = ()) -> Media:
    """Describe an item by its size alone, for `MediaEncoder.largest`."""
    return Media(key=b"", start=0, length=num_tokens, shape=shape, values=b"", grid=grid)


def load_tower(model_class: Any, config: ModelConfig, source: Source) -> Any:
    """Build a transformers model on the device, and start loading its weights."""
    if "vision_model.post_layernorm.weight" in source:  # older versions of transformers nest SigLIP so
        source /= "vision_model"
    build = partial(model_class._from_config, config, dtype=source.dtype, attn_implementation="sdpa")
    return _load(build, source)


def load_projector(module_class: Any, source: Source, *configs: ModelConfig) -> Any:
    """Build the transformers module between a tower and the decoder, and start loading its weights."""
    return _load(lambda: module_class(*configs).to(source.dtype), source)


def _load(build: Callable[[], Any], source: Source) -> Any:
    from transformers.initialization import no_init_weights

    source = replace(source, optional_in_updates=True)  # a trainer often leaves its frozen towers out
    with source.device, no_init_weights():
        module = build()
    for name, tensor in module.requires_grad_(False).state_dict().items():
        source.fill(tensor, name.removeprefix("vision_model."))
    return module.eval()
