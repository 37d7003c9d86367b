"""Which of a row's figures count a request that was injected among the test's own."""

import numpy as np
import pytest
from made_runs import MadeRun, requests

import paceline_bench
from paceline_bench.results.records import PassInfo, Record, write_record


def test_it_counts_in_the_totals_and_not_in_the_arrival_rate_or_the_slo(tmp_path):
    made, sent = MadeRun(tmp_path, repeats=1), requests(count=5, ttft=0.05, tpot=0.02)  # one each 0.25 s
    sent.injected = np.arange(5) == 1
    sent.first[1] += 0.1
    cell = made.cell("a", "stall", "serving", endpoint="completions", slo={"ttft_ms": 100})
    write_record(tmp_path, Record(PassInfo(cell=cell), sent))
    run = paceline_bench.load(made.write())
    (row,) = run.summary.rows
    assert (row.metrics["completed"], row.num_judged, row.metrics["slo_attainment"]) == (5, 4, 1)
    assert row.metrics["target_qps"] == row.metrics["achieved_qps"] == pytest.approx(4)
    assert run.requests.measured.tolist() == [True, False, True, True, True]
    assert run.requests.query("measured").ttft_ms.max() == pytest.approx(row.metrics["max_ttft_ms"])
