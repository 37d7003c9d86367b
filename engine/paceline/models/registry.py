"""Choose the code that runs an architecture: a plugin's, a family of ours, or the transformers back end."""

import logging
from functools import partial

from paceline.config import ConfigError, EngineConfig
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
from paceline.models.interfaces import Family
from paceline.weights.entry_points import load_plugin
from paceline.weights.model_config import ModelConfig

log = logging.getLogger("paceline")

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


def find_family(config: ModelConfig, settings: EngineConfig) -> Family:
    """Return what builds the model, or refuse its architecture. No weights are needed."""
    architectures = config.architectures or []
    if settings.model_impl != "transformers":
        for architecture in architectures:
            if family := native_family(architecture):
                if family is FAMILIES.get(architecture):  # a plugin checks its own config
                    _check_causal(config.get_text_config())
                return family
    named = ", ".join(architectures or [config.model_type])
    if settings.model_impl == "paceline":
        raise ConfigError(f"the architecture {named} is not supported; paceline runs {', '.join(FAMILIES)}")

    from paceline.models.transformers_backend.model import TransformersModel
    from paceline.models.transformers_backend.probe import probe_model

    try:
        probe = probe_model(config, settings)
    except ConfigError as reason:
        raise ConfigError(
            f"the architecture {named} is not supported through transformers: {reason}"
        ) from reason
    log.warning("%s runs on transformers' code, which is slower than paceline's own families", named)
    return partial(TransformersModel, probe)


def native_family(architecture: str) -> Family | None:
    """Return the family that runs an architecture without transformers: a plugin's, or else ours."""
    return load_plugin("paceline.models", architecture) or FAMILIES.get(architecture)


def _check_causal(config: ModelConfig) -> None:
    for name, causal_value in {"is_causal": True, "use_bidirectional_attention": False}.items():
        if (value := getattr(config, name, None)) not in (causal_value, None):
            raise ConfigError(f"a decoder with {name} {value} is not supported")
