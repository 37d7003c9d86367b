"""After any fault, a run's finished passes survive, `--resume` completes it, and no server is left."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from busy_machine import ROUNDS, eventually

from paceline_bench.engines import probes
from paceline_bench.results.records import read_record, record_path
from paceline_bench.results.remarks import KERNEL_COMPILED, has_code
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import read_suite

pytestmark = pytest.mark.slow

REQUESTS = 3
LENGTHS = {"x": 5, "y": 9}
FAULT_POINTS = [
    # The process or file at which the fault comes, how many matches it skips, and the passes stored by then.
    (".xz", 1, 1),
    ("supervisor", 0, 0),
    ("run.json", 0, 0),
    ("client.worker", 0, 0),
    (".xz", 0, 0),
    (".xz", 3, 3),
    ("summary.json", 0, 4),
    ("report.html", 0, 4),
]
TESTED_POINTS = FAULT_POINTS[: 2 if ROUNDS == 1 else None]


@pytest.fixture
def suite(unruly, write_suite):
    tests = [
        {"name": name, "timeout_s": 3, "workload": {"num_prompts": REQUESTS, "output_len": length}}
        for name, length in LENGTHS.items()
    ]
    # One start serves every pass, so that a fault can be placed at any request of the run.
    return write_suite({"a": unruly()}, *tests, repeats=2, order="grouped")


def finished_records(out):
    return {p: p.read_bytes() for p in out.glob("records/*.xz") if not read_record(p).info.server_failed}


def assert_resumes(suite, out, unruly):
    eventually(lambda: not unruly.alive())
    before = finished_records(out)
    rows = run_suite(read_suite(suite), out, resume=True).rows
    assert [(row.status, row.metrics["completed"], row.metrics["total_output_tokens"]) for row in rows] == [
        ("ok", 2 * REQUESTS, 2 * REQUESTS * length) for length in LENGTHS.values()
    ]
    assert before.items() <= finished_records(out).items()
    assert not unruly.alive()


def bench_with_fault(fault, point, share, suite, out):
    script = Path(__file__).parents[1] / "faulty_bench.py"
    return [sys.executable, script, fault, *map(str, (*point[:2], share)), "run", suite, "--out", out]


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize(
    ("fault", "message", "survivors"),
    [
        ("killed", "The server exited with status 137", 3),
        ("stalls", "The server stopped answering", 3),
        ("never-ready", "was not ready within 3 s", 0),
        ("floods", None, 4),
    ],
)
def test_a_server_that_fails(suite, unruly, tmp_path, monkeypatch, fault, message, survivors, seed):
    out, at = tmp_path / "out", random.Random(seed).randrange(4 * REQUESTS)
    (tmp_path / "fault").write_text(json.dumps([fault, at]))
    monkeypatch.setenv("FAULT", str(tmp_path / "fault"))
    with monkeypatch.context() as patch:
        if fault == "never-ready":
            patch.setattr(probes, "LAUNCH_TIMEOUT_S", 3)
        rows = run_suite(read_suite(suite), out).rows
    assert (len(finished_records(out)), unruly.alive()) == (survivors, [])
    affected = rows[at // (2 * REQUESTS)]
    assert (
        (message in affected.problems[0] and f"struck by {fault}" in affected.problems[0])
        if message
        else affected.valid
    )
    assert max(log.stat().st_size for log in out.glob("logs/*")) <= 32 << 20
    assert_resumes(suite, out, unruly)


@pytest.mark.parametrize("fault", ["compiles", "compiles-silently"])
def test_only_the_pass_in_which_a_server_compiled_says_so(unruly, run_rows, tmp_path, monkeypatch, fault):
    (tmp_path / "fault").write_text(json.dumps([fault, 1]))
    monkeypatch.setenv("FAULT", str(tmp_path / "fault"))
    rows = run_rows({"a": unruly(kind="vllm")}, *({"name": name} for name in "xyz"))
    assert [has_code(row.remarks, KERNEL_COMPILED) for row in rows] == [False, True, False]


@pytest.mark.parametrize("seed", range(ROUNDS))
@pytest.mark.parametrize("point", TESTED_POINTS, ids=str)
def test_the_harness_is_killed(suite, unruly, tmp_path, point, seed):
    out, share = tmp_path / "out", random.Random(f"{point} {seed}").random()
    # Its output ends only once the load client's processes have gone too.
    ended = subprocess.run(
        bench_with_fault("killed", point, share, suite, out), capture_output=True, text=True
    )
    assert ended.returncode == -signal.SIGKILL and "Traceback" not in ended.stderr, ended.stderr
    assert len(finished_records(out)) >= point[2]
    assert_resumes(suite, out, unruly)


@pytest.mark.parametrize("point", TESTED_POINTS, ids=str)
def test_the_disk_fills(suite, unruly, tmp_path, point):
    (disk := tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=2m small disk"
    if not shutil.which("unshare") or subprocess.run([*private, mount], cwd=tmp_path).returncode:
        pytest.skip("this machine gives no private mount")
    script = f'{mount} && "$@"; status=$?; cp -a disk/out out; exit $status'
    command = [*private, script, "sh", *bench_with_fault("full", point, 0, suite, "disk/out")]
    env = os.environ | {"TMPDIR": str(disk)}
    ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert ended.returncode == 2 and "Traceback" not in ended.stderr, ended.stderr
    assert "No space left on device: 'disk/out/" in ended.stderr
    assert ("--resume" in ended.stderr) == (point[0] != "run.json")
    assert (len(finished_records(tmp_path / "out")), list(tmp_path.rglob("*.partial"))) == (point[2], [])
    assert_resumes(suite, tmp_path / "out", unruly)


def test_a_record_that_a_power_cut_emptied_is_measured_again(wire, write_suite, tmp_path):
    suite = read_suite(write_suite({"a": wire()}))
    run_suite(suite, tmp_path)
    record_path(tmp_path, "a/test", 0).write_bytes(b"")
    assert run_suite(suite, tmp_path, resume=True).rows[0].valid


def test_an_earlier_runs_records_are_not_adopted_after_a_failure_in_moving_them(
    wire, write_suite, tmp_path, monkeypatch
):
    server, rename = wire(), Path.rename
    suite = read_suite(write_suite({"a": server}))
    run_suite(suite, tmp_path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Path, "rename", lambda path, to: 1 / 0 if path.suffix == ".xz" else rename(path, to))
        run_suite(suite, tmp_path)
    run_suite(suite, tmp_path)
    assert len(server.timed) == 2
