"""Qwen2, Qwen3 and Qwen3-MoE.

Qwen2 is Llama with a bias on its queries, keys and values. Qwen3 has a norm on each query and key head.
"""

from paceline.layers.activation import get_activation
from paceline.layers.mlp import FeedForward
from paceline.layers.moe import load_experts, load_router, make_moe
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.moe.routing import MoERouting


class Qwen2Block(LlamaBlock):
    def has_bias(self, part: str) -> bool:
        return part == "qkv"


class Qwen3Block(LlamaBlock):
    has_qk_norm = True


class Qwen3MoeBlock(Qwen3Block):
    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "mlp", self.hidden_size
        if self.index in config.mlp_only_layers or (self.index + 1) % config.decoder_sparse_step:
            return super().load_mlp()
        # Qwen3-VL's stacked experts are published transposed. As in transformers, only their shape tells.
        transposed = source.stored_shape("experts.gate_up_proj")[-1:] not in ((), (hidden,))
        expert_size = config.moe_intermediate_size
        return make_moe(
            source,
            load_router(source, "gate", hidden, config.num_experts),
            load_experts(source / "experts", config.num_experts, hidden, expert_size, transposed=transposed),
            MoERouting(config.num_experts_per_tok, renormalize=getattr(config, "norm_topk_prob", True)),
            get_activation(config.hidden_act),
        )


class Qwen2(Llama, SupportsParallelism):
    block = Qwen2Block


class Qwen3(Llama, SupportsParallelism):
    block = Qwen3Block


class Qwen3Moe(Llama, SupportsParallelism):
    block = Qwen3MoeBlock
