"""Gemma 2 and 3, which also normalise the outputs of attention and of the MLP.

Gemma 2 soft-caps its attention scores. Gemma 3 has a norm on each query and key head instead, and
its larger sizes take images.
"""

import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.norm import load_gemma_rms_norm
from paceline.layers.towers import MediaEncoder, dummy_media, load_projector, load_tower
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.models.vision import VisionLanguageModel
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.norm import Norm


class SandwichBlock(LlamaBlock):
    """A block that normalises the outputs of its attention and its MLP, as well as their inputs."""

    def adjust(self) -> None:
        # Llama's `post_attention_layernorm` normalises the MLP's input. Gemma's, attention's output.
        self.post_attention_norm = self.mlp_norm
        self.mlp_norm = self.load_norm("pre_feedforward_layernorm")
        self.post_mlp_norm = self.load_norm("post_feedforward_layernorm")

    def after_attention(self, x: Tensor, attn_output: Tensor) -> Tensor:
        attn_output = self.o_proj(attn_output)
        mlp_input = ops.sandwich_norm(attn_output, self.post_attention_norm, x, next_norm=self.mlp_norm)
        return ops.sandwich_norm(self.mlp(mlp_input), self.post_mlp_norm, x)


class Gemma3Block(SandwichBlock):
    has_qk_norm = True

    def load_norm(self, name: str, size: int | None = None) -> Norm:
        return load_gemma_rms_norm(self.source / name, size or self.hidden_size, self.config.rms_norm_eps)

    def adjust(self) -> None:
        super().adjust()
        self.attention.scale = self.config.query_pre_attn_scalar**-0.5


class Gemma2Block(Gemma3Block):
    has_qk_norm = False

    def adjust(self) -> None:
        super().adjust()
        self.attention.soft_cap = self.config.attn_logit_softcapping


class Gemma3(Llama, SupportsParallelism):
    block = Gemma3Block

    def load_final_norm(self, source: Source) -> Norm:
        return load_gemma_rms_norm(source, self.config.hidden_size, self.config.rms_norm_eps)

    def embed(self, batch: Batch) -> Tensor:
        return scale_embeddings(super().embed(batch), self.config.hidden_size)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, soft_cap = super().logits(hidden), self.config.final_logit_softcapping
        return logits.div_(soft_cap).tanh_().mul_(soft_cap) if soft_cap else logits


class Gemma2(Gemma3, SupportsParallelism):
    block = Gemma2Block


class Gemma3Vision(VisionLanguageModel, Gemma3, SupportsParallelism):
    """A SigLIP tower sees each image as one square. Its tokens attend to each other in both directions."""

    vision_modules = ("vision_tower", "multi_modal_projector")

    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        from transformers import SiglipVisionModel
        from transformers.models.gemma3.modeling_gemma3 import Gemma3MultiModalProjector

        vision = config.vision_config
        self.tower = load_tower(SiglipVisionModel, vision, source / "vision_tower")
        self.projector = load_projector(Gemma3MultiModalProjector, source / "multi_modal_projector", config)
        for attention in self.attentions:
            attention.bidirectional_images = True
        shape = vision.num_channels, vision.image_size, vision.image_size
        image = dummy_media(config.mm_tokens_per_image, shape)
        return MediaEncoder("image", self.encode, image, max_batch_size=4, bidirectional=True)

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        return self.projector(self.tower(images).last_hidden_state)


def scale_embeddings(embeddings: Tensor, size: int) -> Tensor:
    """Multiply by the square root of `size`, which Gemma was trained with rounded to its own dtype."""
    return embeddings * torch.tensor(size**0.5, dtype=embeddings.dtype).item()
