"""Granite and Granite-MoE: Llama with multipliers on the embeddings, attention, residuals and logits."""

from torch import Tensor

from paceline.layers.activation import get_activation
from paceline.layers.batch import Batch
from paceline.layers.mlp import FeedForward
from paceline.layers.moe import load_router, make_moe
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.shards import concatenated
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import MoERouting


class GraniteBlock(LlamaBlock):
    def adjust(self) -> None:
        self.attention.scale = self.config.attention_multiplier

    def after_attention(self, x: Tensor, attn_output: Tensor) -> Tensor:
        x += self.o_proj(attn_output) * self.config.residual_multiplier
        return x.add_(self.mlp(x, norm=self.mlp_norm) * self.config.residual_multiplier)


class GraniteMoeBlock(GraniteBlock):
    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "block_sparse_moe", self.hidden_size
        experts, intermediate = source.shard.split_experts(config.num_local_experts, config.intermediate_size)
        weights = ExpertWeights(
            source.gate_up_tensor(
                "input_linear.weight", experts, concatenated(intermediate, intermediate), hidden
            ),
            source.tensor("output_linear.weight", experts, hidden, intermediate),
        )
        router = load_router(source, "router.layer", hidden, config.num_local_experts)
        routing = MoERouting(config.num_experts_per_tok)
        return make_moe(source, router, weights, routing, get_activation(config.hidden_act))


class Granite(Llama, SupportsParallelism):
    block = GraniteBlock

    def embed(self, batch: Batch) -> Tensor:
        return super().embed(batch) * self.config.embedding_multiplier

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self.config.logits_scaling)


class GraniteMoe(Granite, SupportsParallelism):
    block = GraniteMoeBlock
