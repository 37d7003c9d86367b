"""A short soak with both its crowds, and the proof that each of its checks can fail."""

import json
import resource
import sys
from pathlib import Path

import pytest

from ci.soak import memory
from ci.soak.__main__ import main
from ci.soak.mix import Mix


def program(name, *words):
    return [sys.executable, str(Path(__file__).parents[1] / name), *words]


def said(report, check):
    return "\n".join(report["faults"].get(check, []))


@pytest.fixture
def soak(tmp_path):
    """Runs the least that a round holds, so that the seed alone decides what is sent."""
    limits, file = resource.getrlimit(resource.RLIMIT_NOFILE), tmp_path / "report.json"

    def run(*words, **server):
        status = main(["--minutes", "0", "--json", str(file), *words], **server)
        return status, json.loads(file.read_text())

    yield run
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.slow
def test_a_short_soak(soak):
    _, report = soak("--model", "random:tiny", "--rounds", "1", "--without", "updates")
    assert report["faults"].pop("memory") == ["the engine's memory was not measured"]  # that takes two rounds
    report["faults"].pop("reach", None)  # so few turns may end in no call on one of the APIs
    assert report["faults"] == {} and all(report["counters"].values())
    assert len(report["requests"]) >= 10  # kinds, of which so few draws may miss the rarest
    assert [crowd["200"] + crowd.get("429", 0) for crowd in report["crowds"]] == [2000, 2000]


@pytest.mark.nightly
def test_a_soak_of_the_hybrid(soak):
    _, report = soak("--minutes", "3", "--rounds", "1")
    assert report["faults"] == {"memory": ["the engine's memory was not measured"]}
    assert len(report["requests"]) == len(Mix("", report["engine"], {"a": "b"}).kinds())


@pytest.mark.nightly
@pytest.mark.parametrize(
    ("fault", "check", "sign"),
    [
        ("wrong_state", "replies", "a probe's log-probabilities"),
        ("stale_images", "replies", "a probe's log-probabilities"),
        ("lost_state", "returned", "every slot and block"),
    ],
)
def test_a_fault_in_the_real_engine_is_found(soak, monkeypatch, fault, check, sign):
    monkeypatch.setattr("ci.soak.rounds.CROWD", 1)
    words = ("--minutes", "0.5", "--rounds", "1", "--patience", "30")
    _, report = soak(*words, paceline=program("faulty_hybrid.py", fault))
    assert sign in said(report, check)


@pytest.mark.parametrize(
    ("sizes", "is_level"),
    [
        ([50, 60, 70, 80, 80, 80, 80, 80], True),
        ([50, 50, 50, 50, 50, 59, 50, 50], True),
        ([50, 50, 50, 50, 51, 52, 53, 54], False),
        ([50, 50, 50, 50, 51, 52, 53, 40], False),
    ],
)
@pytest.mark.parametrize("rounds_before_it_starts", [0, 20])
def test_memory_may_warm_up_or_spike_but_not_creep(sizes, is_level, rounds_before_it_starts):
    series = memory.second_half([{}] * rounds_before_it_starts + [{"helper": size} for size in sizes])
    assert memory.is_level("helper", series["helper"]) == is_level


CLIENTS_FAULTS = {
    "errors": ["status 500", "status 503", "an error event"],
    "hangs": ["still waiting"],
    "replies": [
        "no [DONE]",
        "breaks its grammar",
        "a probe's log-probabilities",
        "nobody aborted it",
        "an event is missing",
    ],
    "refusals": ["status 200"],
    "connections": ["closed after"],
    "returned": ["every slot and block", "counts sequences as open"],
    "memory": ["engine grew", "front end 1 grew", "device grew"],
    "reach": ["num_preemptions", "a call on /v1/messages"],
    "exit": ["status 3"],
}
TRAINERS_FAULTS = {"replies": ["new weights gave the old answer", "the weights are named"]}


# The trainer has a run of its own, since its pauses rightly excuse any 503 or abort that meets one.
@pytest.mark.nightly
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        pytest.param("--rounds 2 --without adapters updates", CLIENTS_FAULTS, id="clients"),
        pytest.param("--rounds 1 --without adapters", TRAINERS_FAULTS, id="trainer"),
    ],
)
def test_every_check_can_fail(soak, monkeypatch, options, expected):
    monkeypatch.setattr("ci.soak.rounds.CROWD", 50)
    words = ("--model", "random:tiny", "--patience", "4", *options.split(), "--", "--shutdown-timeout", "0")
    status, report = soak(*words, paceline=program("faulty.py"))
    found = {
        check: [sign for sign in signs if sign in said(report, check)] for check, signs in expected.items()
    }
    assert (status, found) == (1, expected)
