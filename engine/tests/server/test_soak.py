"""A short soak with both its crowds, and the proof that each of its checks can fail."""

import json
import resource
import sys
from pathlib import Path

import pytest

from ci.soak.__main__ import main
from ci.soak.mix import Mix
from ci.soak.server import ADAPTERS, RANK
from paceline_bench.checkpoints.locate import adapters_path, weights_path
from paceline_bench.checkpoints.shapes import SHAPES
from paceline_bench.checkpoints.write_random import write_adapters, write_checkpoint

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Written here, which saves starting two interpreters with PyTorch."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BENCH_CACHE", str(tmp_path_factory.mktemp("soak")))
        (weights := Path(weights_path("random:tiny"))).mkdir()
        write_checkpoint(SHAPES["tiny"], weights)
        (adapters := adapters_path("random:tiny", ADAPTERS, RANK)).mkdir()
        write_adapters(SHAPES["tiny"], adapters, ADAPTERS, RANK)
        yield


@pytest.fixture
def soak(tmp_path, checkpoints):
    """Runs the least that a round holds, so that the seed alone decides what is sent."""
    limits, file = resource.getrlimit(resource.RLIMIT_NOFILE), tmp_path / "report.json"

    def run(*words, **server):
        status = main(["--minutes", "0", "--json", str(file), *words], **server)
        return status, json.loads(file.read_text())

    yield run
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_a_short_soak(soak):
    _, report = soak("--rounds", "1")
    assert report["faults"] == {"memory": ["host memory was not measured"]}  # that takes two rounds
    assert len(report["requests"]) == len(Mix("", 2048, {"a": "b"}).kinds())
    assert [crowd["200"] + crowd.get("429", 0) for crowd in report["crowds"]] == [2000, 2000]


def test_every_check_can_fail(soak, monkeypatch):
    monkeypatch.setattr("ci.soak.rounds.CROWD", 50)
    faulty = [sys.executable, str(Path(__file__).parents[1] / "faulty.py")]
    words = ("--rounds", "2", "--patience", "4", "--without", "adapters", "--", "--shutdown-timeout", "0")
    status, report = soak(*words, paceline=faulty)
    expected = {
        "errors": ["status 500", "an error event"],
        "hangs": ["still waiting"],
        "replies": ["no [DONE]", "breaks its grammar", "other tokens than before"],
        "refusals": ["status 200"],
        "connections": ["closed after"],
        "returned": ["every slot and block", "counts sequences as open"],
        "memory": ["host memory grew", "device memory grew"],
        "reach": ["num_preemptions"],
        "exit": ["status 3"],
    }
    found = {
        check: [sign for sign in signs if sign in str(report["faults"].get(check))]
        for check, signs in expected.items()
    }
    assert (status, found) == (1, expected)
