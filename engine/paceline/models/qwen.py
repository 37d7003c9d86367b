"""Qwen2 is Llama with a bias on its queries, keys and values. Qwen3 normalises each query and key head."""

from paceline.layers.mlp import FeedForward, activation_named, load_experts, load_router, mixture_from
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.moe.routing import Routing


class Qwen2Block(LlamaBlock):
    def has_bias(self, part: str) -> bool:
        return part == "qkv"


class Qwen3Block(LlamaBlock):
    head_norms = True


class Qwen3MoeBlock(Qwen3Block):
    def load_mlp(self) -> FeedForward:
        config, source = self.config, self.source / "mlp"
        if self.index in config.mlp_only_layers or (self.index + 1) % config.decoder_sparse_step:
            return super().load_mlp()
        sizes = config.num_experts, self.hidden, config.moe_intermediate_size
        return mixture_from(
            source,
            load_router(source, "gate", self.hidden, config.num_experts),
            load_experts(source / "experts", *sizes),
            Routing(config.num_experts_per_tok, config.norm_topk_prob),
            activation_named(config.hidden_act),
        )


class Qwen2(Llama, SupportsParallelism):
    block = Qwen2Block


class Qwen3(Llama, SupportsParallelism):
    block = Qwen3Block


class Qwen3Moe(Llama, SupportsParallelism):
    block = Qwen3MoeBlock
