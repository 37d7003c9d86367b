"""The roofline share of a row: the least time that its machine allows for the work, over the time taken."""

from functools import partial

import numpy as np

from paceline_bench.report.element_sizes import ElementSizes, element_sizes
from paceline_bench.report.model_cost import ModelCost
from paceline_bench.results.ceilings import Ceilings, StoredCeilings, device_of
from paceline_bench.results.records import Record
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.rows import Provenance

CEILINGS_READ_LOW = "The machine was busy, or a row passed its measured ceilings, so the true share is lower."


def roofline_share(passes: list[Record], run: Provenance, stored: StoredCeilings) -> float | None:
    """Return the share of one cell, or None unless its device was measured and its model is understood."""
    least = taken = 0.0
    for record in passes:
        info, requests = record.info, record.requests
        if "roofline_share" in info.measured:  # A kernel's microbenchmark stores its own.
            return info.measured["roofline_share"]
        if info.measured.get("accepted_tokens"):  # With speculation, the number of steps is unknown.
            return None
        # The bounds take a request for one sequence.
        if requests is not None and (requests.choices > 1).any():
            return None
        device, config = device_of(info.server, run), run.model_configs.get(info.cell.model, {})
        if device not in stored.devices or requests is None or not requests.ok.any():
            continue
        try:
            cost = ModelCost.from_config(config)
        except (KeyError, TypeError):
            return None
        if not (sizes := element_sizes(info.server, config)):
            return None
        fresh = not info.client or info.client.cache_policy == "fresh"
        seconds = least_seconds(requests, cost, stored.devices[device], sizes, fresh)
        least += seconds / (max(info.server.gpus, 1) if device == "cuda" else 1)
        taken += busy_seconds(requests)
    return least / taken if taken > 0 else None


def least_seconds(
    requests: Requests, cost: ModelCost, ceilings: Ceilings, sizes: ElementSizes, fresh: bool = True
) -> float:
    """Return the longer of the time to read memory and the time to compute, since the two can overlap."""
    ok = requests.ok
    prompt, output = requests.input_tokens[ok].astype(float), requests.output_tokens[ok].astype(float)
    forwards = np.maximum(output, 1)
    total = prompt + forwards - 1
    # Where prompts repeat and the pass does not say how far, a cache might have had all but the last token.
    is_known = fresh | (requests.reusable_tokens[ok] >= 0)
    reusable = np.where(is_known, np.maximum(requests.cached_tokens, requests.reusable_tokens)[ok], prompt)
    cached = np.clip(reusable, 0, np.maximum(prompt - 1, 0))

    heaviest_chain = partial(_heaviest_chain, requests.sent[ok], requests.end[ok])
    steps = heaviest_chain(forwards)
    step_bytes = (
        cost.attention_weights * sizes.attention
        + cost.mlp_weights_read(batch_tokens=forwards.sum() / steps) * sizes.mlp
        + cost.lm_head_weights * sizes.lm_head * output.any()
    )
    # Requests that overlap might share their cached prefix, and then one reading serves them all.
    own_keys = cost.keys_seen(total - cached) - cost.keys_seen(prompt - cached)
    keys_read = max(own_keys.sum(), heaviest_chain(cost.keys_seen(total) - cost.keys_seen(prompt)))
    kv_bytes = keys_read * cost.kv_width * sizes.kv_cache
    kv_bytes += (forwards - 1).sum() * cost.state_bytes  # Each decode step reads a hybrid's recurrent state.
    read_s = (steps * step_bytes + kv_bytes) / ceilings.bytes_per_s

    def relative_cost(weight_size: float) -> float:
        """An 8-bit GEMM runs faster than the measured one, in proportion to its narrower elements."""
        return 1 / ceilings.matmul_bytes if weight_size <= 1 else 1

    # For all but a prompt's last token, the last layer need only compute keys and values.
    tokens = (total - cached) - (prompt - cached - 1).clip(0) / cost.layers
    mlp_weights = cost.active_weights - cost.attention_weights
    per_token = cost.attention_weights * relative_cost(sizes.attention)
    per_token += mlp_weights * relative_cost(sizes.mlp)
    gemms = tokens.sum() * per_token + output.sum() * cost.lm_head_weights * relative_cost(sizes.lm_head)
    keys = (cost.keys_seen(total) - cost.keys_seen(cached)).sum() * (1 - 1 / cost.layers)
    compute_s = 2 * (gemms + keys * cost.attention_width) / ceilings.flops_per_s
    return float(max(read_s, compute_s))


def busy_seconds(requests: Requests) -> float:
    """Return the time during which any request was in flight."""
    order = np.argsort(requests.sent[requests.ok])
    sent, covered = requests.sent[requests.ok][order], np.maximum.accumulate(requests.end[requests.ok][order])
    return float(covered[-1] - sent[0] - (sent[1:] - covered[:-1]).clip(0).sum())


def _heaviest_chain(sent: np.ndarray, end: np.ndarray, work: np.ndarray) -> float:
    """Return the most work in any chain of requests that never overlapped, and so shared none."""
    order = np.argsort(end)
    # Times are whole microseconds, so a send can equal the end before it, or even its own.
    ended = np.minimum(np.searchsorted(end[order], sent[order], side="right"), np.arange(len(order)))
    best = [0.0]
    for before, amount in zip(ended.tolist(), work[order].tolist(), strict=True):
        best.append(max(best[-1], best[before] + amount))
    return best[-1]
