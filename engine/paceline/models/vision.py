"""SmolVLM and Qwen2.5-VL: vision-language models, in which image embeddings replace placeholder tokens."""

from dataclasses import replace
from math import isqrt

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.batch import Batch
from paceline.layers.linear import load_linear
from paceline.layers.towers import MediaEncoder, dummy_media, load_tower
from paceline.models.llama import Llama
from paceline.models.qwen import Qwen2Block
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

MAX_IMAGE_TOKENS = 16384  # what Qwen's processor makes of the largest image


class VisionLlama(Llama):
    """A Llama decoder whose config is the `text_config`, and whose input includes image embeddings."""

    def __init__(self, config: ModelConfig, source: Source, context: int, prefix: str) -> None:
        text = config.text_config
        # Which of the two configs holds this setting depends on the version of transformers that wrote them.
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
        vision = config.vision_config
        self.merge_size = config.scale_factor  # the patches along one token's side
        self.tile_side = vision.image_size // vision.patch_size // self.merge_size  # in tokens
        self.tower = load_tower(AutoModel._model_mapping[type(vision)], vision, source / "model.vision_model")
        self.connector = load_linear(
            source.without_online_quantization() / "model.connector.modality_projection",
            vision.hidden_size * self.merge_size**2,
            {"proj": self.config.hidden_size},
        )
        tile = dummy_media(
            self.tile_side**2, shape=(vision.num_channels, vision.image_size, vision.image_size)
        )
        self.media_encoder = MediaEncoder("image", self.encode, tile, max_batch_size=17)

    def encode(self, tiles: Tensor, grid: tuple[int, ...]) -> Tensor:
        patches = self.tower(tiles).last_hidden_state
        # The pixel shuffle: concatenate each square of patches into one token's features.
        side = self.tile_side
        squares = patches.reshape(len(tiles) * side, self.merge_size, side, -1).transpose(1, 2)
        embeddings = self.connector(squares.reshape(len(tiles) * side**2, -1))
        return embeddings.unflatten(0, (len(tiles), -1))


class Qwen25Vl(VisionLlama):
    """Uses M-RoPE: each rotary frequency follows a token's position in time, in height or in width."""

    block = Qwen2Block

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import (
            Qwen2_5_VisionTransformerPretrainedModel as Tower,
        )

        is_nested = "model.language_model.embed_tokens.weight" in source
        super().__init__(config, source, context, "model.language_model" if is_nested else "model")
        sections = torch.tensor(self.config.rope_parameters["mrope_section"], device="cpu")
        # For each column of the RoPE table, cosines and then sines, which of the three positions it follows.
        self.axis_of_column = (
            torch.arange(3, device="cpu").repeat_interleave(sections).repeat(2).to(source.device)
        )
        vision, merge = config.vision_config, config.vision_config.spatial_merge_size
        self.tower = load_tower(Tower, vision, source / ("model.visual" if is_nested else "visual"))
        tokens = min(context, MAX_IMAGE_TOKENS)
        side = (isqrt(tokens - 1) + 1) * merge
        shape = side**2, vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        largest = dummy_media(tokens, shape, grid=(1, side, side))
        self.media_encoder = MediaEncoder("image", self.encode, largest, merge=merge)

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        grids = torch.tensor([grid] * len(images), device=images.device)
        return self.tower(images.flatten(0, 1), grid_thw=grids).pooler_output.unflatten(0, (len(images), -1))

    def forward(self, batch: Batch) -> Tensor:
        assert batch.inserts
        positions = (batch.positions[:, None] + batch.inserts.shifts).index_select(1, self.axis_of_column)
        return super().forward(replace(batch, cos_sin=self.attentions[0].cos_sin.gather(0, positions)))
