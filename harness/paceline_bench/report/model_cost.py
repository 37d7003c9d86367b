"""The least that a model must read and compute, from its config.json."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np


@dataclass(frozen=True)
class ModelCost:
    """Counts of numbers, not bytes. A mixture of experts counts only the experts of one token."""

    layer_weights: int
    head_weights: int
    layers: int
    windowed_layers: int
    window: int
    cache_width: int  # numbers cached for a token in one layer
    attention_width: int  # multiply-adds for one query and one key in one layer

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        """Raises KeyError for a family whose config does not use the names of Llama's."""
        c = {key: value for key, value in config.get("text_config", config).items() if value is not None}
        hidden, layers, heads = c["hidden_size"], c["num_hidden_layers"], c["num_attention_heads"]
        if "kv_lora_rank" in c:
            latent, rope, plain, value = (
                c[key] for key in ("kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim")
            )
            query, cache_width = heads * (plain + rope), latent + rope
            attention = c["q_lora_rank"] * (hidden + query) if "q_lora_rank" in c else hidden * query
            attention += hidden * cache_width + latent * heads * (plain + value) + heads * value * hidden
            attention_width = query + heads * value
        else:
            head_dim = c.get("head_dim", hidden // heads)
            cache_width = 2 * c.get("num_key_value_heads", heads) * head_dim
            attention_width = 2 * heads * head_dim
            attention = hidden * (attention_width + cache_width)
        window = c.get("sliding_window", 0) if c.get("use_sliding_window", True) else 0
        if "layer_types" in c:
            windowed = c["layer_types"].count("sliding_attention")
        else:
            windowed = layers - layers // c.get("sliding_window_pattern", layers + 1)
        weights = layers * attention + hidden * _feed_forward_width(c)
        head = hidden * c["vocab_size"]
        return cls(weights, head, layers, windowed if window else 0, window, cache_width, attention_width)

    def keys_seen(self, length: np.ndarray) -> np.ndarray:
        """The keys that the first `length` tokens attend to, summed over tokens and layers."""
        inside = np.minimum(length, self.window)
        windowed = inside * (inside + 1) / 2 + (length - inside) * self.window
        whole = length * (length + 1) / 2
        return (self.layers - self.windowed_layers) * whole + self.windowed_layers * windowed


def _feed_forward_width(c: dict[str, Any]) -> int:
    """The weights that one token meets in all feed-forward layers, over the hidden size."""
    layers, dense = c["num_hidden_layers"], c["intermediate_size"]
    gated = c.get("hidden_act", c.get("hidden_activation")) not in ("gelu", "gelu_new", "relu", "relu2")
    matrices = 3 if gated else 2
    if "num_experts_per_tok" not in c:
        return matrices * layers * dense
    experts = c["num_experts_per_tok"] + c.get("n_shared_experts", int(c.get("model_type") == "llama4_text"))
    sparse = experts * c.get("moe_intermediate_size", dense) + c.get("shared_expert_intermediate_size", 0)
    dense_layers = c.get("first_k_dense_replace", 0) + len(c.get("mlp_only_layers", []))
    return matrices * (dense_layers * dense + (layers - dense_layers) * sparse)
