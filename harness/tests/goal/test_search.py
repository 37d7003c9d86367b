import math
import sys

import numpy as np
import pytest
from goal_runs import CHAT, QUIZ, START_S, FormulaRun, goal_suite

import paceline_bench
from paceline_bench.calibration import truth_server
from paceline_bench.errors import BadInput
from paceline_bench.goal.optimizer import Observation, encode, next_trial
from paceline_bench.report.answer import answers
from paceline_bench.runner.cells import expand
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import read_suite

SWEEP = {"max_num_seqs": [4, 8, 16, 32], "chunk": [256, 512, 1024, 2048]}
GRID = dict.fromkeys("abc", SWEEP)


def landscape(seed):
    """Return each cell's throughput and latency: a larger batch gives more of both, and one chunk is best."""
    rng = np.random.default_rng(seed)
    speeds, best_chunk = dict(zip("abc", rng.uniform(0.7, 1.3, 3), strict=True)), rng.integers(4)
    gain = rng.uniform(0.1, 0.5)

    def at(cell):
        batch, chunk = (SWEEP[key].index(cell.swept[key]) for key in SWEEP)
        speed = speeds[cell.engine[0]]
        throughput = speed * (1 + gain * batch) * (1 - 0.06 * (chunk - best_chunk) ** 2)
        return throughput, (1 + 0.5 * batch) * (1 + 0.15 * chunk) / speed

    return at


def timings(cell, at=landscape(1)):  # noqa: B008
    """The TTFT is 100 ms times the latency, so a latency over 2 misses the SLO."""
    throughput, latency = at(cell)
    return {"ttft": 0.1 * latency, "tpot": (2 / throughput - 0.1 * latency) / 10}


@pytest.mark.slow
def test_a_third_of_the_trials_come_within_5_percent_of_the_grids_best():
    cells = [cell.info for cell in expand(goal_suite(GRID))]
    points, families, shortfalls = encode(cells), [cell.engine[0] for cell in cells], []
    for seed in range(20):
        truth, rng = np.array(list(map(landscape(seed), cells))), np.random.default_rng(seed)
        limit, tried = np.quantile(truth[:, 1], rng.uniform(0.3, 0.8)), {}
        while len(tried) < 16:
            throughput, latency = truth[index := next_trial(points, families, tried)]
            assert index not in tried
            tried[index] = Observation(
                math.log(throughput) + rng.normal(0, 0.01), math.log(latency / limit), True
            )
        chosen = max((index for index in tried if tried[index].qualifies), key=lambda n: tried[n].objective)
        shortfalls.append(1 - truth[chosen, 0] / truth[truth[:, 1] <= limit, 0].max())
    assert max(shortfalls) < 0.05


def test_the_winner_is_measured_afresh_and_its_lucky_trial_does_not_count(tmp_path):
    seen = set()

    def lucky_at_first(cell):
        luck = 0.5 if cell.engine == "a[x=1]" and cell.id not in seen else 1
        seen.add(cell.id)
        return {"tpot": luck * {1: 0.03, 2: 0.02, 3: 0.025, 4: 0.05}[cell.swept["x"]]}

    suite = goal_suite({"a": {"x": [1, 2, 3, 4]}}, goal={"max_trials": 4})
    summary = FormulaRun(tmp_path, suite, lucky_at_first).run()
    (found,) = summary.recommendations
    assert (found.engine, found.verdict, found.runner_up) == ("a[x=2]", "clear", "a[x=3] at concurrency=4")
    assert [len(row.repeats) for row in summary.rows] == [3, 3, 3, 1]
    assert summary.rows[0].metrics["median_tpot_ms"] == pytest.approx(30, rel=0.01)
    assert found.search.trial_value == pytest.approx(found.value, rel=0.02)
    assert found.search.trial_value != found.value
    assert len(paceline_bench.load(tmp_path).requests) == 20 * 10


@pytest.mark.slow
def test_a_search_keeps_to_its_budget_and_finds_the_best(tmp_path):
    made = FormulaRun(tmp_path, goal_suite(GRID, goal={"budget_s": 22 * START_S}), timings)
    summary = made.run()
    (found,) = summary.recommendations
    truth = [landscape(1)(cell.info) for cell in made.cells]
    assert found.value > 0.95 * 22 * max(throughput for throughput, latency in truth if latency < 2)
    assert (len(made.starts), found.search.trials, found.search.settings) == (22, 16, 48)
    assert len(summary.rows) == 16 and all(row.valid for row in summary.rows)


def test_a_budget_too_short_for_anything_still_measures_one_setting_afresh(tmp_path):
    made = FormulaRun(tmp_path, goal_suite(GRID, goal={"budget_s": 1}), lambda cell: {"tpot": 0.01})
    (found,) = made.run().recommendations
    assert (len(made.starts), found.search.trials, found.verdict) == (4, 1, "untested")


def test_an_untried_load_of_the_only_server_is_no_rival(tmp_path):
    suite = goal_suite({"a": {}}, CHAT | {"concurrency": [1, 2, 4, 8, 16]}, goal={"max_trials": 3})
    (found,) = FormulaRun(tmp_path, suite, lambda cell: {"tpot": 0.01}).run().recommendations
    assert (found.search.trials, found.verdict) == (3, "only")


