"""The published runs in results/ open whole, and only a run's own records are read."""

import json
import shutil
from pathlib import Path

import pytest
from answering_server import invoke
from made_runs import MadeRun

import paceline_bench
from paceline_bench.results.records import read_records
from paceline_bench.results.summary import summarize

RESULTS = Path(__file__).parents[3] / "results"
RELEASED = [
    *("cpu-formats", "cpu-peers", "cpu-replicas", "cpu-speculation", "example", "h100-0.6b", "h100-30b"),
    *("h100-8b", "h100-features", "h100-kernels", "h100-offload", "h100-parallel", "h100-quantized"),
]
POOLED = {"request_throughput", "output_throughput", "total_token_throughput", "gpu_utilization"}
"""Release 0.1.0 stored these as the mean over a row's repeats. They are now total over total."""


def assert_holds(found, stored, where):
    if isinstance(stored, dict):
        for key, value in stored.items():
            assert_holds(found[key], value, f"{where}.{key}")
    elif isinstance(stored, list):
        for index, (one, other) in enumerate(zip(found, stored, strict=True)):
            assert_holds(one, other, f"{where}[{index}]")
    else:
        assert found == (pytest.approx(stored) if isinstance(stored, float) else stored), where


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED)
def test_a_published_run_opens_with_every_stored_measurement(name):
    stored = json.loads((RESULTS / name / "summary.json").read_text())
    run = paceline_bench.load(RESULTS / name)
    assert_holds(run.summary.run.model_dump(mode="json"), stored["run"], name)
    assert run.rows.id.tolist() == [row["id"] for row in stored["rows"]]
    assert len(run.requests) == sum(row.get("completed", 0) + row.get("failed", 0) for row in stored["rows"])
    assert len(run.samples) == sum(row.get("questions", 0) for row in stored["rows"])
    assert (run.ratios.ratio > 0).all()

    opened, derived = (
        summary.model_dump(mode="json")["rows"] for summary in (run.summary, summarize(RESULTS / name))
    )
    assert [row["notes"] for row in opened] == [row["notes"] for row in stored["rows"]]
    for found, row in zip(opened + derived, 2 * stored["rows"], strict=True):
        assert len(found["notes"]) == len(row["notes"])
        corrected = POOLED & row.keys() if len(row["repeats"]) > 1 else set()
        assert_holds(found, {key: row[key] for key in row.keys() - corrected - {"notes"}}, row["id"])
        for key in corrected:
            total = sum(repeat[key] * repeat["duration"] for repeat in row["repeats"])
            assert found[key] == pytest.approx(total / row["duration"])


def test_a_rate_that_was_stored_as_a_mean_opens_as_total_over_total():
    row = paceline_bench.load(RESULTS / "h100-offload").rows.set_index("id").loc["offload/fill/concurrency=1"]
    assert row.output_throughput == pytest.approx(row.total_output_tokens / row.duration)
    assert round(row.output_throughput, 1) == 19.1


def test_files_beside_a_runs_records_are_not_read(tmp_path):
    folder = MadeRun(tmp_path / "run").timed("a").write()
    record = next(folder.glob("records/*.0.xz"))
    record.with_name(f"._{record.name}").write_bytes(b"\x00\x05\x16\x07 macOS's metadata")
    shutil.copy(record, record.with_name(f"{record.stem} (1).xz"))
    other = MadeRun(tmp_path / "other", repeats=4).timed("a", tpots=[0.5] * 4).write()
    shutil.copy(next(other.glob("records/*.3.xz")), folder / "records")
    assert len(paceline_bench.load(folder).requests) == 3 * 8
    assert invoke("report", folder).exit_code == 0


def test_the_roofline_shares_of_the_published_runs():
    """FP8 keeps a 16-bit LM head, and a batch of two hundred tokens reads nearly every expert."""
    for name, row, share in (
        ("h100-8b", "paceline/single/concurrency=1", 0.92),
        ("h100-quantized", "paceline-fp8/single/concurrency=1", 0.82),
        ("h100-30b", "paceline/single/concurrency=1", 0.60),
        ("h100-30b", "paceline/chat", 0.70),
    ):
        shares = paceline_bench.load(RESULTS / name).rows.set_index("id").roofline_share
        assert shares[row] == pytest.approx(share, abs=0.005)


def test_servers_that_name_one_checkpoints_format_differently_have_one_precision():
    folder = RESULTS / "h100-gpt-oss"
    assert len({record.info.server.quantization for record in read_records(folder)}) == 3
    assert {row.server.precision for row in summarize(folder).rows} == {"bfloat16 with mxfp4"}
