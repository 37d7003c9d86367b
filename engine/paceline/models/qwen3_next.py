"""Qwen3-Next: Qwen3.5-MoE's layers, with Gated DeltaNet's input projections stored key head by key head."""

import torch

from paceline.layers.linear import Linear
from paceline.layers.linear.stored_layouts import load_stored_fused_linear
from paceline.layers.mlp import FeedForward
from paceline.layers.recurrent.gated_delta_net import GatedDeltaNet
from paceline.models.interfaces import SupportsParallelism
from paceline.models.qwen3_5 import (
    InputProjection,
    Qwen3_5Block,
    Qwen3_5MoeBlock,
    Qwen3_5Text,
    split_projections,
)
from paceline.weights.source import Source


class Qwen3NextBlock(Qwen3_5MoeBlock):
    def load_in_proj(self, source: Source, layer: GatedDeltaNet) -> InputProjection:
        shape = layer.shape
        group = shape.num_value_heads // shape.num_key_heads

        def load(name: str, *sizes: int) -> Linear:
            """Load a matrix that has parts of these sizes for each key head, and gather each part's rows."""
            rows = torch.arange(shape.num_key_heads * sum(sizes), device="cpu").view(shape.num_key_heads, -1)
            row_order = torch.cat([part.flatten() for part in rows.split_with_sizes(sizes, dim=1)])
            return load_stored_fused_linear(
                source, name, self.hidden_size, layer.key_heads * sum(sizes), row_order
            )

        values = group * shape.value_size
        qkvz_proj = load("in_proj_qkvz", shape.key_size, shape.key_size, values, values)
        return split_projections(layer, qkvz_proj, load("in_proj_ba", group, group))

    def load_mlp(self) -> FeedForward:
        config = self.config
        is_skipped = self.index in config.mlp_only_layers or (self.index + 1) % config.decoder_sparse_step
        if is_skipped or not config.num_experts:
            return Qwen3_5Block.load_mlp(self)
        return self.load_moe(renormalize=config.norm_topk_prob)


class Qwen3Next(Qwen3_5Text, SupportsParallelism):
    block = Qwen3NextBlock