@pytest.mark.slow
def test_a_search_tests_the_accuracy_of_its_leaders_only(tmp_path):
    def speed(cell):
        return {"tpot": (0.01 if cell.swept["bits"] == "four" else 0.05) / cell.swept["x"]}

    sweep = {"bits": ["all", "four"], "x": [1, 2, 3, 4, 5, 6]}
    suite = goal_suite({"a": sweep}, CHAT, QUIZ, goal={"max_trials": 8})
    summary = FormulaRun(tmp_path, suite, speed, lambda cell: 0.6 if "four" in cell.engine else 0.8).run()
    (found,) = summary.recommendations
    assert found.engine == "a[bits=all,x=6]" and found.settings[0].accuracy_drop == 0
    assert {each.outcome.code for each in found.settings if "four" in each.engine} <= {
        "loses_accuracy",
        "behind",
    }
    assert sum(row.type == "accuracy" for row in summary.rows) < 12


def test_no_setting_ties_with_the_winner_before_its_accuracy_is_tested(tmp_path):
    suite = goal_suite({"a": {"x": [0, 1, 2, 3, 4]}}, CHAT, QUIZ, goal={"max_trials": 5})
    made = FormulaRun(
        tmp_path, suite, lambda cell: {"tpot": 0.02 + cell.swept["x"] / 1e5}, lambda cell: 0.8, 0
    )
    (found,) = made.run().recommendations
    untested = [each for each in found.settings if each.accuracy_drop is None]
    assert found.tied and untested and not {each.name for each in untested} & set(found.tied)
    assert {each.outcome.code for each in untested} == {"not_confirmed"}
    assert "better_trial" not in {each.code for each in found.caveats}


@pytest.mark.slow
@pytest.mark.parametrize("stopped_after", [3, 7])
def test_an_interrupted_search_resumes_where_it_stopped(tmp_path, stopped_after):
    suite = goal_suite(GRID, goal={"max_trials": 6})
    whole = FormulaRun(tmp_path / "whole", suite, timings, noise=0)
    (expected,) = whole.run().recommendations
    made = FormulaRun(tmp_path / "parts", suite, timings, noise=0)
    assert "not_measured_afresh" in {each.code for each in made.run(stopped_after).recommendations[0].caveats}
    (found,) = made.run().recommendations
    assert (found.engine, found.search.trials, len(made.starts)) == (expected.engine, 6, len(whole.starts))


def test_a_winner_with_only_a_trial_is_not_said_to_be_measured_afresh(tmp_path):
    made = FormulaRun(tmp_path, goal_suite(GRID, goal={"max_trials": 6}), lambda cell: {"tpot": 0.01})
    (answer,) = answers(made.run(max_starts=3))
    assert answer.recommendation.search.trial_value == answer.recommendation.value
    assert dict(answer.evidence)["Search"] == "It tried 3 of 48 settings."


def test_a_search_is_refused_on_a_cluster(tmp_path):
    with pytest.raises(BadInput, match="--ray cannot run a search"):
        run_suite(goal_suite(GRID, goal={"max_trials": 6}), tmp_path, ray_address="127.0.0.1:1")


def mock(*words, **sweep):
    return {
        "kind": "openai",
        "command": [sys.executable, truth_server.__file__, "--port", "{port}", *words],
        "sweep": sweep,
    }


@pytest.mark.slow
def test_among_mocks_of_known_speed_the_right_one_is_picked(write_suite, tmp_path, patience):
    engines = {
        "late": mock("--ttft-ms", "600", "--itl-ms", "1"),
        "right": mock("--ttft-ms", "5", "--itl-ms", "50"),
        "slow": mock("--ttft-ms", "5", "--itl-ms", "150"),
    }
    workload = {"num_prompts": 2, "output_len": 16}
    tests = [{"name": f"within-{ms}", "slo": {"ttft_ms": ms}, "workload": workload} for ms in (400, 1)]
    suite = read_suite(write_suite(engines, *tests, goal={"maximize": "output_throughput"}))
    found, impossible = run_suite(suite, tmp_path / "out").recommendations
    assert [(each.engine, each.outcome.code) for each in found.settings] == [
        ("right", "best"),
        ("slow", "behind"),
        ("late", "misses_slo"),
    ]
    assert found.command.endswith("--ttft-ms 5 --itl-ms 50") and impossible.engine is None


@pytest.mark.slow
@pytest.mark.nightly
def test_a_search_of_48_mocks_finds_the_best_in_16_trials(write_suite, tmp_path, patience):
    """More slots shorten the queue, and 8 tokens take 7 gaps. Any TTFT of 400 ms or more misses the SLO."""
    engine = mock(slots=[1, 2, 4, 8], itl_ms=[20, 30, 45, 70], ttft_ms=[50, 150, 450])
    test = {"concurrency": 8, "slo": {"ttft_ms": 400}, "workload": {"num_prompts": 8}}
    goal = {"maximize": "output_throughput", "max_trials": 16}
    suite = read_suite(write_suite({"mock": engine}, test, goal=goal, repeats=2))
    (found,) = run_suite(suite, tmp_path / "out").recommendations
    assert (found.engine, found.search.trials) == ("mock[slots=8,itl_ms=20,ttft_ms=50]", 16)
    assert found.value == pytest.approx(64 / 0.19, rel=0.2)
