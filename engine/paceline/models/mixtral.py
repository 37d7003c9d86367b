"""Mixtral: Llama with an MoE layer in each block."""

from paceline.layers.activation import get_activation
from paceline.layers.mlp import FeedForward
from paceline.layers.moe import load_experts, load_router, make_moe
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.moe.routing import MoERouting

GATE_UP_DOWN = "w1", "w3", "w2"  # the checkpoint's names for an expert's projections


class MixtralBlock(LlamaBlock):
    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "block_sparse_moe", self.hidden_size
        num_experts = config.num_local_experts
        return make_moe(
            source,
            load_router(source, "gate", hidden, num_experts),
            load_experts(source / "experts", num_experts, hidden, config.intermediate_size, GATE_UP_DOWN),
            MoERouting(config.num_experts_per_tok),
            get_activation(config.hidden_act),
        )


class Mixtral(Llama, SupportsParallelism):
    block = MixtralBlock
