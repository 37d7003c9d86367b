"""gpt-oss is Llama with attention sinks, and a mixture of experts that have biases and clamps."""

from paceline.config import ConfigError
from paceline.layers.mlp import FeedForward, load_router, mixture_from
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import Routing


class GptOssBlock(LlamaBlock):
    def adjust(self) -> None:
        heads = self.share(self.config.num_attention_heads)
        self.attention.sinks = self.source.tensor("self_attn.sinks", heads)

    def load_mlp(self) -> FeedForward:
        config, source, count = self.config, self.source / "mlp", self.config.num_local_experts
        for name, value in {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}.items():
            if getattr(config, name, value) != value:
                raise ConfigError(f"a {name} other than {value} is not supported")
        # The checkpoint's gate and up rows already alternate. Unless quantised, its matrices are transposed.
        experts, (own, inner) = source / "experts", source.shard.experts(count, config.intermediate_size)
        shapes = {"gate_up_proj": (own, 2 * inner, self.hidden), "down_proj": (own, self.hidden, inner)}
        up, down = (
            experts.quantized(name, own, rows, columns)
            or experts.fill(experts.empty(own, rows, columns).mT, name, own, columns, rows).mT
            for name, (_, rows, columns) in shapes.items()
        )
        biases = (experts.tensor(f"{name}_bias", *shape[:2]) for name, shape in shapes.items())
        weights = ExpertWeights(up, down, *biases)
        router = load_router(source, "router", self.hidden, count, bias=True)
        return mixture_from(source, router, weights, Routing(config.num_experts_per_tok), "clamped_silu")


class GptOss(Llama, SupportsParallelism):
    block = GptOssBlock
