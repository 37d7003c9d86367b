"""Fingerprint all that decides a KV cache block's contents. Only instances that agree may exchange blocks."""

import json
from hashlib import sha256

import torch

from paceline.config import EngineConfig
from paceline.version import __version__
from paceline.weights.loader import stored_tensors
from paceline.weights.model_config import read_config_dict

ENGINE_SETTINGS = ("model_impl", "quantization", "kv_cache_dtype", "speculative_config", "speculation")
SAMPLE_BYTES = 1 << 16


def kv_cache_fingerprint(config: EngineConfig, context: int) -> dict[str, str]:
    """Return a hash for each thing that must agree, so that a mismatch can be reported by name."""
    fields = {name: value for name, value in read_config_dict(config).items() if not name.startswith("_")}
    parts = {
        "version": __version__,
        "config": fields,
        "weights": (config.seed or 0) if config.load_format == "dummy" else _hash_weights(config),
        "max_model_len": "long_factor" in str(fields) and context,  # only LongRoPE's angles depend on it
        # On a CPU, `auto` computes in float32 too, but rounds such a checkpoint to 16 bits.
        "the weights' dtype": "float32" in (fields.get("dtype"), fields.get("torch_dtype")) and config.dtype,
        **{name: getattr(config, name) for name in ENGINE_SETTINGS},
    }
    return {
        name: sha256(json.dumps(part, sort_keys=True, default=str).encode()).hexdigest()
        for name, part in parts.items()
    }


def _hash_weights(config: EngineConfig) -> str:
    """Hash the start of every tensor. That tells two fine-tunes apart without reading all their weights."""
    digest = sha256()
    for name, tensor in sorted(stored_tensors(config).items()):
        digest.update(name.encode() + tensor().flatten().view(torch.uint8)[:SAMPLE_BYTES].numpy().tobytes())
    return digest.hexdigest()
