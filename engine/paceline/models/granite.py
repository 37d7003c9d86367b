"""Granite is Llama with four scaling factors. Granite-MoE adds a mixture of experts."""

from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.mlp import FeedForward, activation_named, load_router, mixture_from
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import Routing


class GraniteBlock(LlamaBlock):
    def adjust(self) -> None:
        self.attention.scale = self.config.attention_multiplier

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x += self.output(attended) * self.config.residual_multiplier
        return x.add_(self.mlp(x, norm=self.mlp_norm) * self.config.residual_multiplier)


class GraniteMoeBlock(GraniteBlock):
    def load_mlp(self) -> FeedForward:
        config, source, count = self.config, self.source / "block_sparse_moe", self.config.num_local_experts
        own, inner = source.shard.experts(count, config.intermediate_size)
        weights = ExpertWeights(
            source.gated("input_linear.weight", own, inner + inner, self.hidden),
            source.tensor("output_linear.weight", own, self.hidden, inner),
        )
        router = load_router(source, "router.layer", self.hidden, count)
        routing = Routing(config.num_experts_per_tok)
        return mixture_from(source, router, weights, routing, activation_named(config.hidden_act))


class Granite(Llama, SupportsParallelism):
    block = GraniteBlock

    def embed(self, batch: Batch) -> Tensor:
        return super().embed(batch) * self.config.embedding_multiplier

    def logits(self, hidden: Tensor) -> Tensor:
        return super().logits(hidden).div_(self.config.logits_scaling)


class GraniteMoe(Granite, SupportsParallelism):
    block = GraniteMoeBlock
