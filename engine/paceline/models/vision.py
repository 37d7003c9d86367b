"""Language models in which an image's vectors stand in for some tokens: SmolVLM and Qwen2.5-VL."""

from dataclasses import replace
from math import isqrt

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear
from paceline.layers.towers import MediaEncoder, load_tower
from paceline.messages import Media
from paceline.models.llama import Llama
from paceline.models.qwen import Qwen2Block
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

MOST_IMAGE_TOKENS = 16384  # what Qwen's processor makes of the largest image


class VisionLlama(Llama):
    def __init__(self, config: ModelConfig, source: Source, context: int, prefix: str) -> None:
        text = config.text_config
        # Which of the two configs says so depends on the transformers that wrote them.
        text.tie_word_embeddings = any(getattr(part, "tie_word_embeddings", False) for part in (config, text))
        super().__init__(text, source, context, prefix)

    def embed(self, batch: Batch) -> Tensor:
        assert batch.inserts
        return batch.inserts.into(super().embed(batch))


class SmolVlm(VisionLlama):
    """Each square tile of an image is encoded alone, and neighbouring patches merge into one token."""

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        from transformers import AutoModel

        if config.text_config.model_type != "llama":
            raise ConfigError(f"a text_config of type {config.text_config.model_type} is not supported")
        super().__init__(config, source, context, "model.text_model")
        vision, self.merge = config.vision_config, config.scale_factor
        self.side = vision.image_size // vision.patch_size // self.merge
        self.tower = load_tower(AutoModel._model_mapping[type(vision)], vision, source / "model.vision_model")
        self.projection = load_linear(
            source.unrounded / "model.connector.modality_projection",
            vision.hidden_size * self.merge**2,
            {"proj": self.config.hidden_size},
        )
        tile = Media(b"", 0, self.side**2, (vision.num_channels, vision.image_size, vision.image_size), b"")
        self.media_encoder = MediaEncoder("image", self.encode, tile, at_once=17)

    def encode(self, tiles: Tensor, _: tuple[int, ...]) -> Tensor:
        patches = self.tower(tiles).last_hidden_state
        squares = patches.reshape(len(tiles) * self.side, self.merge, self.side, -1).transpose(1, 2)
        return self.projection(squares.reshape(len(tiles) * self.side**2, -1)).unflatten(0, (len(tiles), -1))


class Qwen25Vl(VisionLlama):
    """Each rotary frequency follows one of three axes: time, height or width."""

    block = Qwen2Block

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
            Qwen2_5_VisionTransformerPretrainedModel as Tower,
        )

        nested = "model.language_model.embed_tokens.weight" in source
        super().__init__(config, source, context, "model.language_model" if nested else "model")
        sections = torch.tensor(self.config.rope_parameters["mrope_section"], device="cpu")
        self.axes = torch.arange(3, device="cpu").repeat_interleave(sections).repeat(2).to(source.device)
        vision, merge = config.vision_config, config.vision_config.spatial_merge_size
        self.tower = load_tower(Tower, vision, source / ("model.visual" if nested else "visual"))
        tokens = min(context, MOST_IMAGE_TOKENS)
        side = (isqrt(tokens - 1) + 1) * merge
        shape = side**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        largest = Media(b"", 0, tokens, shape, b"", (1, side, side))
        self.media_encoder = MediaEncoder("image", self.encode, largest, merge=merge)

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        grids = torch.tensor([grid] * len(images), device=images.device)
        return self.tower(images.flatten(0, 1), grid_thw=grids).pooler_output.unflatten(0, (len(images), -1))

    def forward(self, batch: Batch) -> Tensor:
        assert batch.inserts
        positions = (batch.positions[:, None] + batch.inserts.shifts).index_select(1, self.axes)
        return super().forward(replace(batch, cos_sin=self.attentions[0].cos_sin.gather(0, positions)))
