"""`bench profile` and `bench kernels`."""

import gzip
import json
from pathlib import Path

import pytest
import torch
from answering_server import invoke

import paceline_bench
from paceline_bench.errors import BadInput
from paceline_bench.kernels import gemm_cases, measure
from paceline_bench.kernels.trace import StepBreakdown, break_down_trace
from paceline_bench.results.ceilings import Ceilings

CASE = "linear/qwen3-0.6b output, 1 rows"


def event(name, start, end, category="kernel"):
    return {"name": name, "cat": category, "ts": start, "dur": end - start}


def test_overlapping_kernels_are_charged_once_and_only_idle_time_is_a_gap(tmp_path):
    events = [
        each
        for at in (1000, 1200)
        for each in (
            event("attention", at + 90, at + 150),  # launched early, it waits for the gemm
            event("gemm", at, at + 100),
            event("copy", at + 40, at + 50, "gpu_memcpy"),  # on another stream
            event("gemm", at + 160, at + 200),
            event("cudaEventSynchronize", at + 30, at + 200, "cuda_runtime"),
            event("aten::empty", at - 500, at, "cpu_op"),
        )
    ]
    (path := tmp_path / "trace.json.gz").write_bytes(
        gzip.compress(json.dumps({"traceEvents": events}).encode())
    )
    times, launches = {"gemm": 140, "attention": 50, "copy": 0}, {"gemm": 2, "attention": 1, "copy": 1}
    assert break_down_trace(path) == StepBreakdown(2, 200, times, launches, gaps_us=10, host_us=30)
    lines = [line.split() for line in invoke("profile", path, "--steps", 4).output.splitlines()]
    assert ["gemm", "1.0", "70.0", "70.0%"] in lines


@pytest.mark.parametrize(
    ("name", "events", "said"),
    [
        ("t.json", [{"cat": "kernel"}], "is not a Chrome trace"),
        ("t.json.gz", [], "is not a Chrome trace"),
        ("t.json", [event("a", 5, 5)], "holds no GPU work"),
        ("t.json", [event("a", 0, 5)], "give --steps"),
    ],
)
def test_a_trace_that_cannot_be_split_is_named(tmp_path, name, events, said):
    (tmp_path / name).write_text(json.dumps({"traceEvents": events}))
    with pytest.raises(BadInput, match=f"{name}.*{said}"):
        break_down_trace(tmp_path / name)


@pytest.fixture
def time_case(tmp_path, monkeypatch):
    """One copy of the weights, on a CPU of known ceilings."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(gemm_cases, "COLD_BYTES", 1)
    monkeypatch.setattr(measure, "measure_ceilings", lambda device: Ceilings("made up", 1e10, 1e11, 4))
    return lambda select=CASE: invoke("kernels", "--select", select, "--out", tmp_path)


def test_a_case_is_stored_and_reported(time_case, tmp_path):
    assert time_case().exit_code == 0
    rows = paceline_bench.load(tmp_path).rows
    assert (
        rows.engine.tolist() == [gemm_cases.OURS, gemm_cases.REFERENCE, gemm_cases.BARE_GEMM]
        and rows.valid.all()
    )
    least_us = 2 * 1024 * 2048 / 1e10 * 1e6
    assert rows.roofline_share.tolist() == pytest.approx((least_us / rows.time_us).tolist())
    assert CASE in (tmp_path / "report.html").read_text()
    for select, said in (("(", "not a regular expression"), ("$^", "no case")):
        with pytest.raises(BadInput, match=said):
            time_case(select)


def test_a_second_run_keeps_the_first(time_case, tmp_path):
    time_case()
    first = (tmp_path / "summary.json").read_bytes()
    assert time_case().exit_code == 0
    assert (tmp_path / ".earlier/1/summary.json").read_bytes() == first
    assert len(paceline_bench.load(tmp_path / ".earlier/1").rows) == 3


def test_a_users_file_is_not_overwritten(time_case, tmp_path):
    (tmp_path / "report.md").write_text("my notes")
    with pytest.raises(BadInput, match=r"report\.md"):
        time_case()
    assert (tmp_path / "report.md").read_text() == "my notes"


def test_a_stored_run_opens_under_its_implementations_earlier_names():
    rows = paceline_bench.load(Path(__file__).parents[3] / "results/h100-kernels").rows
    assert {"paceline", "twin", "BLAS, product alone"} <= set(rows.engine)
    assert rows.valid.all() and (rows.time_us > 0).all()


def test_a_wrong_kernel_is_invalid_and_not_ranked(time_case, tmp_path, monkeypatch):
    sound = gemm_cases.linear_cpu
    monkeypatch.setattr(gemm_cases, "linear_cpu", lambda *operands: 1.1 * sound(*operands))
    result, run = time_case(), paceline_bench.load(tmp_path)
    assert result.exit_code == 1 and "wrong result" in result.output
    assert run.rows.problems.tolist() == ["Its result differs from the reference's by 10.0%.", "", ""]
    assert gemm_cases.OURS not in {*run.ratios.engine, *run.ratios.against}
