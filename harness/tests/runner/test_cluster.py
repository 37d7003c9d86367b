"""`bench run --ray`, on a real cluster."""

import signal
import subprocess
import sys

import busy_machine
import pytest
from busy_machine import eventually

from paceline_bench.errors import BadInput
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Engine
from paceline_bench.suite_reader import read_suite

pytest.importorskip("ray")
from paceline_bench.runner.cluster import slots_of

# A test whose replies a server with `HOLD` keeps back for as long as that file exists.
HELD = {"workload": {"output_len": 14}}


def bench(cluster, *words):
    command = [sys.executable, busy_machine.__file__, "run", *words, "--ray", cluster.address]
    return subprocess.Popen(cluster.head.command(*command))


@pytest.mark.slow
@pytest.mark.nightly
def test_a_killed_run_leaves_no_server_on_a_node(ray_cluster, unruly, write_suite, tmp_path):
    suite = write_suite({"a": unruly(env={"HOLD": "/"})}, HELD)
    with bench(ray_cluster, suite, "--out", tmp_path / "out") as run:
        eventually(lambda: unruly.starts() or run.poll() is not None)
        run.kill()
    assert (unruly.starts(), run.returncode) == (1, -signal.SIGKILL)
    eventually(lambda: not unruly.alive())


@pytest.mark.slow
@pytest.mark.nightly
def test_a_suite_is_spread_and_resume_repeats_the_case_of_a_lost_node(
    ray_cluster, unruly, write_suite, tmp_path
):
    (hold := tmp_path / "hold").touch()
    engines = {"a": unruly(), "b": unruly(env={"HOLD": str(hold)})}
    suite, out = write_suite(engines, {"name": "x"}, {"name": "y"} | HELD), tmp_path / "out"
    head, worker = ray_cluster.head.address, ray_cluster.worker.address

    def outcome():
        return {row.id: (row.status, row.server.node) for row in read_summary(out).rows}

    with bench(ray_cluster, suite, "--out", out) as run:
        eventually(lambda: len(list(out.glob("records/*.xz"))) == 3 or run.poll() is not None)
        ray_cluster.worker.power_off()
    assert run.returncode == 1
    assert outcome() == {
        "a/x": ("ok", head),
        "b/x": ("ok", head),
        "a/y": ("ok", worker),
        "b/y": ("invalid", worker),
    }
    rows = read_summary(out).rows
    assert f"The node {worker} gave no result" in rows[3].problems[0]
    assert all("still running" in (out / row.server.log).read_text() for row in rows[:3])
    assert worker in (out / "report.html").read_text() and not (out / "ceilings.json").exists()

    # A resumed run that dies before the case is whole again has replaced nothing.
    before, starts = {path: path.read_bytes() for path in out.glob("records/*.xz")}, unruly.starts()
    with bench(ray_cluster, suite, "--out", out, "--resume") as run:
        eventually(lambda: unruly.starts() == starts + 2 or run.poll() is not None)
        run.kill()
    eventually(lambda: not unruly.alive())
    assert {path: path.read_bytes() for path in out.glob("records/*.xz")} == before

    hold.unlink()
    assert bench(ray_cluster, suite, "--out", out, "--resume").wait() == 0
    assert set(outcome().values()) == {("ok", head)}
    assert read_summary(out).rows[:2] == rows[:2]
    assert unruly.alive() == []


@pytest.mark.parametrize(
    ("engine", "expected"),
    [
        ({}, [("b", 8, 1)] * 4 + [("c", 8, 1)]),
        ({"args": {"tensor_parallel_size": 2}}, [("b", 16, 2)] * 2 + [("c", 8, 1)]),
        ({"env": {"CUDA_VISIBLE_DEVICES": 3}}, [("b", 32, 4), ("c", 8, 1)]),
    ],
)
def test_a_nodes_gpus_are_divided_by_the_largest_server(engine, expected):
    resources = {
        "a": {"CPU": 4},
        "b": {"CPU": 32, "GPU": 4},
        "c": {"CPU": 8, "GPU": 1},
        "lost": {"CPU": 8, "GPU": 8},
    }
    nodes = [
        {"NodeID": name, "NodeManagerAddress": name, "Alive": name != "lost", "Resources": has}
        for name, has in resources.items()
    ]
    launches = [Launch("e", Engine(kind="vllm", **settings), "m") for settings in ({}, engine)]
    assert [(slot.address, slot.cpus, slot.gpus) for slot in slots_of(nodes, launches)] == expected


def test_a_running_server_is_refused(wire, write_suite, tmp_path):
    with pytest.raises(BadInput, match="a has a url"):
        run_suite(read_suite(write_suite({"a": wire()})), tmp_path, ray_address="nowhere")
