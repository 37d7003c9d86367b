"""Llama 4, as text. Most layers attend within a chunk, and the rest see everything but have no RoPE."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.layers.activation import get_activation
from paceline.layers.mlp import FeedForward, load_mlp
from paceline.layers.moe import (
    RoutedExperts,
    Router,
    SharedExpertMoE,
    load_experts,
    load_router,
    make_experts,
)
from paceline.layers.rope import identity_rope_table, long_context_query_scales
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.models.vision import VisionLanguageModel
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline_kernels import ops
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm


@dataclass(frozen=True)
class Llama4MoE:
    """Sends a token to one expert. The router's weight scales that expert's input, not its output."""

    router: Router
    experts: RoutedExperts

    def __call__(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        x = ops.rms_norm(x, norm) if norm else x
        router_logits = self.router(x)
        # On a CPU, a float32 sigmoid rounds an element by its place in the batch.
        weights = router_logits.amax(1, keepdim=True).double().sigmoid().to(x.dtype)
        return self.experts(x * weights, router_logits, residual)


class Llama4Block(LlamaBlock):
    def adjust(self) -> None:
        config, attention = self.config, self.attention
        attention.interleaved = True
        if config.layer_types[self.index] == "chunked_attention":
            attention.spec = replace(attention.spec, chunk_size=config.attention_chunk_size)
        uses_rope = config.no_rope_layers[self.index]  # despite the name
        if config.use_qk_norm and uses_rope:  # it has no weight, so it may as well precede the rotation
            ones = self.source.empty(config.head_dim).fill_(1)
            attention.query_norm = attention.key_norm = Norm(ones, config.rms_norm_eps)

    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "feed_forward", self.hidden_size
        if self.index not in config.moe_layers:
            return load_mlp(source, hidden, config.intermediate_size_mlp, config.hidden_act)
        num_experts, size = config.num_local_experts, config.intermediate_size
        weights = load_experts(source / "experts", num_experts, hidden, size, transposed=True)
        experts = make_experts(source, weights, MoERouting(top_k=1), get_activation(config.hidden_act))
        return SharedExpertMoE(
            load_mlp(source / "shared_expert", hidden, size, config.hidden_act),
            Llama4MoE(load_router(source, "router", hidden, num_experts), experts),
        )


class Llama4Text(Llama, SupportsParallelism):
    block = Llama4Block

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        if config.num_experts_per_tok != 1:
            raise ConfigError(f"a num_experts_per_tok other than 1 is not supported for {config.model_type}")
        super().__init__(config, source, context)
        if config.use_qk_norm:  # it follows the rotation in Llama 4, and so cancels YaRN's gain
            for table in self.rope_tables.values():
                table.div_(table[0, 0].clone())
        no_rope, query_scales = identity_rope_table(config.head_dim, context, source.device), None
        if config.attn_temperature_tuning:
            positions = torch.arange(1, context + 1, device=source.device)
            query_scales = long_context_query_scales(positions, config.floor_scale, config.attn_scale)
        for block in self.blocks:
            if not config.no_rope_layers[block.index]:
                block.attention.cos_sin, block.attention.query_scales = no_rope, query_scales

    def windows(self) -> dict[str, int | None]:
        return {"chunked_attention": None, "full_attention": None}


class Llama4(VisionLanguageModel, Llama4Text, SupportsParallelism):
    unused_modules = ("vision_model", "multi_modal_projector")
