import json
import subprocess

import numpy as np
import pytest
from answering_server import invoke
from goal_runs import CHAT, QUIZ, FormulaRun, goal_suite

import paceline_bench
from paceline_bench.errors import BadInput
from paceline_bench.goal.command import shell_command
from paceline_bench.report.markdown import report_markdown
from paceline_bench.results.records import ServerFacts
from paceline_bench.results.remarks import MACHINE_BUSY, Remark
from paceline_bench.runner.cells import expand
from paceline_bench.suite_reader import read_suite


@pytest.fixture
def answer(tmp_path):
    """Takes each engine's timings, and returns the first recommendation."""

    def run(speeds, *tests, scores=None, noise=0.002, **top):
        suite = goal_suite({name: {} for name in speeds}, *tests, **top)
        speed, score = (lambda cell: speeds[cell.engine]), (lambda cell: scores[cell.engine])
        return FormulaRun(tmp_path, suite, speed, score, noise).run().recommendations[0]

    return run


def outcomes(answer):
    return {each.name.partition(" ")[0]: each.outcome.code for each in answer.settings}


def codes(answer):
    return {each.code for each in answer.caveats}


def test_the_best_is_the_fastest_that_is_valid_meets_the_slo_and_keeps_accuracy(answer):
    speeds = {
        "broken": {"tpot": 0.001, "failed": 1},
        "late": {"tpot": 0.001, "ttft": 0.201 * 1.02},
        "sloppy": {"tpot": 0.002},
        "good": {"tpot": 0.02},
        "slow": {"tpot": 0.026},
    }
    scores = dict.fromkeys(speeds, 0.8) | {"sloppy": 0.77, "good": 0.78}
    found = answer(speeds, CHAT, QUIZ, scores=scores)
    assert (found.test_name, found.engine, found.verdict) == ("chat", "good", "clear")
    assert outcomes(found) == {
        "good": "best",
        "slow": "behind",
        "broken": "invalid",
        "late": "misses_slo",
        "sloppy": "loses_accuracy",
    }
    assert found.value == pytest.approx(4 * 11 / 0.3, rel=0.01)
    assert found.margin.low < 1.2 < found.margin.high < 1.22 and found.runner_up == "slow at concurrency=4"
    assert (found.command, found.load) == ("serve good", {"concurrency": 4})
    said = {each.engine: each.outcome.text for each in found.settings}
    assert "p95 TTFT is 205 ms, over 200 ms: 0% of requests met" in said["late"]
    assert "77.0% in quiz, against 80.0%" in said["sloppy"] and "20% higher" in said["slow"]


@pytest.mark.parametrize("others", [{}, {"slow": {"tpot": 0.04}}])
def test_a_rival_whose_replies_have_other_lengths_leaves_the_answer_unsure(answer, others):
    found = answer({"a": {"tpot": 0.02}, "terse": {"tpot": 0.002, "output": 5}} | others, baseline="a")
    assert (found.engine, found.verdict, outcomes(found)["terse"]) == ("a", "untested", "unequal_work")
    assert found.caveats[0].code == "rival_not_ranked" and "ignore_eos" in found.caveats[0].text


def test_a_rival_that_could_not_be_ranked_is_named_when_none_qualifies(answer):
    found = answer({"a": {"tpot": 0.02, "ttft": 0.3}, "terse": {"tpot": 0.002, "output": 5}}, baseline="a")
    assert (found.verdict, codes(found)) == ("none", {"rival_not_ranked"})


@pytest.mark.parametrize(("at_once", "verdict"), [(1, "only"), (19, "untested")])
def test_a_rate_that_was_only_a_burst_is_not_vouched_for(answer, at_once, verdict):
    found = answer({"a": {"tpot": 0.02, "at_once": at_once}}, CHAT | {"qps": 2})
    assert (found.verdict, "rate_not_sustained" in codes(found)) == (verdict, verdict == "untested")


