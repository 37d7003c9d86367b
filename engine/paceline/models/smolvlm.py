"""SmolVLM (Idefics3): Llama with a SigLIP tower."""

from torch import Tensor

from paceline.layers.linear import load_linear
from paceline.layers.towers import MediaEncoder, dummy_media, load_tower
from paceline.models.interfaces import SupportsParallelism
from paceline.models.vision import VisionLanguageModel
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class SmolVlm(VisionLanguageModel, SupportsParallelism):
    """Each square tile of an image is encoded alone, and neighbouring patches merge into one token."""

    text_model_types = ("llama",)
    vision_modules = ("vision_model", "connector")

    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        from transformers import AutoModel

        vision = config.vision_config
        self.merge_size = config.scale_factor  # the patches along one token's side
        self.tile_side = vision.image_size // vision.patch_size // self.merge_size  # in tokens
        self.tower = load_tower(AutoModel._model_mapping[type(vision)], vision, source / "vision_model")
        self.connector = load_linear(
            source / "connector.modality_projection",
            vision.hidden_size * self.merge_size**2,
            {"proj": self.config.hidden_size},
        )
        tile = dummy_media(
            self.tile_side**2, shape=(vision.num_channels, vision.image_size, vision.image_size)
        )
        return MediaEncoder("image", self.encode, tile, max_batch_size=17)

    def encode(self, tiles: Tensor, grid: tuple[int, ...]) -> Tensor:
        patches = self.tower(tiles).last_hidden_state
        # The pixel shuffle: concatenate each square of patches into one token's features.
        side = self.tile_side
        squares = patches.reshape(len(tiles) * side, self.merge_size, side, -1).transpose(1, 2)
        embeddings = self.connector(squares.reshape(len(tiles) * side**2, -1))
        return embeddings.unflatten(0, (len(tiles), -1))
