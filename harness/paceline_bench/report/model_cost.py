"""How much a model must read and compute, from its config.json."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

ATTENTION_LAYER_TYPES = {"full_attention", "sliding_attention", "chunked_attention", "full"}
GATED_DELTANET_FAMILIES = ("qwen3_5", "qwen3_next")  # Prefixes of `model_type`.
# Settings that mean work which `ModelCost` does not count.
UNCOUNTED_SETTINGS = (
    *("hybrid_override_pattern", "layers_block_type", "mamba_d_state", "state_size", "conv_L_cache"),
    *("hidden_size_per_layer_input", "num_kv_shared_layers", "index_topk", "zero_expert_num"),
    *("per_layer_config", "global_head_dim"),
)


@dataclass(frozen=True, kw_only=True)
class ModelCost:
    """A model's sizes, as counts of elements and summed over its layers unless a field says otherwise."""

    attention_weights: int
    dense_mlp_weights: int
    """Of the dense MLPs and the shared experts, which every token uses."""
    weights_per_expert: int = 0
    num_experts: int = 1
    top_k: int = 0
    lm_head_weights: int
    layers: int
    recurrent_layers: int = 0
    """These cache no keys. Their projections count among the `attention_weights`."""
    state_bytes: int = 0
    """One request's recurrent state, which each of its steps reads."""
    windowed_layers: int
    window: int
    kv_width: int
    """Elements cached for one token in one layer."""
    attention_width: int
    """Multiply-adds for one query and one key in one layer."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Raises KeyError for a config that does not use Llama's names, or has other kinds of layer."""
        c = {key: value for key, value in config.get("text_config", config).items() if value is not None}
        hidden, layers, heads = c["hidden_size"], c["num_hidden_layers"], c["num_attention_heads"]
        is_hybrid = c.get("model_type", "").startswith(GATED_DELTANET_FAMILIES)
        known_types = ATTENTION_LAYER_TYPES | ({"linear_attention"} if is_hybrid else set())
        uncounted = [key for key in UNCOUNTED_SETTINGS if c.get(key)]
        uncounted += set(c.get("layer_types", ())) - known_types
        if (config.get("quantization_config") or {}).get("quant_algo") == "MIXED_PRECISION":
            uncounted.append("quantized_layers")
        if uncounted:
            raise KeyError(uncounted[0])
        if "kv_lora_rank" in c:  # MLA
            latent, rope, nope, value = (
                c[key] for key in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
            )
            query, kv_width = heads * (nope + rope), latent + rope
            attention = c["q_lora_rank"] * (hidden + query) if "q_lora_rank" in c else hidden * query
            attention += hidden * kv_width + latent * heads * (nope + value) + heads * value * hidden
            attention_width = query + heads * value
        else:
            head_dim = c.get("head_dim", hidden // heads)
            kv_width = 2 * c.get("num_key_value_heads", heads) * head_dim
            attention_width = 2 * heads * head_dim
            attention = hidden * (attention_width + kv_width)
        recurrent = recurrent_weights = state_bytes = 0
        if is_hybrid:
            attention += hidden * attention_width // 2  # The output gate.
            recurrent, recurrent_weights, state_bytes = _gated_deltanet_sizes(c)
        window = c.get("sliding_window", 0) if c.get("use_sliding_window", True) else 0
        if "layer_types" in c:
            windowed = c["layer_types"].count("sliding_attention")
        else:
            windowed = layers - layers // c.get("sliding_window_pattern", layers + 1)
        return cls(
            attention_weights=(layers - recurrent) * attention + recurrent_weights,
            **_mlp_sizes(c),
            lm_head_weights=hidden * c["vocab_size"],
            layers=layers,
            recurrent_layers=recurrent,
            state_bytes=state_bytes,
            windowed_layers=windowed if window else 0,
            window=window,
            kv_width=kv_width,
            attention_width=attention_width,
        )

    @property
    def active_weights(self) -> int:
        """The weights that one token is multiplied by, without the LM head."""
        return self.attention_weights + self.dense_mlp_weights + self.top_k * self.weights_per_expert

    def mlp_weights_read(self, batch_tokens: float) -> float:
        """Return the MLP weights that one step reads, if its tokens are routed evenly at random."""
        unused_share = (1 - self.top_k / self.num_experts) ** batch_tokens
        return self.dense_mlp_weights + (1 - unused_share) * self.num_experts * self.weights_per_expert

    def keys_seen(self, length: np.ndarray) -> np.ndarray:
        """Return how many keys the first `length` tokens attend to, summed over tokens and layers."""
        inside = np.minimum(length, self.window)
        windowed = inside * (inside + 1) / 2 + (length - inside) * self.window
        whole = length * (length + 1) / 2
        full_layers = self.layers - self.recurrent_layers - self.windowed_layers
        return full_layers * whole + self.windowed_layers * windowed


def _gated_deltanet_sizes(c: dict[str, Any]) -> tuple[int, int, int]:
    """Return the number of Gated DeltaNet layers, their weights, and the bytes of a request's state."""
    if "layer_types" in c:
        layers = c["layer_types"].count("linear_attention")
    else:
        layers = c["num_hidden_layers"] - c["num_hidden_layers"] // c["full_attention_interval"]
    value_heads, key_dim = c["linear_num_value_heads"], c["linear_key_head_dim"]
    keys, values = c["linear_num_key_heads"] * key_dim, value_heads * c["linear_value_head_dim"]
    # Queries and keys; values, the output gate and the output; and two gates for each head.
    weights = c["hidden_size"] * (2 * keys + 3 * values + 2 * value_heads)
    state_element_size = 4 if c.get("mamba_ssm_dtype") == "float32" else 2
    return layers, layers * weights, layers * values * key_dim * state_element_size


def _mlp_sizes(c: dict[str, Any]) -> dict[str, int]:
    """Return the fields of `ModelCost` that describe the MLP and MoE layers."""
    layers, intermediate = c["num_hidden_layers"], c.get("intermediate_size") or c["moe_intermediate_size"]
    gated = c.get("hidden_act", c.get("hidden_activation")) not in ("gelu", "gelu_new", "relu", "relu2")
    per_channel = (3 if gated else 2) * c["hidden_size"]
    if "num_experts_per_tok" not in c:
        return {"dense_mlp_weights": per_channel * layers * intermediate}
    expert = c.get("moe_intermediate_size", intermediate)
    shared_experts = c.get("n_shared_experts", int(c.get("model_type") == "llama4_text"))
    shared = shared_experts * expert + c.get("shared_expert_intermediate_size", 0)
    moe_layers = _count_moe_layers(c)
    dense = (layers - moe_layers) * c.get("intermediate_size_mlp", intermediate)
    return {
        "dense_mlp_weights": per_channel * (dense + moe_layers * shared),
        "weights_per_expert": per_channel * moe_layers * expert,
        "num_experts": c.get("num_experts") or c.get("num_local_experts") or c["n_routed_experts"],
        "top_k": c["num_experts_per_tok"],
    }


def _count_moe_layers(c: dict[str, Any]) -> int:
    step = c.get("interleave_moe_layer_step", c.get("decoder_sparse_step", 1))
    sparse = c.get("moe_layers", range(step - 1, c["num_hidden_layers"], step))
    dense = {*range(c.get("first_k_dense_replace", 0)), *c.get("mlp_only_layers", [])}
    return len(set(sparse) - dense)
