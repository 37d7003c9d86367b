"""Choose the code that runs an architecture: a plugin's, a family of ours, or the transformers back end."""

import logging
from functools import partial

from paceline.config import ConfigError, EngineConfig
from paceline.models import (
    bart,
    deepseek,
    gemma,
    gemma4,
    gemma4_unified,
    glm,
    gpt2,
    gpt_oss,
    granite,
    granite_hybrid,
    jamba,
    lfm2,
    llama,
    llama4,
    mamba,
    minimax,
    mistral,
    mixtral,
    nemotron_h,
    phi,
    qwen,
    qwen3_5,
    qwen3_next,
    qwen_vl,
    smolvlm,
    t5,
    vision,
    whisper,
)
from paceline.models.interfaces import Family
from paceline.weights.entry_points import load_plugin
from paceline.weights.model_config import ModelConfig, context_lengths, declares

log = logging.getLogger("paceline")

FAMILIES: dict[str, Family] = {
    "BartForConditionalGeneration": bart.Bart,
    "DeepseekV2ForCausalLM": deepseek.DeepseekV2,
    "DeepseekV3ForCausalLM": deepseek.DeepseekV3,
    "FalconMambaForCausalLM": mamba.FalconMamba,
    "Gemma2ForCausalLM": gemma.Gemma2,
    "Gemma3ForCausalLM": gemma.Gemma3,
    "Gemma3ForConditionalGeneration": gemma.Gemma3Vision,
    "Gemma4ForCausalLM": gemma4.Gemma4Text,
    "Gemma4ForConditionalGeneration": gemma4.Gemma4,
    "Gemma4UnifiedForCausalLM": gemma4_unified.Gemma4UnifiedText,
    "Gemma4UnifiedForConditionalGeneration": gemma4_unified.Gemma4Unified,
    "Glm4MoeForCausalLM": glm.Glm4Moe,
    "GPT2LMHeadModel": gpt2.Gpt2,
    "GptOssForCausalLM": gpt_oss.GptOss,
    "GraniteForCausalLM": granite.Granite,
    "GraniteMoeForCausalLM": granite.GraniteMoe,
    "GraniteMoeHybridForCausalLM": granite_hybrid.GraniteHybrid,
    "Idefics3ForConditionalGeneration": smolvlm.SmolVlm,
    "JambaForCausalLM": jamba.Jamba,
    "Lfm2ForCausalLM": lfm2.Lfm2,
    "Lfm2MoeForCausalLM": lfm2.Lfm2Moe,
    "Llama4ForCausalLM": llama4.Llama4Text,
    "Llama4ForConditionalGeneration": llama4.Llama4,
    "LlamaForCausalLM": llama.Llama,
    "Mamba2ForCausalLM": mamba.Mamba2Stack,
    "MambaForCausalLM": mamba.Mamba,
    "MiniMaxM2ForCausalLM": minimax.MiniMaxM2,
    "Ministral3ForCausalLM": mistral.Ministral3,
    "Mistral3ForConditionalGeneration": mistral.Mistral3,
    "MistralForCausalLM": llama.Llama,
    "MixtralForCausalLM": mixtral.Mixtral,
    "NemotronHForCausalLM": nemotron_h.NemotronH,
    "Phi3ForCausalLM": phi.Phi3,
    "Qwen2_5_VLForConditionalGeneration": qwen_vl.Qwen25VL,
    "Qwen2ForCausalLM": qwen.Qwen2,
    "Qwen2VLForConditionalGeneration": qwen_vl.Qwen2VL,
    "Qwen3_5ForCausalLM": qwen3_5.Qwen3_5Text,
    "Qwen3_5ForConditionalGeneration": qwen3_5.Qwen3_5,
    "Qwen3_5MoeForCausalLM": qwen3_5.Qwen3_5MoeText,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.Qwen3_5Moe,
    "Qwen3ForCausalLM": qwen.Qwen3,
    "Qwen3MoeForCausalLM": qwen.Qwen3Moe,
    "Qwen3NextForCausalLM": qwen3_next.Qwen3Next,
    "Qwen3VLForConditionalGeneration": qwen_vl.Qwen3VL,
    "Qwen3VLMoeForConditionalGeneration": qwen_vl.Qwen3VLMoe,
    "SmolVLMForConditionalGeneration": smolvlm.SmolVlm,
    "T5ForConditionalGeneration": t5.T5,
    "WhisperForConditionalGeneration": whisper.Whisper,
}


def find_family(config: ModelConfig, settings: EngineConfig) -> Family:
    """Return what builds the model, or refuse its architecture. No weights are needed."""
    architectures = config.architectures or []
    if settings.model_impl != "transformers":
        for architecture in architectures:
            if (family := native_family(architecture)) and _has_its_decoder(family, config):
                if family is FAMILIES.get(architecture):  # a plugin checks its own config
                    _check_causal(config.get_text_config())
                    _check_window(config, settings)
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
    log.warning("%s runs on transformers' code, with paceline's fused layers swapped in", named)
    # For an architecture of ours, the front end prepares images as our own code takes them.
    has_tower = getattr(config, "vision_config", None) and not any(map(native_family, architectures))
    return partial(TransformersModel, probe, with_images=bool(has_tower) and not settings.language_model_only)


def native_family(architecture: str) -> Family | None:
    """Return the family that runs an architecture without transformers: a plugin's, or else ours."""
    return load_plugin("paceline.models", architecture) or FAMILIES.get(architecture)


def _has_its_decoder(family: Family, config: ModelConfig) -> bool:
    """Some multimodal architectures wrap any decoder, of which our family implements only some."""
    if (
        isinstance(family, type)
        and issubclass(family, vision.VisionLanguageModel)
        and family.text_model_types
    ):
        return config.get_text_config().model_type in family.text_model_types
    return True


def _check_causal(config: ModelConfig) -> None:
    causal_for_text = {"is_causal": (True,), "use_bidirectional_attention": (False, "vision")}
    for name, values in causal_for_text.items():
        if (value := getattr(config, name, None)) not in (*values, None):
            raise ConfigError(f"a decoder with {name} {value} is not supported")


def _check_window(config: ModelConfig, settings: EngineConfig) -> None:
    """Refuse a window setting that the family does not have, where it would change the answers.

    Converted checkpoints carry such keys over. transformers' forward pass ignores them, but its KV cache
    heeds some, so neither reading is safe.
    """
    text = config.get_text_config()
    window = getattr(text, "sliding_window", None)
    if not window or window >= (settings.max_model_len or context_lengths(text)[0]):
        return
    has_window, is_on = declares(type(text), "sliding_window"), getattr(text, "use_sliding_window", True)
    has_full_layers = "full_attention" in (getattr(text, "layer_types", None) or ())
    in_effect = {
        "sliding_window": is_on,
        "use_sliding_window": has_window and not is_on,
        # transformers runs a Mistral that has layer_types as a Ministral.
        "layer_types": has_window and has_full_layers and config.model_type != "mistral",
    }
    for name, matters in in_effect.items():
        if matters and not declares(type(text), name):
            value = "true" if name == "use_sliding_window" else "null"
            raise ConfigError(
                f"{text.model_type} has no setting {name}, but the config gives one; "
                f"to run without it, set it to {value} with --hf-overrides"
            )
