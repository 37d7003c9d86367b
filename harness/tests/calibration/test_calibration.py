"""The client against the server of known timing. `bench calibrate` holds the tight limits."""

import time

import numpy as np
import pytest
from answering_server import invoke
from busy_machine import best_of_three

from paceline_bench.calibration import checks
from paceline_bench.calibration.bare import bare_ttft_ms
from paceline_bench.calibration.rig import COMMAND, rig
from paceline_bench.client.pool import ClientPool
from paceline_bench.errors import BadInput
from paceline_bench.runner import timed

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pool():
    with ClientPool() as pool:
        yield pool


@pytest.mark.parametrize("quirk", checks.QUIRKS)
@best_of_three
def test_each_quirk_is_read_as_the_server_saw_it(pool, patience, quirk):
    reading = checks.read_quirk(pool, quirk)
    assert checks.misreadings(quirk, reading, slack_ms=30) == []
    reading.truth["output_tokens"] += 1
    assert "output tokens" in checks.misreadings(quirk, reading, slack_ms=30)[0]


@best_of_three
def test_the_client_keeps_a_schedule(pool):
    with rig(pool, ttft_ms=0, itl_ms=0) as mock:
        arrivals = mock.measure(2000, 2, qps=200, burstiness="inf").truth["arrivals_s"]
        assert arrivals[-1] == pytest.approx(10, rel=0.02)
        lag = np.array(arrivals) - np.arange(2000) / 200
        assert abs(np.median(lag[-500:]) - np.median(lag[:500])) < 0.05


def test_the_client_says_when_it_cannot_and_then_spreads(pool, monkeypatch):
    with rig(pool, ttft_ms=0, itl_ms=0) as mock:
        row = mock.measure(3000, 2, qps=1e6).row
        assert "limited by the client" in row.problems[0]
        assert row.metrics["target_qps"] == pytest.approx(1e6)
        assert row.metrics["achieved_qps"] < 1e5
        began = time.monotonic()
        assert 0 < bare_ttft_ms(mock.running.server.url, 4, 2) < 1000 * (time.monotonic() - began)

        monkeypatch.setattr(timed, "usable_cores", lambda: 2)
        monkeypatch.setattr("paceline_bench.runner.sender.usable_cores", lambda: 2)
        monkeypatch.setattr(timed, "BUSY_CLIENT", 0)
        spread = mock.measure(3000, 2, qps=1e6, client_processes=None)
        assert (spread.record.info.client.processes, spread.truth["distinct_prompts"]) == (2, 6000)


@pytest.mark.nightly
@best_of_three
def test_capacity_finds_the_limit_of_a_server_with_slots(run_rows, patience):
    flags = {"slots": 8, "ttft_ms": 100, "itl_ms": 20}
    test = {"type": "capacity", "slo": {"ttft_ms": 250}, "burstiness": "inf", "start_qps": 12, "probe_s": 2}
    (row,) = run_rows({"mock": {"kind": "openai", "command": COMMAND, "args": flags}}, test)
    assert row.metrics["capacity_qps"] == pytest.approx(8 / (0.1 + 7 * 0.02), rel=0.1)


@pytest.mark.nightly
@best_of_three
def test_a_server_with_slots_has_that_capacity_in_sessions_and_its_steady_rate(run_rows, patience):
    flags = {"slots": 6, "ttft_ms": 100, "itl_ms": 10}
    workload = {"output_len": 31}
    search = {
        "type": "capacity",
        "unit": "sessions",
        "start_sessions": 4,
        "probe_s": 3,
        "slo": {"ttft_ms": 135},
    }
    tests = (search, {"name": "closed", "concurrency": 12}, {"name": "overloaded", "qps": 30})
    capacity, *steady = run_rows(
        {"mock": {"kind": "openai", "command": COMMAND, "args": flags}},
        *(test | {"workload": workload} | ({} if test is search else {"duration_s": 4}) for test in tests),
    )
    assert capacity.metrics["capacity_sessions"] == 6
    assert [row.metrics["output_throughput"] for row in steady] == pytest.approx([6 * 31 / 0.4] * 2, rel=0.05)


def test_calibrate_replaces_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(checks, "all_checks", lambda: [checks.Check("quick", True, "", "")])
    path = tmp_path / "figures.json"
    assert invoke("calibrate", "--out", path).exit_code == 0
    stored = path.read_text()
    with pytest.raises(BadInput, match="already exists"):
        invoke("calibrate", "--out", path)
    assert path.read_text() == stored
