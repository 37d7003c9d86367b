"""How many bytes a server spends on each weight and on each element of its KV cache."""

import re
from typing import Any, NamedTuple

from paceline_bench.results.records import ServerFacts

KV_CACHE_BITS = re.compile(
    r"(?:cache[-_]d?type(?:-[kv])?|-ct[kv])[= ](?:fp|int|i?q)(\d)(?!\d)", re.IGNORECASE
)
"""Finds the bits of a quantised KV cache in the flags or variables of vLLM, SGLang, llama.cpp and Ollama."""
GGUF_TYPE = re.compile(r"(?<![a-z])i?q(\d)_", re.IGNORECASE)
FOUR_BIT_METHODS = ("awq", "gptq", "bitsandbytes")
"""These are taken as 4-bit where nothing states their width."""


class ElementSizes(NamedTuple):
    """In bytes."""

    attention: float
    mlp: float
    lm_head: float
    kv_cache: float


def element_sizes(server: ServerFacts, config: dict[str, Any]) -> ElementSizes | None:
    """Return None if the weights are quantised to a width that neither the server nor the config states."""
    stored_dtype = config.get("dtype") or config.get("torch_dtype")
    activation = _dtype_size(server.dtype or stored_dtype)
    unquantised = min(_dtype_size(stored_dtype), activation)  # Widening a checkpoint is avoidable work.
    launch = " ".join([*(server.command or []), *map("=".join, server.env.items())])
    kv_bits = KV_CACHE_BITS.search(launch)
    kv_cache = int(kv_bits[1]) / 8 if kv_bits else activation

    settings = config.get("quantization_config") or {}
    gguf_dtype = server.dtype if GGUF_TYPE.match(server.dtype or "") else None
    method = str(server.quantization or gguf_dtype or settings.get("quant_method") or "").lower()
    if not method:
        return ElementSizes(attention=unquantised, mlp=unquantised, lm_head=unquantised, kv_cache=kv_cache)
    is_gguf = method == "gguf" or bool(GGUF_TYPE.match(method))
    # A group of compressed-tensors states the bits of its activations too, ahead of its weights'.
    of_weights = [group.get("weights") for group in (settings.get("config_groups") or {}).values()]
    bits = re.search(r"'(?:num_)?bits': (\d+)", str(of_weights or settings)) or re.search(r"(\d+)", method)
    bits = bits or (GGUF_TYPE.search(launch) if is_gguf else None)
    if not bits and not method.startswith(FOUR_BIT_METHODS):
        return None
    quantised = (int(bits[1]) if bits else 4) / 8

    excluded = settings.get("modules_to_not_convert") or settings.get("ignore") or []
    keeps_attention = any("self_attn" in name and "vis" not in name for name in excluded)
    our_cpu_int8 = (server.kind, server.device, method) == ("paceline", "cpu", "int8")
    quantises_head = is_gguf or our_cpu_int8 or settings.get("lm_head") is True
    return ElementSizes(
        attention=unquantised if keeps_attention else quantised,
        mlp=quantised,
        lm_head=quantised if quantises_head else unquantised,
        kv_cache=kv_cache,
    )


def _dtype_size(dtype: object) -> int:
    return 4 if str(dtype).endswith(("32", "float")) else 2