def test_a_concurrency_that_the_requests_could_not_fill_is_not_recommended(tmp_path):
    def speed(cell):
        return {"tpot": 0.02, "at_once": min(cell.swept["concurrency"], 20)}

    suite = goal_suite({"a": {}}, CHAT | {"concurrency": [4, 20, 64]})  # Each pass has 20 requests.
    (found,) = FormulaRun(tmp_path, suite, speed).run().recommendations
    assert {each.load["concurrency"]: each.outcome.code for each in found.settings} == {
        20: "best",
        4: "other_load",
        64: "load_not_reached",
    }


def test_check_warns_of_a_concurrency_that_cannot_be_reached(tmp_path):
    tests = [
        CHAT | {"name": name, "concurrency": [16, 64], "workload": {"num_prompts": 16}} | keys
        for name, keys in {"few": {}, "rate": {"qps": 2}, "steady": {"duration_s": 9}}.items()
    ]
    suite = {"model": "random:tiny", "engines": {"a": {"kind": "paceline"}}, "tests": tests}
    (tmp_path / "suite.json").write_text(json.dumps(suite))
    (warning,) = (
        line for line in invoke("check", tmp_path / "suite.json").output.splitlines() if "reach" in line
    )
    assert "few/concurrency=64" in warning


def test_none_qualifies(answer, tmp_path):
    found = answer({"a": {"tpot": 0.01, "ttft": 0.3}, "b": {"tpot": 0.01, "failed": 2}})
    assert (found.verdict, found.command, outcomes(found)) == (
        "none",
        None,
        {"a": "misses_slo", "b": "invalid"},
    )
    stored = json.loads((tmp_path / "summary.json").read_text())["recommendations"]
    assert [(each["test_name"], each["engine"]) for each in stored] == [("chat", None)]


@pytest.mark.parametrize(
    ("tpot", "repeats", "noise", "verdict"),
    [
        (0.02, 3, 0.002, "tie"),
        (0.0201, 3, 1e-6, "tie"),  # Sure, but too small to matter.
        (0.0215, 5, 0.1, "tie"),
        (0.021, 3, 0.002, "clear"),
        (0.021, 1, 0.002, "tie"),
        (0.026, 1, 0.002, "untested"),
        (0.2, 1, 0.002, "clear"),
    ],
)
def test_a_tie_is_called_a_tie(answer, tpot, repeats, noise, verdict):
    test = CHAT | {"slo": {"ttft_ms": 900}}
    found = answer({"a": {"tpot": 0.02}, "b": {"tpot": tpot}}, test, repeats=repeats, noise=noise)
    assert (found.verdict, len(found.tied)) == (verdict, verdict == "tie")
    assert ("no_interval" in codes(found)) == (repeats == 1)


def test_a_tie_at_a_fixed_rate_says_how_to_break_it(answer):
    assert "limited_by_rate" in codes(answer({"a": {"tpot": 0.02}, "b": {"tpot": 0.02}}, CHAT | {"qps": 2}))


def test_a_disturbed_run_gives_no_sure_lead(answer):
    busy = [Remark.of(MACHINE_BUSY, "Busy.")]
    found = answer({"a": {"tpot": 0.02}, "b": {"tpot": 0.03, "notes": busy}})
    assert (found.engine, found.verdict) == ("a", "untested")
    assert any("machine busy" in each.text for each in found.caveats)


def test_accuracy_is_held_to_the_baselines_if_there_is_one(answer):
    speeds = {"base": {"tpot": 0.03}, "clever": {"tpot": 0.04}, "quick": {"tpot": 0.02}}
    scores = {"base": 0.8, "clever": 0.9, "quick": 0.79}
    found = answer(speeds, CHAT, QUIZ, scores=scores, baseline="base")
    assert found.engine == "quick" and "no_accuracy_reference" not in codes(found)


