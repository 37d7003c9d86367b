"""Translate a GGUF header's settings into the fields of a transformers config.json."""

from typing import Any

from paceline.config import ConfigError
from paceline.weights.gguf.end_tokens import end_token_ids
from paceline.weights.gguf.header import Header

# For each GGUF architecture, transformers' model_type and the start of its class's name.
ARCHITECTURES = {
    "llama": ("llama", "Llama"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
}
REQUIRED_KEYS = {  # transformers' key, and GGUF's
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
ROPE_SCALING_KEYS = {  # GGUF's key, and transformers'
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
}
ROPE_FACTORS = "rope_freqs.weight"


def config_from_header(header: Header) -> dict[str, Any]:
    architecture = header.require("general.architecture")
    if architecture not in ARCHITECTURES:
        raise ConfigError(
            f"{header.path} holds a {architecture} model; from GGUF paceline reads {', '.join(ARCHITECTURES)}"
        )
    if "token_embd.weight" not in header.tensors:
        raise ConfigError(f"{header.path} has no tensor token_embd.weight")
    settings = {key.removeprefix(f"{architecture}."): value for key, value in header.settings.items()}
    fields = {field: header.require(f"{architecture}.{key}") for field, key in REQUIRED_KEYS.items()}
    model_type, name = ARCHITECTURES[architecture]
    heads = fields["num_attention_heads"]
    if settings.get("expert_count"):
        if architecture == "llama":
            model_type, name = "mixtral", "Mixtral"
        fields |= {
            "num_local_experts": settings["expert_count"],
            "num_experts_per_tok": header.require(f"{architecture}.expert_used_count"),
            "moe_intermediate_size": settings.get("expert_feed_forward_length"),
            "norm_topk_prob": True,
        }
    head_size = settings.get("attention.key_length") or fields["hidden_size"] // heads
    if settings.get("rope.dimension_count", head_size) != head_size:
        raise ConfigError(f"{header.path} rotates only part of each head, which is not supported")
    if settings.get("pooling_type", 0) > 0 or not settings.get("attention.causal", True):
        raise ConfigError(f"{header.path} holds a model that pools, which is not supported in GGUF")
    return fields | {
        "model_type": model_type,
        "architectures": [f"{name}ForCausalLM"],
        "head_dim": head_size,
        "num_key_value_heads": settings.get("attention.head_count_kv", heads),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": _rope_scaling(header, settings)
        | {"rope_theta": settings.get("rope.freq_base", 1e4)},
        "bos_token_id": header.settings.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": end_token_ids(header),
        "quantization_config": {"quant_method": "gguf"},
    }


def _rope_scaling(header: Header, settings: dict[str, Any]) -> dict[str, Any]:
    if ROPE_FACTORS in header.tensors:  # Llama 3's divisor for each frequency, which LongRoPE can express
        factors = header.read_floats(ROPE_FACTORS)
        no_mscale = {"factor": 1.0, "attention_factor": 1.0}
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors} | no_mscale
    scaling = {
        key.removeprefix("rope.scaling."): settings[key] for key in settings if key.startswith("rope.scal")
    }
    if not scaling or scaling.get("type") == "none":
        return {"rope_type": "default"}
    if unknown := scaling.keys() - {*ROPE_SCALING_KEYS, "finetuned"}:
        raise ConfigError(f"{header.path} scales RoPE with {min(unknown)}, which is not supported")
    return {"rope_type": "linear"} | {
        ROPE_SCALING_KEYS[key]: value for key, value in scaling.items() if key in ROPE_SCALING_KEYS
    }
