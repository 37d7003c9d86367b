"""Gemma 4: Gemma 3's sandwich norms, with normalised values and wider heads in the global layers.

Its sizes add to that in different ways. In the large ones, a global layer's values are its keys. The MoE one
runs experts beside each MLP. The small ones feed every layer an embedding of its own, and their last layers
share the KV cache of earlier ones.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import isqrt

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.activation import get_activation
from paceline.layers.batch import Batch
from paceline.layers.embedding import load_embedding
from paceline.layers.linear import Linear, load_linear
from paceline.layers.mlp import FeedForward, load_mlp
from paceline.layers.moe import load_experts, make_experts
from paceline.layers.norm import load_rms_norm
from paceline.layers.towers import MediaEncoder, dummy_media, load_projector, load_tower
from paceline.models.gemma import Gemma3, SandwichBlock, scale_embeddings
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import BlockForward, LlamaBlock
from paceline.models.vision import VisionLanguageModel
from paceline.weights.model_config import ModelConfig
from paceline.weights.shards import Dim
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm, ParallelBranch

MAX_IMAGE_TOKENS = 1120  # the processor's largest `max_soft_tokens`


class Gemma4Block(SandwichBlock):
    @property
    def shares_kv(self) -> bool:
        return self.index >= self.config.num_hidden_layers - self.config.num_kv_shared_layers

    @property
    def keys_as_values(self) -> bool:
        return self.config.attention_k_eq_v and self.config.layer_types[self.index] == "full_attention"

    def load_qkv_proj(self, q_size: Dim, kv_size: Dim) -> Linear:
        source, outputs = self.source / "self_attn", {"q_proj": q_size}
        if self.shares_kv:  # the published checkpoints hold these all the same
            source.skip_modules("k_proj", "v_proj", "k_norm")
        else:
            outputs |= {"k_proj": kv_size} if self.keys_as_values else {"k_proj": kv_size, "v_proj": kv_size}
        return load_linear(source, self.hidden_size, outputs, self.has_bias("qkv"))

    def load_mlp(self) -> FeedForward:
        config = self.config
        size = config.intermediate_size * (2 if self.shares_kv and config.use_double_wide_mlp else 1)
        return load_mlp(self.source / "mlp", self.hidden_size, size, config.hidden_activation)

    def adjust(self) -> None:
        super().adjust()
        config, attention = self.config, self.attention
        attention.scale, attention.normalize_values, attention.keys_as_values = 1.0, True, self.keys_as_values
        attention.query_norm = self.load_norm("self_attn.q_norm", config.head_dim)
        if not self.shares_kv:
            attention.key_norm = self.load_norm("self_attn.k_norm", config.head_dim)
        self.output_scale = self.source.tensor("layer_scalar", 1)
        self.moe = Gemma4MoE(self) if config.enable_moe_block else None
        self.per_layer_gate = PerLayerGate(self) if config.hidden_size_per_layer_input else None

    def after_attention(self, x: Tensor, attn_output: Tensor) -> Tensor:
        add_attention = partial(ops.sandwich_norm, self.o_proj(attn_output), self.post_attention_norm, x)
        if self.moe:
            branch = self.moe(x, add_attention(next_norm=self.moe.input_norm))
            mlp_output = self.mlp(x, norm=self.mlp_norm)
        else:
            branch, mlp_output = None, self.mlp(add_attention(next_norm=self.mlp_norm))
        scale = None if self.per_layer_gate else self.output_scale  # it applies at the block's very end
        return ops.sandwich_norm(mlp_output, self.post_mlp_norm, x, scale, branch)

    def with_per_layer_input(self, per_layer_input: Tensor, x: Tensor, batch: Batch, last: bool) -> Tensor:
        assert self.per_layer_gate
        x = self(x, batch, last)
        gated = self.per_layer_gate(x, batch.keep_wanted(per_layer_input) if last else per_layer_input)
        return ops.sandwich_norm(gated, self.per_layer_gate.output_norm, x, self.output_scale)


class Gemma4MoE:
    """The experts beside a block's MLP. The router, the experts and the MLP each have an input norm."""

    def __init__(self, block: LlamaBlock) -> None:
        config, source, hidden = block.config, block.source, block.hidden_size
        self.input_norm = block.load_norm("pre_feedforward_layernorm_2")
        self.output_norm = block.load_norm("post_feedforward_layernorm_2")
        self.mlp_output_norm = block.load_norm("post_feedforward_layernorm_1")

        router = source.without_online_quantization() / "router"
        self.router = load_linear(router, hidden, {"proj": config.num_experts})
        router_scale = replace(router, dtype=torch.float32).tensor("scale", hidden)
        self.router_norm = Norm(source.derive(torch.mul, router_scale, hidden**-0.5), config.rms_norm_eps)
        self.experts = make_experts(
            source,
            load_experts(source / "experts", config.num_experts, hidden, config.moe_intermediate_size),
            MoERouting(
                config.top_k_experts, expert_scales=router.tensor("per_expert_scale", config.num_experts)
            ),
            get_activation(config.hidden_activation),
        )

    def __call__(self, x: Tensor, normed: Tensor) -> ParallelBranch:
        """`normed` is `x` after the `input_norm`."""
        output = self.experts(normed, self.router(x, norm=self.router_norm))
        return ParallelBranch(output, self.output_norm, self.mlp_output_norm)