@pytest.mark.parametrize("top", [{}, {"baseline": "base"}])
def test_a_score_with_nothing_to_be_held_against_is_not_passed_in_silence(answer, top):
    speeds = {"base": {"tpot": 0.03}, "quick": {"tpot": 0.02}}
    found = answer(speeds, CHAT, QUIZ | {"engines": ["quick"]}, scores={"quick": 0.1}, **top)
    assert found.engine == "quick" and "no_accuracy_reference" in codes(found)


def test_no_score_is_passed_against_a_baseline_whose_test_failed(tmp_path):
    suite = goal_suite({"base": {}, "quick": {}}, CHAT, QUIZ, baseline="base")
    run = FormulaRun(tmp_path, suite, lambda cell: {"tpot": 0.02}, lambda cell: 0)
    scored = run.scored

    def fail_the_baseline(info):
        info.problems = [Remark.of("failed", "It failed.")] * (info.cell.engine == "base")
        return scored(info)

    run.scored = fail_the_baseline
    assert outcomes(run.run().recommendations[0]) == {"base": "accuracy_unknown", "quick": "accuracy_unknown"}


def test_a_run_that_ended_early_is_not_sure_of_its_answer(tmp_path):
    suite = goal_suite({"slow": {}, "quick": {}}, order="grouped")
    found = FormulaRun(tmp_path, suite, lambda cell: {"tpot": 0.02}).run(max_starts=1).recommendations[0]
    assert (found.engine, found.verdict) == ("slow", "untested") and "settings_lack_passes" in codes(found)
    assert "Probably deploy" in report_markdown(paceline_bench.load(tmp_path))


@pytest.mark.parametrize("slo", [None, {"ttft_ms": 200}])
def test_a_wait_in_the_client_does_not_win_on_latency(tmp_path, slo):
    test = {"name": "chat", "type": "serving", "qps": 40, "concurrency": [4, 64], "slo": slo}
    suite = goal_suite({"a": {}}, test, goal={"minimize": "p99_ttft_ms"})
    run = FormulaRun(
        tmp_path, suite, lambda cell: {"tpot": 0.02, "ttft": 0.1 + cell.swept["concurrency"] / 1e3}
    )
    record = run.record

    def hold_back(cell, repeat):
        made = record(cell, repeat)
        times, due = made.requests, np.arange(1, 21) / 40
        sent = due * (2 if cell.swept["concurrency"] == 4 else 1)
        for name in ("first", "last", "end"):
            setattr(times, name, getattr(times, name) - times.sent + sent)
        times.due, times.ready, times.taken, times.sent = due, sent, sent, sent
        return made

    run.record = hold_back
    found = run.run().recommendations[0]
    assert found.load == {"qps": 40, "concurrency": 64}
    assert "wait" in found.settings[-1].outcome.text


def test_the_answer_to_a_capacity_test_gives_the_capacity(tmp_path):
    suite = goal_suite({"a": {}}, {"name": "c", "type": "capacity", "slo": {"ttft_ms": 200}})
    run = FormulaRun(tmp_path, suite, lambda cell: {"tpot": 0.02})
    record = run.record

    def with_capacity(cell, repeat):
        (made := record(cell, repeat)).info.measured = {"capacity_qps": 19.5}
        return made

    run.record = with_capacity
    run.run()
    assert "It meets the SLO up to 19.5 requests/s" in report_markdown(paceline_bench.load(tmp_path))


def test_a_goal_may_minimise(answer):
    speeds = {"a": {"tpot": 0.01, "ttft": 0.15}, "b": {"tpot": 0.05, "ttft": 0.12}}
    found = answer(speeds, goal={"minimize": "median_ttft_ms"})
    assert found.engine == "b" and "20% lower" in found.settings[1].outcome.text
    assert "accuracy_not_tested" in codes(found)


