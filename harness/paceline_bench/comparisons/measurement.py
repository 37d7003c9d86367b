"""One side of a comparison: a row, with what its run knows about it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, geometric_mean
from typing import Any

from pydantic import TypeAdapter, ValidationError

from paceline_bench.results.headlines import value_of
from paceline_bench.results.remarks import KERNEL_COMPILED, MACHINE_BUSY, Remark
from paceline_bench.results.rows import Provenance, Row, Summary
from paceline_bench.suite.schema import Test
from paceline_bench.suite.workload import SWEPT_LENGTHS

AXES = ("qps", "concurrency", "batch_size", *SWEPT_LENGTHS)
NOT_WORK = {
    *("name", "engines", "model", "headline", "metric", "limits", "slo"),
    *("timeout_s", "warmup", "client_processes", "iterations", "concurrency", "sample_server_s"),
    *("path", "include_path", "data_files", "text_file"),
}
"""The keys of a test that do not say what a server is asked to do, or that a row states by itself.

Any other key counts as work. A file is known by the digest of its contents, not by its path.
"""
VLLM_LOAD_KEYS = ("num_prompts", "burstiness", "ramp_up_")
SLO_METRICS = {"request_goodput", "slo_attainment", "capacity_qps", "capacity_sessions"}
TESTS: TypeAdapter[Test] = TypeAdapter(Test)


@dataclass(eq=False)
class Measurement:
    row: Row
    run: Provenance
    failed_fidelity: bool = False
    """Its engine gave wrong answers for its model, in the same run."""

    def value(self, metric: str) -> float | None:
        return value_of(self.row.metrics, metric)

    def samples(self, metric: str) -> list[float]:
        """Return one value of the metric for each start of the server, or none if a pass lacks it.

        Passes against one start are not independent: they share its memory layout, its compiled kernels
        and its moment. A server that is given by URL has no starts, so each pass is a sample.
        """
        by_start: dict[object, list[float]] = defaultdict(list)
        for index, repeat in enumerate(self.row.repeats or [self.row.metrics]):
            # Release 0.1.0 did not number the starts, but passes of one start share its time to ready.
            start = repeat.get("start", repeat.get("ready_s"))
            if (value := value_of(repeat, metric)) is None or value < 0:
                return []
            by_start[f"pass {index}" if start is None else start].append(value)
        return [geometric_mean(values) if all(values) else fmean(values) for values in by_start.values()]

    @property
    def disturbance(self) -> Remark | None:
        """The note that says that something other than its work slowed the server down."""
        return next((each for each in self.row.remarks if each.code in (MACHINE_BUSY, KERNEL_COMPILED)), None)

    @cached_property
    def work(self) -> dict[str, Any]:
        """The settings that decide what the server was asked to do. A converted result has only a few."""
        row, suite = self.row, self.run.suite
        work: dict[str, Any] = {}
        if test := self.run.stored_test(row.test_name):
            with suppress(ValidationError):  # Fill in the defaults of keys that are newer than the run.
                test = TESTS.validate_python(test).model_dump(mode="json")
            settings = test | test.get("workload", {})
            work = {key: value for key, value in settings.items() if key not in {*NOT_WORK, "workload"}}
            work |= {key: suite.get(key) for key in ("seed", "tokenizer") if work.get(key) is None}
            work["tokenizer"] = base_name(work["tokenizer"] or "") or None
        else:  # A result that was converted from vLLM's states these in its row.
            work = {key: value for key, value in row.metrics.items() if key.startswith(VLLM_LOAD_KEYS)}
        if digest := self.run.data_digests.get(row.test_name):
            work["data"] = digest
        if SLO_METRICS & set(row.headline):
            work["slo"] = row.slo
        if "cost_per_million_tokens" in row.headline:
            work["price_per_hour"] = row.price_per_hour
        return work | {key: row.swept[key] for key in AXES if key in row.swept} | {"endpoint": row.endpoint}

    @property
    def machine(self) -> tuple[object, ...]:
        """What tells its machine from another. A new kernel or driver leaves it the same machine."""
        hardware = self.run.hardware
        # Like machines report slightly different sizes.
        memory = round(math.log2(max(hardware.memory_gib, 1)))
        return hardware.cpu, hardware.cores, memory, tuple(gpu.name for gpu in hardware.gpus)


def base_name(model: str) -> str:
    """Return a model's name without its folder or owner, which differ from machine to machine."""
    return model.rstrip("/").rpartition("/")[2]


def failed_fidelity(rows: list[Row]) -> set[tuple[str, str]]:
    """Return each engine and model that failed the fidelity test, other than by a fault of the harness."""
    failed = (row for row in rows if row.type == "fidelity" and not row.valid)
    return {(row.engine, row.model) for row in failed if row.metrics.keys() & {"mean_error", "unanswered"}}


def measurements(summary: Summary) -> list[Measurement]:
    wrong = failed_fidelity(summary.rows)
    return [Measurement(row, summary.run, (row.engine, row.model) in wrong) for row in summary.rows]


def rivals_by_case(sides: Iterable[Measurement]) -> list[list[Measurement]]:
    """Group the measurements that were sent the same requests."""
    cases = defaultdict(list)
    for side in sides:
        cases[side.row.case].append(side)
    return list(cases.values())
