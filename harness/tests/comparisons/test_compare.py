from functools import partial

import numpy as np
import pytest
from answering_server import invoke
from made_runs import MadeRun
from scipy import stats

from paceline_bench.comparisons import regression
from paceline_bench.comparisons.history import read_history
from paceline_bench.comparisons.rankings import rankings
from paceline_bench.errors import BadInput
from paceline_bench.report.history_page import steps_table
from paceline_bench.results.rows import Hardware, Provenance, Row, Summary, read_summary
from paceline_bench.results.statistics import find_steps, holm, mcnemar_test, welch_ratio
from paceline_bench.results.summary import write_summary

STEADY = np.array([0.02, 0.0201, 0.0199])


def test_the_statistics_agree_with_scipy():
    a, b = [10.0, 11, 10.4, 9.7], [8.0, 9.5, 8.8]
    ratio, welch = (
        welch_ratio(stats.gmean(a) / stats.gmean(b), a, b),
        stats.ttest_ind(np.log(a), np.log(b), equal_var=False),
    )
    assert ratio.interval == pytest.approx(tuple(np.exp(welch.confidence_interval())))
    assert ratio.p_value == pytest.approx(welch.pvalue)
    assert mcnemar_test(2, 11) == pytest.approx(2 * (1 + 13 + 78) / 2**13)
    assert holm([0.012, 0.002, None, 0.02, 0.5, 0.021]) == [True, True, False, False, False, False]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("metric", "change", "least", "most"),
    [
        ("median_tpot_ms", 1, 0, 0.05),
        ("median_tpot_ms", 1.1, 0.85, 1),
        ("median_tpot_ms", 1.15, 0.99, 1),
        ("output_throughput", 1, 0, 0.05),
        ("output_throughput", 1 / 1.1, 0.85, 1),
    ],
)
def test_alarms_with_3_percent_noise_5_repeats_and_5_comparisons(monkeypatch, metric, change, least, most):
    rng = np.random.default_rng(1)

    def simulate(first_row_factor):
        rows = []
        for index, factor in enumerate([first_row_factor, 1, 1, 1, 1]):
            values = (100 * factor * rng.normal(1, 0.03, 5)).tolist()
            names = dict.fromkeys(("id", "case", "engine", "test_name", "model"), str(index))
            figures = {metric: sum(values) / 5, "repeats": [{metric: value} for value in values]}
            rows.append(Row(**names, **figures, type="serving", status="ok", valid=True, headline=[metric]))
        return Summary(run=Provenance(name="", started=""), rows=rows)

    monkeypatch.setattr(regression, "read_summary", simulate)
    results = [regression.check_regression(1, change, 0.03) for _ in range(500)]
    called_different = [any(each.significant for each in result.comparisons) for result in results]
    share = np.mean(called_different if change == 1 else [r.regressed(r.comparisons[0]) for r in results])
    print(f"{metric} changed by {change:.3f}: alarms in {share:.1%}")
    assert least <= share <= most


@pytest.mark.parametrize(
    ("factor", "repeats", "options", "verdict", "status"),
    [
        (1.15, 3, [], "slower: REGRESSION", 1),
        (1.15, 3, ["--threshold", "20"], "slower", 0),
        (1.025, 3, [], "no clear difference", 0),
        (0.8, 3, [], "faster", 0),
        (1.002, 3, [], "no clear difference", 0),
        (2, 1, [], "cannot tell", 0),
    ],
)
def test_verdicts(tmp_path, factor, repeats, options, verdict, status):
    old = MadeRun(tmp_path / "old", repeats).timed("a").write()
    new = MadeRun(tmp_path / "new", repeats).timed("a", tpots=factor * STEADY).write()
    result = invoke("compare", old, new, *options, "--markdown", tmp_path / "said.md")
    assert result.exit_code == status
    assert f"| {1 / factor:.2f}×" in (said := (tmp_path / "said.md").read_text()) and f"| {verdict} |" in said


def test_only_headline_metrics_set_the_exit_status(tmp_path):
    old = MadeRun(tmp_path / "old").timed("a").write()
    result = invoke("compare", old, MadeRun(tmp_path / "new").timed("a", ttft=0.5).write(), "--all")
    assert result.exit_code == 0
    assert any("Median TTFT" in line and "slower" in line for line in result.output.splitlines())


def test_a_row_that_became_invalid_fails_and_gets_no_ratio(tmp_path):
    old = MadeRun(tmp_path / "old").timed("a").timed("b").write()
    new = MadeRun(tmp_path / "new").timed("a").timed("b", tpots=STEADY / 2, failed=1).write()
    result = regression.check_regression(old, new, 0.03)
    assert result.failed and [change.row.engine for change in result.comparisons] == ["a"]
    assert "http_500" in result.uncompared["b/chat"]
    assert not regression.check_regression(old, new, 0.03, engine="a").failed


