"""One file a family, holding only its maths."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.models import (
    deepseek,
    gemma,
    gpt2,
    gpt_oss,
    granite,
    llama,
    mixtral,
    phi,
    qwen,
    vision,
    whisper,
)
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class Model(Protocol):
    """It may also have a `media_encoder`, a final `norm` for pooling, and `capturable = False`."""

    @property
    def attentions(self) -> Sequence[Attention]: ...

    def forward(self, batch: Batch) -> Tensor:
        """The hidden states of the batch's wanted tokens."""

    def logits(self, hidden: Tensor) -> Tensor: ...


Family = Callable[[ModelConfig, Source, int], Model]  # the last argument is the longest context

FAMILIES: dict[str, Family] = {
    "DeepseekV2ForCausalLM": deepseek.DeepseekV2,
    "DeepseekV3ForCausalLM": deepseek.DeepseekV3,
    "Gemma2ForCausalLM": gemma.Gemma2,
    "Gemma3ForCausalLM": gemma.Gemma3,
    "GPT2LMHeadModel": gpt2.Gpt2,
    "GptOssForCausalLM": gpt_oss.GptOss,
    "GraniteForCausalLM": granite.Granite,
    "GraniteMoeForCausalLM": granite.GraniteMoe,
    "Idefics3ForConditionalGeneration": vision.SmolVlm,
    "LlamaForCausalLM": llama.Llama,
    "MistralForCausalLM": llama.Llama,
    "MixtralForCausalLM": mixtral.Mixtral,
    "Phi3ForCausalLM": phi.Phi3,
    "Qwen2_5_VLForConditionalGeneration": vision.Qwen25Vl,
    "Qwen2ForCausalLM": qwen.Qwen2,
    "Qwen3ForCausalLM": qwen.Qwen3,
    "Qwen3MoeForCausalLM": qwen.Qwen3Moe,
    "SmolVLMForConditionalGeneration": vision.SmolVlm,
    "WhisperForConditionalGeneration": whisper.Whisper,
}
