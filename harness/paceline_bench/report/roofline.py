"""The share of the roofline: the least time that a pass could have taken here, over the time it took."""

import re
from typing import Any

import numpy as np

from paceline_bench.report.model_cost import ModelCost
from paceline_bench.results.ceilings import Ceilings, StoredCeilings, device_of
from paceline_bench.results.records import Record, Requests, ServerFacts
from paceline_bench.results.rows import Provenance

READ_LOW = "The machine was busy, or a row passed its measured ceilings, so the true share is lower."
NARROW_CACHE = re.compile(r"(?:cache[-_]d?type(?:-[kv])?|-ct[kv])[= ](?:fp|int|i?q)(\d)(?!\d)", re.IGNORECASE)
"""The bits of a quantised cache, as vLLM, SGLang, llama.cpp and Ollama are told them."""


def share(passes: list[Record], run: Provenance, stored: StoredCeilings) -> float | None:
    """Of one cell. None unless its device was measured and its model's config is understood."""
    least = taken = 0.0
    for record in passes:
        info, requests = record.info, record.requests
        if "roofline_share" in info.measured:  # as a kernel's row has
            return info.measured["roofline_share"]
        if info.measured.get("accepted_tokens"):  # its steps gave more than one token a request
            return None
        device, config = device_of(info.server, run), run.model_configs.get(info.cell.model, {})
        if device not in stored.devices or requests is None or not requests.ok.any():
            continue
        try:
            cost = ModelCost.from_config(config)
        except (KeyError, TypeError):
            return None
        fresh = not info.client or info.client.cache_policy == "fresh"
        seconds = least_seconds(requests, cost, stored.devices[device], _widths(info.server, config), fresh)
        least += seconds / (max(info.server.gpus, 1) if device == "cuda" else 1)
        taken += busy_seconds(requests)
    return least / taken if taken > 0 else None


def least_seconds(
    requests: Requests, cost: ModelCost, ceilings: Ceilings, widths: tuple[float, float], fresh: bool = True
) -> float:
    """Reading and computing can overlap, so the bound is the longer of the two."""
    ok, (weight_bytes, cache_bytes) = requests.ok, widths
    prompt, output = requests.input_tokens[ok].astype(float), requests.output_tokens[ok].astype(float)
    passes = np.maximum(output, 1)
    total = prompt + passes - 1
    # Where prompts repeat, an engine might have had all but the last token in its cache.
    cached = np.clip(requests.cached_tokens[ok] if fresh else prompt, 0, np.maximum(prompt - 1, 0))
    steps = _longest_chain(requests.sent[ok], requests.end[ok], passes)
    read = steps * (cost.layer_weights + cost.head_weights * output.any()) * weight_bytes
    read += (cost.keys_seen(total) - cost.keys_seen(prompt)).sum() * cost.cache_width * cache_bytes
    # The last layer need only give keys and values for a prompt's other tokens.
    needed = (total - cached) - (prompt - cached - 1).clip(0) / cost.layers
    multiplies = needed.sum() * cost.layer_weights + output.sum() * cost.head_weights
    keys = (cost.keys_seen(total) - cost.keys_seen(cached)).sum() * (1 - 1 / cost.layers)
    narrower = ceilings.matmul_bytes if weight_bytes <= 1 else 1  # 8-bit products run that much faster
    compute = 2 * (multiplies / narrower + keys * cost.attention_width) / ceilings.flops_per_s
    return float(max(read / ceilings.bytes_per_s, compute))


def busy_seconds(requests: Requests) -> float:
    """The time during which any request was in flight."""
    order = np.argsort(requests.sent[requests.ok])
    sent, covered = requests.sent[requests.ok][order], np.maximum.accumulate(requests.end[requests.ok][order])
    return float(covered[-1] - sent[0] - (sent[1:] - covered[:-1]).clip(0).sum())


def _longest_chain(sent: np.ndarray, end: np.ndarray, passes: np.ndarray) -> float:
    """The fewest steps possible: requests that never overlapped in time cannot have shared one."""
    order = np.argsort(end)
    # Times are whole microseconds, so a send can equal the end before it, or even its own.
    ended = np.minimum(np.searchsorted(end[order], sent[order], side="right"), np.arange(len(order)))
    best = [0.0]
    for before, count in zip(ended.tolist(), passes[order].tolist(), strict=True):
        best.append(max(best[-1], best[before] + count))
    return best[-1]


def _widths(server: ServerFacts, config: dict[str, Any]) -> tuple[float, float]:
    """Bytes for a weight, and for a cached number. Weights need never be wider than the checkpoint's."""
    stored = config.get("dtype") or config.get("torch_dtype")
    kept, computed = (4 if str(d).endswith(("32", "float")) else 2 for d in (stored, server.dtype or stored))
    narrow = NARROW_CACHE.search(" ".join([*(server.command or []), *map("=".join, server.env.items())]))
    cached = int(narrow[1]) / 8 if narrow else computed
    packed = config.get("quantization_config") or {}
    gguf = server.dtype if re.match(r"i?q\d", server.dtype or "") else None  # as in q8_0
    scheme = str(server.quantization or gguf or packed.get("quant_method") or "")
    if not scheme:
        return min(kept, computed), cached
    bits = re.search(r"'(?:num_)?bits': (\d+)", str(packed)) or re.search(r"(\d+)", scheme)
    return (int(bits[1]) if bits else 4) / 8, cached