class PerLayerGate:
    """Gates a block's per-layer embedding by its hidden states, and projects it to their size."""

    def __init__(self, block: LlamaBlock) -> None:
        from transformers.activations import ACT2FN

        source, hidden, size = block.source, block.hidden_size, block.config.hidden_size_per_layer_input
        self.gate = load_linear(source, hidden, {"per_layer_input_gate": size})
        self.activation = ACT2FN[block.config.hidden_activation]
        self.projection = load_linear(source, size, {"per_layer_projection": hidden})
        self.output_norm = block.load_norm("post_per_layer_input_norm")

    def __call__(self, x: Tensor, per_layer_input: Tensor) -> Tensor:
        return self.projection(self.activation(self.gate(x)).mul_(per_layer_input))


class PerLayerEmbeddings:
    """Makes each block's further input, from a table of tokens and from the first block's input."""

    def __init__(self, config: ModelConfig, source: Source) -> None:
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise ConfigError("a vocab_size_per_layer_input below vocab_size is not supported")
        self.size, self.pad_token_id = config.hidden_size_per_layer_input, config.pad_token_id
        width = config.num_hidden_layers * self.size
        self.embed = load_embedding(
            source, "embed_tokens_per_layer", config.vocab_size_per_layer_input, width
        )
        self.projection = load_linear(source, config.hidden_size, {"per_layer_model_projection": width})
        self.norm = load_rms_norm(source / "per_layer_projection_norm", self.size, config.rms_norm_eps)

    def __call__(self, x: Tensor, batch: Batch) -> Sequence[Tensor]:
        ids = (
            batch.ids.masked_fill(batch.images.replaced[:, 0], self.pad_token_id)
            if batch.images
            else batch.ids
        )
        looked_up = scale_embeddings(self.embed(ids), self.size)
        projected = self.projection(x).mul_(x.shape[1] ** -0.5)
        normed = ops.rms_norm(projected.view(-1, self.size), self.norm).view_as(looked_up)
        return normed.add_(looked_up).mul_(2**-0.5).split(self.size, dim=1)


class Gemma4Text(Gemma3, SupportsParallelism):
    block = Gemma4Block  # type: ignore[assignment]
    blocks: list[Gemma4Block]  # type: ignore[assignment]

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if source.shard.pp_size > 1 and (config.num_kv_shared_layers or config.hidden_size_per_layer_input):
            raise ConfigError(
                "a Gemma 4 with shared KV or per-layer embeddings takes no pipeline_parallel_size"
            )
        super().__init__(config, source, context)
        has_per_layer_input = config.hidden_size_per_layer_input > 0
        self.per_layer_embeddings = PerLayerEmbeddings(config, self.decoder) if has_per_layer_input else None

        # A layer that shares KV reads the cache of the last layer of its type that has one.
        layer_types = config.layer_types
        owners = {layer_types[block.index]: block.attention for block in self.blocks if not block.shares_kv}
        for block in self.blocks:
            if block.shares_kv:
                if (layer_type := layer_types[block.index]) not in owners:
                    raise ConfigError(f"num_kv_shared_layers leaves no {layer_type} layer with a KV cache")
                block.attention.kv_sharing_target = owners[layer_type]

    def load_final_norm(self, source: Source) -> Norm:
        return load_rms_norm(source, self.config.hidden_size, self.config.rms_norm_eps)

    def blocks_for_step(self, x: Tensor, batch: Batch) -> Sequence[BlockForward]:
        if not self.per_layer_embeddings:
            return self.blocks
        inputs = zip(self.blocks, self.per_layer_embeddings(x, batch), strict=True)
        return [partial(block.with_per_layer_input, per_layer_input) for block, per_layer_input in inputs]


class Gemma4(VisionLanguageModel, Gemma4Text, SupportsParallelism):
    """The tower sees an image in its own proportions, and pools each square of patches into a token."""

    vision_modules = ("vision_tower", "embed_vision")
    unused_modules = ("audio_tower", "embed_audio")

    def load_vision(self, config: ModelConfig, source: Source, context: int) -> MediaEncoder:
        vision = config.vision_config
        self.load_tower(vision, source)
        bidirectional = self.config.use_bidirectional_attention == "vision"
        for attention in self.attentions:  # the global layers stay causal
            attention.bidirectional_images = bidirectional and attention.spec.window is not None
        tokens = min(context, MAX_IMAGE_TOKENS)
        side = (isqrt(tokens - 1) + 1) * vision.pooling_kernel_size
        largest = dummy_media(tokens, shape=(side**2, 3 * vision.patch_size**2), grid=(1, side, side))
        # The front end keeps every Gemma image within a step, also for the sizes that are causal.
        return MediaEncoder("image", self.encode, largest, bidirectional=True)

    def load_tower(self, vision: ModelConfig, source: Source) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

        self.tower = load_tower(Gemma4VisionModel, vision, source / "vision_tower")
        self.projector = load_projector(
            Gemma4MultimodalEmbedder, source / "embed_vision", vision, self.config
        )

    def encode(self, images: Tensor, grid: tuple[int, ...]) -> Tensor:
        patch, columns = torch.arange(images.shape[1], device=images.device), grid[2]
        positions = torch.stack([patch % columns, patch // columns], dim=1).expand(len(images), -1, -1)
        pooled = self.tower(images, positions).last_hidden_state
        return self.projector(pooled).view(len(images), -1, self.config.hidden_size)
