"""The one rule for whether two rows may be compared. Reports, `bench compare` and history all follow it."""

import math
import re

from paceline_bench.comparisons.measurement import Measurement, base_name
from paceline_bench.results.records import DTYPES, QUALITY_TYPES
from paceline_bench.results.remarks import FRESH_PROMPTS_CACHED, OWN_WEIGHTS, Remark, has_code
from paceline_bench.results.rows import Row
from paceline_bench.suite.workload import Workload
from paceline_bench.table import shortened

MAX_LENGTH_GAP, MAX_LENGTH_GAP_TOKENS = 0.05, 2
"""Mean lengths that differ by more than both of these are unequal work."""
PRECISION_FLAG = re.compile(r"(?:^| )(?:--dtype|--quant[\w-]*|-q)[= ](\S+)")


def why_unusable(side: Measurement) -> Remark | None:
    """Return why a row may be compared with no other, or None."""
    if not side.row.valid:
        return Remark.of(side.row.status, side.row.status)
    if side.failed_fidelity and side.row.type not in QUALITY_TYPES:
        return Remark.of("failed_fidelity", "its engine failed the fidelity test")
    return None


def why_not_comparable(one: Measurement, other: Measurement) -> Remark | None:
    """Return why no ratio and no verdict may be drawn between two rows, or None if they may."""
    if unusable := why_unusable(one) or why_unusable(other):
        return unusable
    if one.row.timed != other.row.timed:
        return Remark.of("timed_differently", "one was timed in process, the other over HTTP")
    differences = [*_other_settings(one, other), *_other_lengths(one, other), *_stray_precision(one, other)]
    differences += _other_acceptance(one, other)
    if has_code(one.row.remarks, FRESH_PROMPTS_CACHED) != has_code(other.row.remarks, FRESH_PROMPTS_CACHED):
        differences.append("one server already had the prompts in its prefix cache")
    return unequal_work(differences) if differences else None


def unequal_work(differences: list[str]) -> Remark:
    return Remark.of("unequal_work", f"not like for like: {'; '.join(differences)}", differences=differences)


def length_gap(one: Measurement, other: Measurement) -> float:
    """Return the relative difference in mean lengths, which could by itself move a ratio that far."""
    return max((abs(math.log(ours / theirs)) for _, ours, theirs in _lengths(one, other)), default=0)


def _other_settings(one: Measurement, other: Measurement) -> list[str]:
    if one.run is other.run and one.row.case == other.row.case:
        return []
    found = [
        f"{key} {shortened(str(value), 80)} against {shortened(str(other.work[key]), 80)}"
        for key, value in one.work.items()
        if other.work.get(key, value) != value
    ]
    return found if _same_model(one, other) else [f"model {one.row.model} against {other.row.model}", *found]


def _same_model(one: Measurement, other: Measurement) -> bool:
    names = {base_name(side.row.model) for side in (one, other)} - {"unknown"}  # as `bench convert` may say
    configs = [config for side in (one, other) if (config := side.run.model_configs.get(side.row.model))]
    shapes = {(config.get("hidden_size"), config.get("num_hidden_layers")) for config in configs}
    return len(names) <= 1 and len(shapes) <= 1


def _lengths(one: Measurement, other: Measurement) -> list[tuple[str, float, float]]:
    if one.row.type == "capacity":  # Each search ends at a rate of its own, with another number of requests.
        return []
    others = other.row.mean_lengths
    pairs = ((what, ours, others.get(what)) for what, ours in one.row.mean_lengths.items())
    return [(what, ours, theirs) for what, ours, theirs in pairs if ours and theirs and min(ours, theirs) > 0]


def _speed_chose_its_requests(side: Measurement) -> bool:
    """Return whether its speed chose how far it got through a stream of requests with forced lengths."""
    keys = {key: side.work.get(key) for key in ("dataset", "ignore_eos", "json_schema")}
    return bool(side.work.get("duration_s")) and Workload.model_construct(**keys).forces_length


def _other_lengths(one: Measurement, other: Measurement) -> list[str]:
    if _speed_chose_its_requests(one) and _speed_chose_its_requests(other):
        return []  # The gap still widens the ratio's interval.
    return [
        f"{ours:.5g} {what} tokens a request against {theirs:.5g}"
        for what, ours, theirs in _lengths(one, other)
        if abs(ours - theirs) > max(MAX_LENGTH_GAP_TOKENS, MAX_LENGTH_GAP * max(ours, theirs))
    ]


def _other_acceptance(one: Measurement, other: Measurement) -> list[str]:
    """Synthetic acceptance sets a server's speed, so it compares only with an equal one or with no drafts."""
    if one.row.server.synthetic_acceptance_length == other.row.server.synthetic_acceptance_length:
        return []
    sides = [
        side.row.server.acceptance_label or "real acceptance"
        for side in (one, other)
        if side.row.server.acceptance_label or side.row.server.speculates or side.value("drafts")
    ]
    return [" against ".join(sides)] if len(sides) == 2 else []


def _stray_precision(one: Measurement, other: Measurement) -> list[str]:
    """Find a difference in precision that nobody asked for. One that was asked for stands in the label."""
    ours, theirs = one.row.server, other.row.server
    if not (ours.dtype and theirs.dtype) or asked_precision(one.row) != asked_precision(other.row):
        return []
    # Both load one GGUF file. llama.cpp gives its type as the dtype, and paceline that of the activations.
    if has_code(one.row.remarks, OWN_WEIGHTS) and [ours.quantization, theirs.quantization].count("gguf") == 1:
        return []
    # Servers name one checkpoint's quantisation in different ways, or not at all.
    from_checkpoint = "quantization_config" in one.run.model_configs.get(one.row.model, {})
    same_quantization = from_checkpoint or bool(ours.quantization) == bool(theirs.quantization)
    if ours.standard_dtype == theirs.standard_dtype and same_quantization:
        return []
    return [f"{ours.precision} against {theirs.precision}, which the suite did not ask for"]


def asked_precision(row: Row) -> set[str]:
    """Return whatever in a server's launch chooses its precision: settings, its own weights, or its URL."""
    server = row.server
    settings = [server.work_settings.get(key) for key in ("dtype", "quantization")]
    flags = PRECISION_FLAG.findall(" ".join(server.command or []))
    weights = [remark.text for remark in row.remarks if remark.code == OWN_WEIGHTS]
    asked = {str(each).lower() for each in (*settings, *flags, *weights, server.url) if each}
    return {DTYPES.get(each, each) for each in asked} - {"auto", "none"}
