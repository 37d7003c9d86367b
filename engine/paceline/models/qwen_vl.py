"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, which see an image or a video near its own size.

They use M-RoPE: each rotary frequency follows a token's position in time, in height or in width.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from math import isqrt
from typing import Any, ClassVar

import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.rope import cos_sin_table, mrope_axes
from paceline.layers.towers import MediaEncoder, dummy_media, load_tower
from paceline.messages import MAX_VIDEO_TIME
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import BlockForward
from paceline.models.qwen import Qwen2, Qwen3, Qwen3Moe
from paceline.models.vision import VisionLanguageModel
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

MAX_IMAGE_TOKENS = 16384  # what Qwen's processor makes of the largest image
MAX_BATCH_TOKENS = 4096  # of a video's frames that the tower takes at once


class QwenVLBase(VisionLanguageModel):
    vision_modules = ("visual",)
    interleaved_mrope: ClassVar[bool] = False
    default_mrope_section: ClassVar[tuple[int, ...]] = (16, 24, 24)  # transformers', if the config has none

    def tower_class(self, vision: ModelConfig) -> Any:
        raise NotImplementedError

    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        self.cos_sin = next(iter(self.rope_tables.values()))
        sections = self.config.rope_parameters.get("mrope_section", self.default_mrope_section)
        self.axis_of_column = mrope_axes(sections, self.interleaved_mrope, self.cos_sin.shape[1]).to(
            source.device
        )

        vision, merge = config.vision_config, config.vision_config.spatial_merge_size
        self.tower = load_tower(self.tower_class(vision), vision, source / "visual")
        tokens = min(context, MAX_IMAGE_TOKENS)
        side = (isqrt(tokens - 1) + 1) * merge
        shape = side**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        largest = dummy_media(tokens, shape, grid=(1, side, side))
        num_features = 1 + len(getattr(self.tower, "deepstack_merger_list", ()))
        return MediaEncoder(
            "image",
            self.encode,
            largest,
            max_batch_tokens=min(tokens, MAX_BATCH_TOKENS),
            merge=merge,
            num_features=num_features,
        )

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        grids = torch.tensor([grid] * len(images), device=images.device)
        output = self.tower(images.flatten(0, 1), grid_thw=grids)
        features = torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
        return features.unflatten(0, (len(images), -1))

    def forward_stage(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        if batch.images:  # without images, M-RoPE is plain RoPE
            positions = (batch.positions[:, None] + batch.images.shifts).index_select(1, self.axis_of_column)
            batch = replace(batch, cos_sin=self.cos_sin.gather(0, positions))
        return super().forward_stage(batch, hidden)


class Qwen2VL(QwenVLBase, Qwen2, SupportsParallelism):
    def tower_class(self, vision: ModelConfig) -> Any:
        from transformers.models.qwen2_vl import modeling_qwen2_vl

        return modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel


class Qwen25VL(QwenVLBase, Qwen2, SupportsParallelism):
    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        encoder = super().load_vision(config, source, context)
        # A video's positions in time follow its clock, so sparse frames can take them past the context.
        self.cos_sin = cos_sin_table(self.config, source, context + MAX_VIDEO_TIME)
        return encoder

    def tower_class(self, vision: ModelConfig) -> Any:
        from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl

        return modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel


class Qwen3VLBase(QwenVLBase):
    """Qwen3-VL's tower, which Qwen3.5 has too.

    With DeepStack, features from inside the tower are added to an image's tokens after the first few blocks.
    """

    interleaved_mrope = True
    default_mrope_section = (24, 20, 20)

    def tower_class(self, vision: ModelConfig) -> Any:
        # Each of these families has a copy of the tower, beside its config class.
        module = import_module(type(vision).__module__.replace("configuration_", "modeling_"))
        return getattr(module, type(vision).__name__.replace("Config", "Model"))

    def blocks_for_step(self, x: Tensor, batch: Batch) -> Sequence[BlockForward]:
        if not batch.images:
            return self.blocks
        deepstack = batch.images.vectors.split(x.shape[1], dim=1)[1:]
        return [
            partial(_with_deepstack, block, deepstack[block.index]) if block.index < len(deepstack) else block
            for block in self.blocks
        ]


class Qwen3VL(Qwen3VLBase, Qwen3, SupportsParallelism):
    pass


class Qwen3VLMoe(Qwen3VLBase, Qwen3Moe, SupportsParallelism):
    pass


def _with_deepstack(block: BlockForward, features: Tensor, x: Tensor, batch: Batch, last: bool) -> Tensor:
    assert batch.images
    features = features.where(batch.images.replaced, 0)
    return block(x, batch, last).add_(batch.keep_wanted(features) if last else features)