def test_the_speed_of_a_wrong_engine_is_neither_compared_nor_followed(tmp_path):
    old = MadeRun(tmp_path / "old").timed("a").write()
    new = MadeRun(tmp_path / "new").timed("a", tpots=STEADY / 2).failed_fidelity("a").write()
    result = regression.check_regression(old, new, 0.03)
    assert result.failed and not result.comparisons and "fidelity" in result.uncompared["a/chat"]
    assert [point.value for point in read_history(tmp_path, 0.03).series[0].points] == [pytest.approx(20)]


@pytest.mark.parametrize(("lost", "verdict"), [(2, "no clear difference"), (12, "less accurate")])
def test_accuracy_is_compared_question_by_question(tmp_path, lost, verdict):
    old = MadeRun(tmp_path / "old").scored("a", [0] + [1] * 39).write()
    new = MadeRun(tmp_path / "new").scored("a", [1] * (40 - lost) + [0] * lost).write()
    result = regression.check_regression(old, new, 0.03)
    (found,) = result.comparisons
    assert (len(found.answers.gained), len(found.answers.lost), found.verdict) == (1, lost, verdict)
    assert result.failed == (lost == 12)


def test_a_fall_in_accuracy_is_not_excused_by_a_lost_prompt_token(tmp_path):
    old = MadeRun(tmp_path / "old").scored("a", [1] * 20, prompt_tokens=10).write()
    new = MadeRun(tmp_path / "new").scored("a", [0] * 20, prompt_tokens=9).write()
    assert regression.check_regression(old, new, 0.03).failed


def test_a_search_may_leave_out_an_engine_but_not_a_test(tmp_path):
    searched = {"suite": {"goal": {"maximize": "output_throughput", "max_trials": 2}}}
    old = MadeRun(tmp_path / "old").timed("a").timed("b").timed("a", "long").write()
    new = MadeRun(tmp_path / "new", **searched).timed("a").write()
    assert regression.check_regression(old, new, 0.03).vanished == ["a/long"]


def test_a_run_that_lost_its_answers_is_refused(tmp_path):
    old, new = (MadeRun(tmp_path / name).scored("a", [name == "old"] * 9).write() for name in ("old", "new"))
    next(new.glob("samples/*")).unlink()
    with pytest.raises(OSError, match="new/samples/a-quiz"):
        regression.check_regression(old, new, 0.03)


@pytest.mark.parametrize("key", ["scores", "score_metric", "higher_is_better"])
def test_a_score_that_lost_a_part_is_named(tmp_path, key):
    old, new = (MadeRun(tmp_path / name).scored("a", [True] * 9).write() for name in ("old", "new"))
    (new / "summary.json").write_text((new / "summary.json").read_text().replace(f'"{key}"', '"other"'))
    with pytest.raises(BadInput, match=r"new/summary.json is damaged: rows.0: .*a score needs"):
        regression.check_regression(old, new, 0.03)
    assert [why[:4] for why in read_history(tmp_path, 0.03).unread] == ["new:"]


def test_a_run_with_nothing_valid_fails_and_the_one_that_mends_it_passes(tmp_path):
    broken, sound = (MadeRun(tmp_path / str(failed)).timed("a", failed=failed).write() for failed in (1, 0))
    assert regression.check_regression(broken, broken, 0.03).failed
    assert not regression.check_regression(broken, sound, 0.03).failed


def test_differences_between_the_runs_are_named(tmp_path):
    def made(name, cores, torch, length):
        suite = {"tests": [{"name": "chat", "workload": {"input_len": length}}]}
        about = {"hardware": Hardware(cores=cores), "versions": {"torch": torch}, "suite": suite}
        return MadeRun(tmp_path / name, **about).timed("a").write()

    assert regression.check_regression(
        made("old", 2, "2.11", 64), made("new", 8, "2.13", 32), 0.03
    ).differences == {
        "hardware.cores": (2, 8),
        "versions.torch": ("2.11", "2.13"),
        "suite.tests.chat.workload.input_len": (64, 32),
    }


