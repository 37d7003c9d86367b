"""Launched servers: reuse, failure, and that none outlives the run."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from types import SimpleNamespace

import busy_machine
import psutil
import pytest
from busy_machine import eventually, heed_ctrl_c

from paceline_bench.checkpoints.locate import write_if_random
from paceline_bench.checkpoints.shapes import SHAPES
from paceline_bench.engines import monitor, process
from paceline_bench.engines.command import build_command
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.cells import expand
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import read_suite

pytestmark = pytest.mark.slow


def test_every_process_is_gone_before_the_next_server_whatever_went_wrong(unruly, run_rows, tmp_path):
    engines = {
        "fails": unruly("fails"),
        "slow": unruly("never-ready", ready_timeout_s=4),
        "crashes": unruly(),
    }
    tests = [{"name": "before"}, {"name": "fatal", "workload": {"output_len": 13}}, {"name": "after"}]
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as bystander:
        rows = {row.id: row for row in run_rows(engines, *tests)}
        assert bystander.poll() is None
        bystander.communicate(b"\n")
    assert (unruly.starts(), unruly.alive()) == (4, [])
    assert all("still running: []" in log.read_text() for log in (tmp_path / "out" / "logs").iterdir())
    assert [name for name, row in rows.items() if row.valid] == ["crashes/before", "crashes/after"]
    assert "CUDA out of memory" in rows["fails/after"].problems[0]
    assert "not ready within 4 s" in rows["slow/before"].problems[0]
    assert "status 3" in rows["crashes/fatal"].problems[0]
    assert "illegal memory access" in rows["crashes/fatal"].problems[0]
    assert rows["crashes/after"].metrics["ready_s"] > 0
    assert rows["crashes/after"].metrics["peak_memory_mib"] > 5


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_ended_run_leaves_no_server_and_resumes(unruly, write_suite, tmp_path, ending):
    suite = write_suite({"a": unruly()}, {"name": "short"}, {"name": "long", "workload": {"output_len": 14}})
    out = tmp_path / "out"
    command = [sys.executable, busy_machine.__file__, "run", suite, "--out", out]
    with subprocess.Popen(command, env=os.environ | {"HOLD": "/"}, preexec_fn=heed_ctrl_c) as bench:
        eventually(lambda: list(out.glob("records/*.xz")))
        started = psutil.Process(bench.pid).children(recursive=True)
        bench.send_signal(ending)
    if ending != signal.SIGKILL:
        assert (bench.returncode, unruly.alive()) == (130, [])
        assert [row.status for row in read_summary(out).rows] == ["ok", "invalid"]
    eventually(
        lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started)
    )
    (finished,) = out.glob("records/*.xz")
    before = finished.read_bytes()
    assert [row.status for row in run_suite(read_suite(suite), out, resume=True).rows] == ["ok", "ok"]
    assert finished.read_bytes() == before


@pytest.mark.parametrize(("order", "starts"), [("grouped", 2), ("interleaved", 4)])
def test_a_server_is_reused_while_its_settings_are_unchanged(unruly, run_rows, tmp_path, order, starts):
    rows = run_rows(
        {"a": unruly(sweep={"itl_ms": [1, 2]})}, {"name": "x"}, {"name": "y"}, repeats=2, order=order
    )
    assert unruly.starts() == starts
    assert [(row.engine, row.model_extra["itl_ms"], len(row.repeats)) for row in rows[:2]] == [
        ("a[itl_ms=1]", 1, 2),
        ("a[itl_ms=2]", 2, 2),
    ]


def test_interleaving_restarts_even_a_lone_engine(unruly, run_rows):
    (row,) = run_rows({"a": unruly()}, repeats=2, order="interleaved")
    assert (unruly.starts(), row.valid) == (2, True)


def test_a_server_on_the_cpu_is_recorded_with_no_gpus(unruly, run_rows):
    engine = unruly(args={"data_parallel_size": 2, "device": "cpu"})
    engine["command"][:0] = ["sh", "-c", 'exec "$0" "$1" "$2" "$3" "$4" "$5"']  # drops the flags that follow
    (row,) = run_rows({"a": engine})
    assert (row.valid, row.server.gpus) == (True, 0)


def test_the_parts_of_a_server_know_each_others_ports_and_end_together(unruly, run_rows, tmp_path):
    told = {"env": {"PEERS": "{port} {first_port} {spare_port}"}}
    engines = {
        "pair": unruly(parts={"first": unruly(**told)}, **told),
        "broken": unruly(parts={"first": unruly("fails")}),
    }
    tests = [{"name": "x"}, {"name": "fatal", "workload": {"output_len": 13}, "engines": ["pair"]}]
    pair, broken, fatal = run_rows(engines, *tests)
    assert (pair.valid, fatal.valid, unruly.alive()) == (True, False, [])
    front, first, spare = pair.server.env["PEERS"].split()
    assert len({front, first, spare}) == 3 and first in pair.server.parts["pair.first"]
    assert f"peers: {first} {first} {spare}" in next(tmp_path.glob("out/logs/pair.first-*")).read_text()
    assert "part broken.first exited" in broken.problems[0] and "CUDA out of memory" in broken.problems[0]


def test_random_adapters_load_in_peft_and_each_changes_the_output(write_suite, tmp_path, monkeypatch):
    import torch
    from transformers import AutoModelForCausalLM

    from paceline_bench.checkpoints.write_random import write_checkpoint

    peft = pytest.importorskip("peft")
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path))
    (cell,) = expand(
        read_suite(write_suite({"e": {"kind": "vllm", "random_adapters": {"count": 2, "rank": 8}}}))
    )
    words = build_command(cell.launch, 1, tmp_path).words
    first = words.index("--enable-lora")
    assert " ".join(words[first : first + 5]) == "--enable-lora --max-loras 2 --max-lora-rank 8"
    write_checkpoint(SHAPES["tiny"], tmp_path)
    write_if_random("random:tiny", 2, 8)
    outputs, modules = [], words.index("--lora-modules") + 1
    for path in (None, *(word.partition("=")[2] for word in words[modules : modules + 2])):
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        if path:
            model = peft.PeftModel.from_pretrained(model, path)
            assert sum("lora_B" in name and bool(p.any()) for name, p in model.named_parameters()) == 2 * 7
        outputs.append(model(torch.arange(9)[None]).logits)
    assert all((one - other).abs().max() > 0.01 for one, other in itertools.combinations(outputs, 2))


def test_a_port_in_use_is_not_measured_in_the_engines_place(unruly, run_rows):
    with socket.create_server(("127.0.0.1", 0)) as squatter:
        (row,) = run_rows({"a": unruly(port=squatter.getsockname()[1])})
    assert "cannot be used" in row.problems[0]
    assert unruly.starts() == 0


def test_gpu_memory_and_energy_from_a_simulated_card(unruly, run_rows, monkeypatch):
    readings_since_exit = []

    def used_mib():
        if unruly.starts() and not unruly.alive():
            readings_since_exit.append(1)
        return 100 if not unruly.starts() or len(readings_since_exit) >= 3 else 9000

    card = SimpleNamespace(
        uuid="0", process_ids=set, used_mib=used_mib, utilization=lambda: 0.8, joules=[1360, 1000].pop
    )
    monkeypatch.setattr(process, "visible_gpus", lambda env: [card])
    monkeypatch.setattr(monitor, "SAMPLE_S", 0.1)
    (row,) = run_rows({"a": unruly()}, {"workload": {"output_len": 120}})
    assert len(readings_since_exit) == 3
    assert (row.metrics["peak_gpu_memory_mib"], row.metrics["gpu_utilization"]) == (9000, pytest.approx(0.8))
    assert row.metrics["joules_per_token"] == 360 / 120


def test_gpu_memory_that_never_returns_is_awaited_for_a_minute(unruly, run_rows, monkeypatch):
    waits = []
    card = SimpleNamespace(
        uuid="0",
        process_ids=set,
        used_mib=lambda: 9000 * unruly.starts(),
        utilization=lambda: 0,
        joules=lambda: 0,
    )
    monkeypatch.setattr(process, "visible_gpus", lambda env: [card])
    monkeypatch.setattr(process, "time", SimpleNamespace(monotonic=lambda: sum(waits), sleep=waits.append))
    (row,) = run_rows({"a": unruly()})
    assert row.valid
    assert sum(waits) == pytest.approx(60, abs=0.2)


def test_a_flooded_log_keeps_its_start_and_its_end(run_rows, tmp_path):
    flood = "print('first'); [print('x' * 99_999) for _ in range(500)]; print('last line')"
    (row,) = run_rows({"a": {"kind": "openai", "command": [sys.executable, "-c", flood, "{port}"]}})
    log = next((tmp_path / "out" / "logs").iterdir()).read_text()
    assert log.startswith("first") and len(log) <= 32 << 20
    assert row.problems[0].endswith("last line")


@pytest.mark.nightly
def test_vllms_suites_run_on_paceline(public_data, tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    chats = [{"conversations": [{"value": " abc" * n}, {"value": " b" * 6}]} for n in (5, 9)]
    (tmp_path / "chats.json").write_text(json.dumps(chats))
    suite = public_data / "vllm-suites" / "serving-tests.json"
    command = [sys.executable, busy_machine.__file__, "run", suite, "--engine", "paceline", "--out", "out"]
    command += ["--model", "random:tiny", "--select", "8B_tp1|70B_tp4_sharegpt$"]
    for setting in ("dataset_path=chats.json", "num_prompts=2", 'qps_list=["inf"]'):
        command += ["--set", setting]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0
    ran, too_large = read_summary(tmp_path / "out").rows
    assert (ran.metrics["completed"], ran.server.kv_cache_tokens > 0, bool(ran.server.version)) == (
        2,
        True,
        True,
    )
    assert "needs 4 GPUs" in too_large.notes[0]
