"""The config.json that a GGUF file's settings amount to."""

from typing import Any

from paceline.config import ConfigError
from paceline.weights.gguf.end_tokens import end_token_ids
from paceline.weights.gguf.header import Header

FAMILIES = {
    "llama": ("llama", "Llama"),
    "qwen2": ("qwen2", "Qwen2"),
    "qwen3": ("qwen3", "Qwen3"),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe"),
}
SIZES = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
SCALING = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
}
FACTORS = "rope_freqs.weight"


def config_fields(header: Header) -> dict[str, Any]:
    family = header.need("general.architecture")
    if family not in FAMILIES:
        raise ConfigError(
            f"{header.path} holds a {family} model; from GGUF paceline reads {', '.join(FAMILIES)}"
        )
    if "token_embd.weight" not in header.tensors:
        raise ConfigError(f"{header.path} has no tensor token_embd.weight")
    own = {key.removeprefix(f"{family}."): value for key, value in header.settings.items()}
    fields = {field: header.need(f"{family}.{key}") for field, key in SIZES.items()}
    (model_type, name), heads = FAMILIES[family], fields["num_attention_heads"]
    if own.get("expert_count"):
        if family == "llama":
            model_type, name = "mixtral", "Mixtral"
        fields |= {
            "num_local_experts": own["expert_count"],
            "num_experts_per_tok": header.need(f"{family}.expert_used_count"),
            "moe_intermediate_size": own.get("expert_feed_forward_length"),
            "norm_topk_prob": True,
        }
    head_size = own.get("attention.key_length") or fields["hidden_size"] // heads
    if own.get("rope.dimension_count", head_size) != head_size:
        raise ConfigError(f"{header.path} rotates only part of each head, which is not supported")
    if own.get("pooling_type", 0) > 0 or not own.get("attention.causal", True):
        raise ConfigError(f"{header.path} holds a model that pools; from GGUF paceline reads only generators")
    return fields | {
        "model_type": model_type,
        "architectures": [f"{name}ForCausalLM"],
        "head_dim": head_size,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_parameters": _rope(header, own) | {"rope_theta": own.get("rope.freq_base", 1e4)},
        "bos_token_id": header.settings.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": end_token_ids(header),
        "quantization_config": {"quant_method": "gguf"},
    }


def _rope(header: Header, own: dict[str, Any]) -> dict[str, Any]:
    if FACTORS in header.tensors:  # Llama 3's divisor for each frequency, which LongRoPE can express
        factors = header.floats(FACTORS)
        plain = {"factor": 1.0, "attention_factor": 1.0}
        return {"rope_type": "longrope", "short_factor": factors, "long_factor": factors} | plain
    scaling = {key.removeprefix("rope.scaling."): own[key] for key in own if key.startswith("rope.scal")}
    if not scaling or scaling.get("type") == "none":
        return {"rope_type": "default"}
    if unknown := scaling.keys() - {*SCALING, "finetuned"}:
        raise ConfigError(f"{header.path} scales RoPE with {min(unknown)}, which is not supported")
    return {"rope_type": "linear"} | {SCALING[key]: value for key, value in scaling.items() if key in SCALING}