@pytest.mark.parametrize(
    ("old_test", "new_test", "prompt", "reason"),
    [
        ({"workload": {"num_prompts": 8}}, {"workload": {"num_prompts": 80}}, 100, "80 against 8"),
        ({"qps": "trace"}, {"qps": "inf"}, 100, "not like for like: qps inf against trace"),
        ({}, {}, 200, "200 prompt tokens a request against 100"),
        ({"workload": {"path": "a"}}, {"workload": {"path": "b", "later": 1}}, 100, None),
    ],
)
def test_other_work_under_one_id_gets_no_verdict(tmp_path, old_test, new_test, prompt, reason):
    old, new = (
        MadeRun(tmp_path / name, suite={"tests": [{"name": "chat"} | test]})
        .timed("a", tpots=tpots, prompt=length)
        .write()
        for name, test, tpots, length in (
            ("old", old_test, STEADY, 100),
            ("new", new_test, 2 * STEADY, prompt),
        )
    )
    (found,) = (result := regression.check_regression(old, new, 0.03)).comparisons
    assert (found.verdict, result.failed) == (("cannot tell", False) if reason else ("slower", True))
    assert reason in found.obstacle.text if reason else found.ratio
    assert [invoke("compare", old, new, *flags).exit_code for flags in ([], ["--strict"])] == [not reason, 1]


@pytest.mark.parametrize(("slowdown", "in_doubt"), [(1.3, True), (1.01, False), (0.8, False)])
def test_a_single_pass_that_looks_worse_leaves_doubt(tmp_path, slowdown, in_doubt):
    old = MadeRun(tmp_path / "old", repeats=1).timed("a", tpots=STEADY[:1]).write()
    new = MadeRun(tmp_path / "new", repeats=1).timed("a", tpots=slowdown * STEADY[:1]).write()
    result = regression.check_regression(old, new, 0.03)
    assert (result.failed, bool(result.in_doubt)) == (False, in_doubt)


@pytest.mark.parametrize("new", [{"tpots": (0.022, 0.034, 0.026)}, {"headline": "median_ttft_ms"}])
def test_noise_or_another_headline_does_not_pass_a_strict_comparison(tmp_path, new):
    runs = MadeRun(tmp_path / "old").timed("a").write(), MadeRun(tmp_path / "new").timed("a", **new).write()
    assert invoke("compare", *runs).exit_code == 0
    strict = invoke("compare", *runs, "--strict")
    assert strict.exit_code == 1 and "may hide a regression" in strict.output


def test_a_cost_is_not_compared_across_prices(tmp_path):
    def priced(name, price):
        run = MadeRun(tmp_path / name)
        run.cell = partial(run.cell, price_per_hour=price)
        return run.timed("a", headline="cost_per_million_tokens").write()

    (found,) = regression.check_regression(priced("old", 1), priced("new", 2), 0.03).comparisons
    assert "price_per_hour 2" in found.obstacle.text


def test_an_edited_summary_is_read_as_it_stands_unless_it_contradicts_itself(tmp_path):
    old, new = (MadeRun(tmp_path / name).timed("a").write() for name in ("old", "new"))
    text = (path := new / "summary.json").read_text()
    path.write_text(text.replace('"model": "m"', '"model": "n"'))
    assert regression.check_regression(old, new, 0.03).comparisons[0].obstacle.details == {
        "differences": ["model n against m"]
    }
    path.write_text(text.replace('"status": "ok"', '"status": "invalid"'))
    with pytest.raises(BadInput, match=r"is damaged: rows.0: .*valid must be true exactly"):
        regression.check_regression(old, new, 0.03)


def test_one_start_of_a_server_is_one_measurement_of_its_time_to_ready(tmp_path):
    old, new = (
        MadeRun(tmp_path / str(s)).timed("a", headline="ready_s", measured={"ready_s": s}).write()
        for s in (10.0, 10.5)
    )
    assert [change.verdict for change in regression.check_regression(old, new, 0.03).comparisons] == [
        "cannot tell"
    ]


def test_bad_input(tmp_path):
    old, new = (MadeRun(tmp_path / name).timed(name).write() for name in "ab")
    for words, said in (
        ([old, new], "no row in common"),
        ([old, tmp_path], "is not a run's folder"),
        ([old, old, "--threshold", "0.05"], "write 5% or 0.05%"),
        ([old, old, "--threshold", "-3"], "must be a percentage"),
    ):
        with pytest.raises(BadInput, match=said):
            invoke("compare", *words)


