"""Mistral 3 (Mistral Small 3, Ministral 3, Devstral): a Llama decoder with Pixtral's vision tower."""

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.rope import long_context_query_scales
from paceline.layers.towers import MediaEncoder, dummy_media, load_projector, load_tower
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama
from paceline.models.vision import VisionLanguageModel
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class Ministral3(Llama, SupportsParallelism):
    """Mistral, whose queries grow past the original context if the config has `llama_4_scaling_beta`."""

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        super().__init__(config, source, context)
        rope = config.rope_parameters
        if beta := rope.get("llama_4_scaling_beta"):
            positions = torch.arange(context, device=source.device)
            scales = long_context_query_scales(positions, rope["original_max_position_embeddings"], beta)
            for attention in self.attentions:
                attention.query_scales = scales


class Mistral3(VisionLanguageModel, Ministral3, SupportsParallelism):
    """An image keeps its proportions. In the prompt, a text token ends each row of its tokens."""

    text_model_types = ("mistral", "ministral3")
    vision_modules = ("vision_tower", "multi_modal_projector")

    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        from transformers import PixtralVisionModel
        from transformers.models.mistral3.modeling_mistral3 import Mistral3MultiModalProjector

        vision = config.vision_config
        if config.vision_feature_layer != -1:
            raise ConfigError("a vision_feature_layer other than -1 needs --language-model-only")
        self.tower = load_tower(PixtralVisionModel, vision, source / "vision_tower")
        self.projector = load_projector(Mistral3MultiModalProjector, source / "multi_modal_projector", config)
        self.token_pixels = vision.patch_size * config.spatial_merge_size  # along one side
        side = vision.image_size // self.token_pixels
        shape = vision.num_channels, side * self.token_pixels, side * self.token_pixels
        return MediaEncoder("image", self.encode, dummy_media(side * (side + 1), shape))

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        sizes = [tuple(images.shape[2:])] * len(images)
        patches = self.tower(images, image_sizes=sizes).last_hidden_state[0]
        rows = self.projector(patches, sizes).unflatten(
            0, (len(images), -1, images.shape[3] // self.token_pixels)
        )
        return F.pad(rows, (0, 0, 0, 1)).flatten(1, 2)  # an unused embedding for the token that ends a row
