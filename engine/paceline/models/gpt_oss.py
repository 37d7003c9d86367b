"""gpt-oss: Llama with attention sinks, and MoE whose experts have biases and a clamped SwiGLU."""

from paceline.config import ConfigError
from paceline.layers.mlp import FeedForward
from paceline.layers.moe import load_router, make_moe
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.weights.shards import Dim
from paceline.weights.source import Source
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.quant.layout import Weight

SWIGLU_CONSTANTS = {"swiglu_limit": 7.0, "swiglu_alpha": 1.702}  # built into the kernels' activation


class GptOssBlock(LlamaBlock):
    def adjust(self) -> None:
        heads = self.source.shard.split(self.config.num_attention_heads)
        self.attention.sinks = self.source.tensor("self_attn.sinks", heads)

    def load_mlp(self) -> FeedForward:
        config, source, hidden = self.config, self.source / "mlp", self.hidden_size
        for name, value in SWIGLU_CONSTANTS.items():
            if getattr(config, name, value) != value:
                raise ConfigError(f"a {name} other than {value} is not supported")
        experts, intermediate = source.shard.split_experts(config.num_local_experts, config.intermediate_size)
        gate_up_size = intermediate * 2  # the checkpoint's gate and up rows already alternate
        weights = ExpertWeights(
            _load_stacked(source / "experts", "gate_up_proj", experts, gate_up_size, hidden),
            _load_stacked(source / "experts", "down_proj", experts, hidden, intermediate),
            source.tensor("experts.gate_up_proj_bias", experts, gate_up_size),
            source.tensor("experts.down_proj_bias", experts, hidden),
        )
        router = load_router(source, "router", hidden, config.num_local_experts, bias=True)
        return make_moe(source, router, weights, MoERouting(config.num_experts_per_tok), "clamped_silu")


class GptOss(Llama, SupportsParallelism):
    block = GptOssBlock


def _load_stacked(source: Source, name: str, experts: Dim, outputs: Dim, inputs: Dim) -> Weight:
    """Load one projection of all the experts. Unless it is quantised, each matrix is stored transposed."""
    if quantized := source.quantized(name, experts, outputs, inputs):
        return quantized
    weight = source.empty(experts, outputs, inputs)
    source.fill(weight.mT, name, experts, inputs, outputs)
    return weight