@pytest.mark.parametrize(("nights", "repeats", "drift"), [(2, 5, 0), (30, 1, 0), (30, 3, 0.03)])
def test_steps_are_found_and_noise_is_not(nights, repeats, drift):
    rng = np.random.default_rng(0)

    def steps(factor):
        levels = np.where(np.arange(nights) < nights // 2, 1, factor) * rng.normal(1, drift, nights)
        return find_steps(levels[:, None] * rng.normal(1, 0.03, (nights, repeats)), 0.03)

    assert sum(bool(steps(1)) for _ in range(50)) <= 2
    assert sum(nights // 2 in steps(1.25) for _ in range(50)) >= 45


def test_history_draws_no_step_between_ways_of_timing(tmp_path):
    for name, tpots in (("http", STEADY), ("in_process", STEADY / 2)):
        path = MadeRun(tmp_path / name).timed("a", tpots=tpots).write() / "summary.json"
        path.write_text(path.read_text().replace('"http"', f'"{name}"'))
    assert [series.steps for series in read_history(tmp_path, 0.03).series] == [{}, {}]


def test_a_history_draws_every_series_however_many(tmp_path):
    made = MadeRun(tmp_path / "night", repeats=1)
    for number in range(61):
        made.timed("a", str(number), count=1)
    invoke("history", made.write().parent)
    page = (tmp_path / "history.html").read_text()
    assert "49 to 61 of 61" in page and page.count("<figure") == 61


@pytest.mark.parametrize(("nights", "is_too_short"), [(5, True), (6, False)])
def test_history_says_when_it_cannot_see_a_step_yet(tmp_path, nights, is_too_short):
    for night in range(nights):
        made = MadeRun(tmp_path / str(night), repeats=1, started=f"2026-03-0{night + 1}T02:00:00+00:00")
        made.timed("a", tpots=[0.02]).write()
    assert ("cannot show a step yet" in invoke("history", tmp_path).output) == is_too_short


def test_history_goes_by_date_and_marks_the_commit(tmp_path):
    for night in range(8):
        about = {"started": f"2026-03-0{night + 1}T02:00:00+00:00", "commit": f"c{night}"}
        tpots = STEADY * (1.2 if night >= 5 else 1)
        MadeRun(tmp_path / str(9 - night), **about).timed("a", tpots=tpots, failed=int(night == 2)).write()
    (tmp_path / "damaged").mkdir()
    (tmp_path / "damaged" / "summary.json").write_text("{")
    (series,) = read_history(tmp_path, 0.03).series
    assert [point.run_index for point in series.points] == [0, 1, 3, 4, 5, 6, 7]
    assert series.steps == {4: pytest.approx(1.2)}
    result = invoke("history", tmp_path)
    assert "Left out damaged" in result.output
    assert any(
        {"2026-03-06", "c4..c5", "+20.0%", "worse"} <= set(line.split())
        for line in result.output.splitlines()
    )
    assert "c4..c5" in (tmp_path / "history.html").read_text()


@pytest.mark.parametrize(
    ("old", "new", "said", "status"),
    [
        ([5, 5.1, 4.9], [0, 0, 0], "| down to zero | slower: REGRESSION |", 1),
        ([5], [0], "| down to zero | slower: REGRESSION |", 1),
        ([0, 0, 0], [5, 5.1, 4.9], "| up from zero | faster |", 0),
        ([0, 0, 0], [0, 0, 0], "| zero in both | no clear difference |", 0),
        ([0, 0, 0.3], [0, 0, 0], "| down to zero | no clear difference |", 0),
        ([5, 5, 5, 5, 5], [0, 2, 2, 2, 4], "| 0.40× as fast | slower: REGRESSION |", 1),
    ],
)
def test_a_goodput_of_zero_is_a_figure(tmp_path, old, new, said, status):
    for name, values in (("old", old), ("new", new)):
        names = dict.fromkeys(("id", "case", "engine", "test_name", "model"), "a")
        figures = {"request_goodput": np.mean(values), "repeats": [{"request_goodput": n} for n in values]}
        row = Row(**names, **figures, type="serving", status="ok", valid=True, headline=["request_goodput"])
        (tmp_path / name).mkdir()
        run = Provenance(name="", started="2026-01-01T00:00:00+00:00")
        write_summary(tmp_path / name, Summary(run=run, rows=[row]))
    result = invoke("compare", tmp_path / "old", tmp_path / "new", "--markdown", tmp_path / "said.md")
    assert said in (tmp_path / "said.md").read_text() and result.exit_code == status
    assert "no figure" not in result.output and ("two starts" in result.output) == (len(old) == 1)
    assert invoke("history", tmp_path).exit_code == 0


def test_a_row_that_is_not_ranked_names_the_metric(tmp_path):
    made = MadeRun(tmp_path).timed("a", headline="energy_j", measured={"energy_j": 0})
    (ranking,) = rankings(read_summary(made.timed("b", headline="energy_j").write()))
    assert ranking.left_out == {"a": "Total energy is zero", "b": "Total energy was not measured"}


def test_a_step_names_a_few_of_many_changes_and_counts_the_rest(tmp_path):
    MadeRun(tmp_path / "old").timed("a").write()
    later = {"started": "2026-01-02T00:00:00+00:00", "versions": dict.fromkeys("abcdefghij", "2")}
    MadeRun(tmp_path / "new", **later).timed("a", tpots=2 * STEADY).write()
    assert steps_table(read_history(tmp_path, 0.03)).lines[0][-1].endswith("versions.f and 4 more")