def test_the_load_is_chosen_too_and_the_winners_other_loads_are_no_rivals(tmp_path):
    def speed(cell):
        return {"tpot": 0.02 if cell.engine == "a" else 0.1, "ttft": 0.03 * cell.swept["concurrency"]}

    suite = goal_suite({"a": {}, "b": {}}, CHAT | {"concurrency": [2, 5, 10]})
    (found,) = FormulaRun(tmp_path, suite, speed).run().recommendations
    assert (found.engine, found.load, found.runner_up) == ("a", {"concurrency": 5}, "b at concurrency=5")
    assert [each.outcome.code for each in found.settings[:2]] == ["best", "other_load"]


def test_a_setting_must_meet_the_slo_at_every_swept_length(tmp_path):
    def speed(cell):
        per_token = {"short-only": 0.001, "both": 0.0001}[cell.engine]
        return {
            "tpot": 0.01 if cell.engine == "short-only" else 0.05,
            "ttft": per_token * cell.swept["input_len"],
        }

    suite = goal_suite({"short-only": {}, "both": {}}, CHAT | {"workload": {"input_len": [10, 1000]}})
    (found,) = FormulaRun(tmp_path, suite, speed).run().recommendations
    assert (found.engine, found.verdict, len(found.settings[0].rows)) == ("both", "only", 2)
    assert found.value == pytest.approx(44 / (0.501 * 0.6) ** 0.5, rel=0.01)


def test_each_timed_test_is_answered_and_bench_report_answers_again(tmp_path):
    def speed(cell):
        return {"tpot": 0.01 if (cell.engine == "a[x=2]") == (cell.test_name == "chat") else 0.02}

    suite = goal_suite({"a": {"x": [1, 2]}}, CHAT, {"name": "bulk", "type": "throughput"}, repeats=1)
    found = FormulaRun(tmp_path, suite, speed).run().recommendations
    assert [(each.test_name, each.engine) for each in found] == [("chat", "a[x=2]"), ("bulk", "a[x=1]")]
    assert "no_slo" in codes(found[1])
    stored = (tmp_path / "summary.json").read_bytes()
    (tmp_path / "summary.json").unlink()
    assert invoke("report", tmp_path).exit_code == 0 and (tmp_path / "summary.json").read_bytes() == stored


def test_a_shell_reads_the_command_as_the_words_that_ran():
    words = ['{"a": "$(echo b)"}', "it's `x`; y", "", "~/m", "a~b", "${TOKEN}/c d"]
    command = shell_command(ServerFacts(command=["printf", r"%s\n", *words], env={"A": "b c"}))
    env = {"HOME": "/home/a b", "TOKEN": "t *", "PATH": "/usr/bin:/bin"}
    said = subprocess.run(["sh", "-c", command], env=env, capture_output=True, text=True).stdout
    assert said.splitlines() == [*words[:3], "/home/a b/m", "a~b", "t */c d"]


@pytest.mark.parametrize(
    ("goal", "said"),
    [
        ({}, "either maximize or minimize"),
        ({"maximize": "output_througput"}, "did you mean 'output_throughput'"),
        ({"maximise": "output_throughput"}, "did you mean 'maximize'"),
        ({"maximize": "median_ttft_ms"}, "write minimize"),
        ({"minimize": "p97_ttft_ms"}, "needs 97 among the suite's percentiles"),
        ({"maximize": "request_goodput"}, "needs a test with an slo"),
        ({"maximize": "capacity_qps"}, "needs a test of type capacity"),
        ({"minimize": "cost_per_million_tokens"}, "needs a price_per_hour"),
        ({"maximize": "output_throughput", "attainment": 95}, "goal.attainment"),
        ({"maximize": "output_throughput", "max_accuracy_drop": 2}, "goal.max_accuracy_drop"),
    ],
)
def test_a_goal_that_cannot_be_answered_is_refused(write_suite, goal, said):
    with pytest.raises(BadInput, match=said):
        read_suite(write_suite({"a": {"kind": "vllm"}}, goal=goal))


