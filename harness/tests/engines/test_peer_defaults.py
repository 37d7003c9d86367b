"""Each peer's container starts as its image expects, and our defaults hold no peer back."""

import os
import sys

import pytest
from answering_server import invoke

# Stands in for Docker: `run` serves on Ollama's port, and every call is noted.
FAKE_DOCKER = """#!{python}
import os, runpy, sys
with open(__file__ + ".calls", "a") as calls:
    print(*sys.argv[1:], file=calls)
if sys.argv[1] == "run":
    sys.argv[1:] = ["--port", os.environ["OLLAMA_HOST"].split(":")[1], "--ttft-ms", "1"]
    runpy.run_module("paceline_bench.calibration.truth_server", run_name="__main__")
"""


def command_line(write_suite, engine, test=None):
    return invoke("check", write_suite({"e": engine}, test or {})).stdout.splitlines()[0]


@pytest.mark.parametrize(
    ("kind", "start", "keeps_entrypoint"),
    [
        ("llamacpp", "--entrypoint /app/llama-server peer:1 --model", False),
        ("trtllm", "peer:1 trtllm-serve ", True),
        ("triton", "peer:1 tritonserver --model-repository", True),
        ("tgi", "peer:1 --model-id", True),
        ("sglang", "--entrypoint python3 peer:1 -m sglang.launch_server", False),
    ],
)
def test_a_container_starts_as_its_image_expects(write_suite, kind, start, keeps_entrypoint):
    line = command_line(write_suite, {"kind": kind, "image": "peer:1"})
    assert start in line and ("--entrypoint" not in line) == keeps_entrypoint


def test_ollama_imports_its_model_inside_its_container(run_rows, patience, tmp_path, monkeypatch):
    (docker := tmp_path / "docker").write_text(FAKE_DOCKER.format(python=sys.executable))
    docker.chmod(0o755)
    (weights := tmp_path / "model.gguf").touch()
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    engine = {"kind": "ollama", "image": "ollama/ollama", "model": str(weights)}
    (row,) = run_rows({"e": engine}, {"workload": {"counting": False}})
    run, chat, raw, remove = (call.split() for call in (tmp_path / "docker.calls").read_text().splitlines())
    container = run[run.index("--name") + 1]
    assert row.valid and f"{weights}:{weights}" in run and run[-2:] == ["ollama/ollama", "serve"]
    assert [chat[:5], raw[:5]] == [["exec", container, "ollama", "create", name] for name in ("chat", "raw")]
    assert remove == ["rm", "--force", container]


@pytest.mark.parametrize(
    ("settings", "test", "count", "context_len"),
    [
        ({}, {}, 16, 1024),
        ({}, {"concurrency": 48}, 64, 1024),
        ({}, {"concurrency": 48, "workload": {"input_len": 6000}}, 8, 8192),
        ({"args": {"max_model_len": 3000}}, {}, 16, 3000),
    ],
)
def test_slots_fit_the_test_and_a_bounded_cache(write_suite, monkeypatch, settings, test, count, context_len):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    ollama = command_line(write_suite, {"kind": "ollama"} | settings, test)
    assert f"OLLAMA_NUM_PARALLEL={count} " in ollama and f"OLLAMA_CONTEXT_LENGTH={context_len} " in ollama
    llamacpp = command_line(write_suite, {"kind": "llamacpp"} | settings, test)
    assert llamacpp.endswith(f"--port PORT --parallel {count} --ctx-size {count * context_len}")


def test_the_users_own_slots_stay(write_suite):
    ollama = command_line(write_suite, {"kind": "ollama", "env": {"OLLAMA_NUM_PARALLEL": 2}})
    assert "OLLAMA_NUM_PARALLEL=2 " in ollama
    llamacpp = command_line(write_suite, {"kind": "llamacpp", "args": {"parallel": 2, "max_model_len": 99}})
    assert llamacpp.endswith("--port PORT --parallel 2 --ctx-size 99")
