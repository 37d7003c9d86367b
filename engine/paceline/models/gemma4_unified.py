"""Gemma 4 12B, the "unified" one: a dense Gemma 4 with no vision tower, which embeds raw pixels."""

from dataclasses import replace

from torch import Tensor

from paceline.layers.linear import load_linear
from paceline.layers.norm import load_layer_norm
from paceline.models.gemma4 import Gemma4, Gemma4Text
from paceline.models.interfaces import SupportsParallelism
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels.norm import Norm

LAYER_NORM_EPS = 1e-5


class Gemma4UnifiedText(Gemma4Text, SupportsParallelism):
    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        config.enable_moe_block, config.hidden_size_per_layer_input = False, 0  # its config lacks these
        super().__init__(config, source, context)


class Gemma4Unified(Gemma4, Gemma4UnifiedText, SupportsParallelism):
    """Each square of patches becomes a token by one projection, plus embeddings of its row and column."""

    vision_modules = ("vision_embedder", "embed_vision")

    def load_tower(self, vision: ModelConfig, source: Source) -> None:
        source = replace(source, optional_in_updates=True)
        embedder, size = source / "vision_embedder", vision.mm_embed_dim
        self.patch_size, self.merge_size = vision.patch_size, vision.pooling_kernel_size
        pixels = 3 * vision.model_patch_size**2
        self.pixel_norm = load_layer_norm(embedder / "patch_ln1", pixels, LAYER_NORM_EPS)
        self.pixel_projection = load_linear(embedder, pixels, {"patch_dense": size}, bias=True)
        self.patch_norm = load_layer_norm(embedder / "patch_ln2", size, LAYER_NORM_EPS)
        self.position_embeddings = embedder.tensor("pos_embedding", vision.mm_posemb_size, 2, size)
        self.position_norm = load_layer_norm(embedder / "pos_norm", size, LAYER_NORM_EPS)
        self.output_norm = Norm(source.empty(size).fill_(1), vision.rms_norm_eps)
        outputs = {"embedding_projection": self.config.hidden_size}
        self.projector = load_linear(source / "embed_vision", size, outputs)

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        """`images` are the small patches that the other Gemma 4s take, each as [row, column, colour]."""
        merge, patch = self.merge_size, self.patch_size
        rows, columns = grid[1] // merge, grid[2] // merge
        squares = images.view(-1, merge, columns, merge, patch, patch * 3).permute(0, 2, 1, 4, 3, 5)
        pixels = self.pixel_norm(squares.reshape(len(images) * rows * columns, -1))
        x = self.patch_norm(self.pixel_projection(pixels)).view(len(images), rows, columns, -1)
        x = x + (self.position_embeddings[:columns, 0] + self.position_embeddings[:rows, 1, None])
        embeddings = self.projector(self.position_norm(x).flatten(0, 2), norm=self.output_norm)
        return embeddings.view(len(images), rows * columns, -1)
