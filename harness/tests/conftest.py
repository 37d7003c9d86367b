import contextlib
import itertools
import json
import os
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from busy_machine import PATIENCE
from wire_server import WireServer

from paceline_bench.engines.launch import start
from paceline_bench.results import validity
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import Engine
from paceline_bench.suite_reader import read_suite


@pytest.fixture(scope="session")
def public_data():
    """Files that others wrote: vLLM's suites and results, traces, recorded streams."""
    if not (folder := os.environ.get("PACELINE_TEST_DATA")):
        pytest.skip("PACELINE_TEST_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    """The URLs of three paceline servers with SmolLM2 in float32: a correct one, and two with a fault."""
    model, folder = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path_factory.mktemp("servers")
    dropping = [sys.executable, str(Path(__file__).with_name("dropped_block.py")), "serve", "{model}"]
    args = {"dtype": "float32", "block_size": 16, "num_gpu_blocks_override": 1024}
    engines = {
        "sound": Engine(kind="paceline", args=args),
        "rope": Engine(kind="paceline", args=args | {"hf_overrides": {"rope_theta": 10_000_000}}),
        "dropped": Engine(kind="paceline", args=args, command=[*dropping, "--port", "{port}"]),
    }
    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor() as threads:
            launches = [start(Launch(*named, model), "completions", folder) for named in engines.items()]
            running = list(threads.map(stack.enter_context, launches))
        yield {each.server.engine: each.server.url for each in running}


@pytest.fixture(autouse=True)
def seeded_prompts(request, monkeypatch):
    """Seeds each test's fresh prompts, since two that share a token by chance change a cache's count."""
    monkeypatch.setattr("secrets.randbits", random.Random(request.node.name).getrandbits)


@pytest.fixture
def patience(monkeypatch):
    """Keeps a busy machine from making a row invalid as "limited by the client"."""
    for name, limit in PATIENCE.items():
        monkeypatch.setattr(validity, name, limit)


@pytest.fixture
def wire(patience):
    """Starts servers that answer as a test's script says."""
    with contextlib.ExitStack() as stack:
        yield lambda *script, **options: stack.enter_context(WireServer(*script, **options))


@pytest.fixture
def unruly(tmp_path, patience):
    """Makes engines that launch unruly_server.py, and tells how many started and which processes live."""
    (folder := tmp_path / "pids").mkdir()

    def engine(mode="serves", **more):
        script = str(Path(__file__).with_name("unruly_server.py"))
        command = [sys.executable, script, str(folder), mode, "--port", "{port}", "--ttft-ms", "5"]
        return {"kind": "openai", "command": command} | more

    engine.starts = lambda: len(list(folder.iterdir())) // 2
    engine.alive = lambda: [path.name for path in folder.iterdir() if psutil.pid_exists(int(path.name))]
    return engine


@pytest.fixture
def write_suite(tmp_path):
    """An engine may be given as a scripted server, and a test as only what differs from a small one."""
    numbers = itertools.count()

    def write(engines, *tests, **top):
        small = {"num_prompts": 1, "input_len": 16, "output_len": 8}
        usual = {"name": "test", "type": "serving", "warmup": 0}
        suite = {
            "model": "random:tiny",
            "engines": {
                name: {"kind": "openai", "url": engine.url} if isinstance(engine, WireServer) else engine
                for name, engine in engines.items()
            },
            "tests": [
                usual | test | {"workload": (small if "dataset" not in workload else {}) | workload}
                for test in tests or [{}]
                for workload in [test.get("workload", {})]
            ],
        }
        path = tmp_path / f"suite{next(numbers)}.json"
        path.write_text(json.dumps(suite | top))
        return path

    return write


@pytest.fixture
def run_rows(write_suite, tmp_path):
    """Runs a suite into `tmp_path / "out"`, and returns its rows."""
    return lambda *suite, **top: run_suite(read_suite(write_suite(*suite, **top)), tmp_path / "out").rows