def test_a_capacity_test_searches_with_the_goals_attainment_unless_it_has_its_own():
    test = {"name": "a", "type": "capacity", "slo": {"ttft_ms": 9}}
    suite = goal_suite({"a": {}}, test, test | {"name": "b", "attainment": 0.5}, goal={"attainment": 0.99})
    assert [test.attainment for test in suite.tests] == [0.99, 0.5]


def test_accuracy_at_another_precision_says_nothing_of_a_setting(tmp_path):
    class QuantisedWhenTimed(FormulaRun):
        def record(self, cell, repeat):
            record = super().record(cell, repeat)
            if (cell.engine, cell.test_name) == ("fast", "chat"):
                record.info.server.work_settings = {"quantization": "int4"}
            return record

    suite = goal_suite({"fast": {}, "slower": {}}, CHAT, QUIZ)
    run = QuantisedWhenTimed(tmp_path, suite, lambda cell: {"tpot": len(cell.engine) / 1e3}, lambda cell: 0.8)
    assert outcomes(run.run().recommendations[0]) == {"slower": "best", "fast": "accuracy_unknown"}


def test_synthetic_acceptance_is_never_recommended_and_is_labelled(tmp_path):
    class Drafting(FormulaRun):
        def record(self, cell, repeat):
            record = super().record(cell, repeat)
            record.info.server.synthetic_acceptance_length = 3.39 if cell.engine == "faked" else None
            record.info.server.speculates = True
            return record

    suite = goal_suite({"real": {}, "faked": {}}, baseline="faked")
    (found,) = Drafting(tmp_path, suite, lambda cell: {"tpot": 0.01 / len(cell.engine)}).run().recommendations
    assert outcomes(found) == {"real": "best", "faked": "synthetic_acceptance"}
    assert "| faked (synthetic acceptance 3.39) |" in report_markdown(paceline_bench.load(tmp_path))


@pytest.mark.parametrize(("queues", "verdict"), [((0, 3), "untested"), ((0, 0), "tie")])
@pytest.mark.parametrize("search", [{}, {"max_trials": 2}])
def test_a_figure_of_zero_is_the_least(tmp_path, queues, verdict, search):
    class Queueing(FormulaRun):
        def record(self, cell, repeat):
            record = super().record(cell, repeat)
            record.info.measured["max_waiting_requests"] = queues[cell.engine == "b"]
            return record

    suite = goal_suite({"a": {}, "b": {}}, goal={"minimize": "max_waiting_requests"} | search)
    summary = Queueing(tmp_path, suite, lambda cell: {"tpot": 0.01}).run()
    (found,) = summary.recommendations
    assert (found.engine, found.value, found.verdict) == ("a", 0, verdict)
    run = paceline_bench.load(tmp_path)
    assert run.summary.recommendations == [found] and "since a figure is zero" in report_markdown(run)


def test_a_latency_that_is_minimised_over_loads_says_that_the_lightest_wins(answer):
    test = CHAT | {"concurrency": [1, 4]}
    found = answer({"a": {"tpot": 0.01}}, test, goal={"minimize": "median_tpot_ms"})
    assert "latency_across_loads" in codes(found)


@pytest.mark.parametrize(
    ("test", "top", "said"),
    [
        (CHAT, {"baseline": "a[batch_size=3]"}, r"no variant of a, such as 'a\[batch_size=1\]'"),
        ({"name": "t", "type": "latency", "batch_size": [1, 8]}, {}, "both sweep batch_size"),
        (
            {"name": "t", "type": "capacity", "slo": {"ttft_ms": 9}},
            {"goal": {"maximize": "capacity_sessions"}},
            'with "unit": "sessions"',
        ),
    ],
)
def test_a_suite_that_would_get_a_misleading_answer_is_refused(test, top, said):
    with pytest.raises(ValueError, match=said):
        expand(goal_suite({"a": {"batch_size": [1, 2]}}, test, **top))
