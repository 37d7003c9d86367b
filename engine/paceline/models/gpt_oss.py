"""gpt-oss is Llama with attention sinks, and a mixture of experts that have biases and clamps."""

from paceline.config import ConfigError
from paceline.layers.mlp import FeedForward, load_router, mixture_from
from paceline.models.llama import Llama, LlamaBlock
from paceline_kernels.experts import ExpertWeights
from paceline_kernels.routing import Routing


class GptOssBlock(LlamaBlock):
    def adjust(self) -> None:
        self.attention.sinks = self.source.tensor("self_attn.sinks", self.attention.heads)

    def load_mlp(self) -> FeedForward:
        config, source, count = self.config, self.source / "mlp", self.config.num_local_experts
        for name, value in {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}.items():
            if getattr(config, name, value) != value:
                raise ConfigError(f"a {name} other than {value} is not supported")
        # The checkpoint's gate and up rows already alternate. Unless quantised, its matrices are transposed.
        experts, inner = source / "experts", config.intermediate_size
        shapes = {"gate_up_proj": (count, 2 * inner, self.hidden), "down_proj": (count, self.hidden, inner)}
        up, down = (
            experts.quantized(name, *shape) or experts.fill(experts.empty(*shape).mT, name).mT
            for name, shape in shapes.items()
        )
        biases = (experts.tensor(f"{name}_bias", *shape[:2]) for name, shape in shapes.items())
        weights = ExpertWeights(up, down, *biases)
        router = load_router(source, "router", self.hidden, count, bias=True)
        return mixture_from(source, router, weights, Routing(config.num_experts_per_tok), "clamped_silu")


class GptOss(Llama):
    block = GptOssBlock
