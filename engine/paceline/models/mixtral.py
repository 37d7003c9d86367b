"""Mixtral is Llama with a mixture of experts in each block."""

from paceline.layers.mlp import FeedForward, activation_named, load_experts, load_router, mixture_from
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.moe.routing import Routing

NAMES = "w1", "w3", "w2"


class MixtralBlock(LlamaBlock):
    def load_mlp(self) -> FeedForward:
        config, source, count = self.config, self.source / "block_sparse_moe", self.config.num_local_experts
        return mixture_from(
            source,
            load_router(source, "gate", self.hidden, count),
            load_experts(source / "experts", count, self.hidden, config.intermediate_size, NAMES),
            Routing(config.num_experts_per_tok),
            activation_named(config.hidden_act),
        )


class Mixtral(Llama, SupportsParallelism):
    block = MixtralBlock
