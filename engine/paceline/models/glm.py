"""GLM-4 MoE (GLM-4.5 to 4.7): Llama's attention with partial RoPE, and DeepSeek V3's MoE."""

from paceline.layers.mlp import FeedForward
from paceline.models.deepseek import load_deepseek_moe, load_deepseek_v3_routing
from paceline.models.interfaces import SupportsParallelism
from paceline.models.llama import Llama, LlamaBlock
from paceline.models.mtp import MTPLayout
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class Glm4MoeBlock(LlamaBlock):
    def has_bias(self, part: str) -> bool:
        return part == "qkv" and self.config.attention_bias

    def load_mlp(self) -> FeedForward:
        if self.index < self.config.first_k_dense_replace:
            return super().load_mlp()
        return load_deepseek_moe(self, load_deepseek_v3_routing(self.config, self.source / "mlp.gate"))

    def adjust(self) -> None:
        if self.config.use_qk_norm:
            head_size = self.attention.spec.head_size
            self.attention.query_norm = self.load_norm("self_attn.q_norm", head_size)
            self.attention.key_norm = self.load_norm("self_attn.k_norm", head_size)


class Glm4Moe(Llama, SupportsParallelism):
    block = Glm4MoeBlock
    allows_partial_rotary = True

    def __init__(self, config: ModelConfig, source: Source, context: int) -> None:
        super().__init__(config, source, context)
        self.skip_mtp_layers(getattr(config, "num_nextn_predict_layers", 0))

    def mtp_layout(self) -> MTPLayout:
        return MTPLayout.deepseek(self)
