"""Picks the best setting of each timed test, and says how surely and why each other lost."""

import math

from paceline_bench.comparisons.comparison import compare_figures
from paceline_bench.goal.axes import stated_load
from paceline_bench.goal.candidates import Candidate, candidates, required_attainment
from paceline_bench.goal.caveats import caveats
from paceline_bench.goal.command import shell_command
from paceline_bench.results.headlines import describe
from paceline_bench.results.recommendation import Margin, Recommendation, Setting
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.remarks import CLIENT_LIMITED, Remark
from paceline_bench.results.rows import Summary
from paceline_bench.suite.goal import Goal

TOO_SMALL_TO_MATTER = 1.01
"""A lead below this ratio is a tie, however sure it is."""
TOO_SMALL_WITHOUT_INTERVAL = 1.05
"""Two starts of one server often differ by this much, so a smaller lead that nothing tested is a tie."""
MIN_SHARE_COMPLETED = 0.8
"""Of the arrival rate. Even a server that keeps up stays below 1, as a pass awaits its last reply."""


def recommend(summary: Summary, goal: Goal) -> list[Recommendation]:
    tests = dict.fromkeys(row.test_name for row in summary.rows if row.type not in QUALITY_TYPES)
    return [_recommendation(summary, name, goal) for name in tests]


def _recommendation(summary: Summary, test_name: str, goal: Goal) -> Recommendation:
    found = candidates(summary, test_name, goal)
    slo = found[0].row.slo
    answer = Recommendation(
        test_name=test_name,
        verdict="none",
        metric=goal.metric,
        slo=slo,
        required_attainment=required_attainment(summary.run, test_name, goal) if slo else None,
    )
    ruled_out = [_setting(each, goal, each.objection) for each in found if each.objection]
    if qualified := [each for each in found if not each.objection]:
        # The best of many trials is partly luck, so a trial wins only if nothing was measured afresh.
        winner = min(qualified, key=lambda each: each.is_trial)
        _name_winner(answer, winner, [each for each in qualified if each is not winner], goal)
        runner_up = next((each for each in qualified if each.name == answer.runner_up), None)
        answer.settings += ruled_out
        answer.caveats = caveats(answer, winner, runner_up, goal)
        _allow_for_missing_passes(answer, found)
        _allow_for_a_short_pass(answer, winner)
    else:
        answer.settings = ruled_out
    _allow_for_unranked_rivals(answer, found)
    return answer


def _allow_for_missing_passes(answer: Recommendation, found: list[Candidate]) -> None:
    """A setting that was not measured to the end may be the best. One that never starts is not."""
    unfinished = [each.name for each in found if each.has_remark("unfinished")]
    started_only_sometimes = [
        each.name for each in found if each.has_remark("server_did_not_start") and each.value(answer.metric)
    ]
    if missing := list(dict.fromkeys(unfinished + started_only_sometimes)):
        text = f"Passes are missing for {len(missing)} of the settings, which may be better. Use --resume."
        answer.caveats.insert(0, Remark.of("settings_lack_passes", text, settings=missing))
    if unfinished and answer.verdict != "tie":
        answer.verdict = "untested"


def _allow_for_a_short_pass(answer: Recommendation, winner: Candidate) -> None:
    """A server can meet its SLO at a rate that it cannot keep up, if the pass ends before the queue grows."""
    for row in winner.rows if "qps" in answer.load else ():
        wanted = row.metrics.get("target_qps")
        done = row.metrics.get("session_throughput") or row.metrics.get("request_throughput")
        if wanted and done and done < MIN_SHARE_COMPLETED * wanted:
            text = (
                f"It completed {done:.3g} a second, of the {wanted:.3g} that arrived, so it may not keep up. "
                "Raise `num_prompts`, or give the test a `duration_s`."
            )
            answer.caveats.insert(0, Remark.of("rate_not_sustained", text, completed=done, arrived=wanted))
            answer.verdict = "tie" if answer.tied else "untested"
            return


def _allow_for_unranked_rivals(answer: Recommendation, found: list[Candidate]) -> None:
    """A server that was ruled out by how it was measured, and by no fault of its own, may be the best."""
    ranked = {each.server for each in found if not each.objection}
    unranked = {each.server: each for each in found if each.server not in ranked and _remedy(each)}
    for each in unranked.values():
        text = f"{each.name} could not be ranked, and may be better. {_remedy(each)}"
        answer.caveats.insert(0, Remark.of("rival_not_ranked", text, setting=each.name))
    if unranked and answer.verdict not in ("tie", "none"):
        answer.verdict = "untested"


def _remedy(candidate: Candidate) -> str | None:
    """Say how to measure a setting that its test ruled out. Return None if the fault is its own."""
    problems = {each.code for row in candidate.rows for each in row.remarks if each.text in row.problems}
    if problems == {CLIENT_LIMITED}:
        return "The load client could not keep up with it: give the client more cores."
    if not candidate.objection or candidate.objection.code != "unequal_work":
        return None
    if candidate.has_remark("unequal_output_lengths"):
        return "To make the work equal, give the workload `ignore_eos` and an `output_len`."
    return "Give both the same work."


def _name_winner(answer: Recommendation, winner: Candidate, others: list[Candidate], goal: Goal) -> None:
    answer.engine, answer.value = winner.row.engine, winner.value(goal.metric)
    answer.load = stated_load(winner.row)
    answer.command, answer.url = shell_command(winner.row.server), winner.row.server.url
    best = Remark.of("best", "It is the best of the settings that qualify.")
    answer.settings.append(_setting(winner, goal, best))

    margins: list[Margin] = []
    for other in others:
        margin = _margin(winner, other, goal.metric)
        # A noisy setting that is behind a clear loser is no rival of the winner.
        if margin.verdict == "tie" and any(m.verdict == "clear" and m.ratio < margin.ratio for m in margins):
            margin.verdict = "untested"
        # A tie says that either will do, which is not known of a setting whose accuracy is untested.
        if margin.verdict == "tie" and _awaits_accuracy_test(other, winner):
            margin.verdict = "untested"
        answer.settings.append(_setting(other, goal, _outcome(winner, other, margin, goal), margin))
        if other.server == winner.server:  # It is the same thing to deploy, so it is no rival either.
            continue
        margins.append(margin)
        if margin.verdict == "tie":
            answer.tied.append(other.name)
        if not answer.margin:
            answer.runner_up, answer.margin = other.name, margin
    answer.verdict = "tie" if answer.tied else answer.margin.verdict if answer.margin else "only"


def _awaits_accuracy_test(other: Candidate, winner: Candidate) -> bool:
    """A search tests the accuracy of its leaders only."""
    return other.is_trial and other.accuracy.drop is None and winner.accuracy.drop is not None


def _margin(winner: Candidate, other: Candidate, metric: str) -> Margin:
    """Test the lead by itself. To win, a setting must beat every rival, so no correction is needed."""
    ours, theirs = winner.value(metric) or 0, other.value(metric) or 0
    if not (ours and theirs):
        return _margin_with_a_zero(ours, theirs)
    comparison = compare_figures(winner, other, metric)
    assert comparison.ratio
    ratio, interval, _ = comparison.ratio
    low, high = interval or (None, None)
    if low is not None:
        is_clear = (low > 1 or comparison.significant) and ratio >= TOO_SMALL_TO_MATTER
        return Margin(ratio=ratio, low=low, high=high, verdict="clear" if is_clear else "tie")
    if max(ratio, 1 / ratio) < TOO_SMALL_WITHOUT_INTERVAL:
        return Margin(ratio=ratio, verdict="tie")
    return Margin(ratio=ratio, verdict="clear" if comparison.significant and ratio > 1 else "untested")


def _margin_with_a_zero(ours: float, theirs: float) -> Margin:
    """A minimised figure may be zero, as of a queue that never formed. That gives no ratio to test."""
    if ours == theirs:
        return Margin(ratio=1, verdict="tie")
    return Margin(ratio=math.inf if ours < theirs else 0, verdict="untested")


def _outcome(winner: Candidate, other: Candidate, margin: Margin, goal: Goal) -> Remark:
    metric = describe(goal.metric)
    figures = f"{metric.text(other.value(goal.metric))} against {metric.text(winner.value(goal.metric))}"
    if other.server == winner.server:
        return Remark.of("other_load", f"It is the winner's server at another load: {figures}.")
    if margin.verdict == "tie":
        return Remark.of("tie", f"It is too close to the winner to call: {figures}.")
    if margin.ratio < 1:
        return Remark.of("not_confirmed", f"Its one trial was better, but was never repeated: {figures}.")
    if margin.ratio < TOO_SMALL_WITHOUT_INTERVAL and _awaits_accuracy_test(other, winner):
        return Remark.of(
            "not_confirmed", f"Its one trial was close, but its accuracy is untested: {figures}."
        )
    return Remark.of("behind", f"The winner is {lead_text(margin.ratio, goal.metric)}.")


def lead_text(ratio: float, metric: str) -> str:
    """Word a lead in the metric's own terms, as "12% higher" or "11% lower"."""
    if not ratio:
        return "higher"
    change = ratio - 1 if describe(metric).higher_is_better else 1 / ratio - 1
    return f"{abs(change):.{1 if abs(change) < 0.1 else 0}%} {'lower' if change < 0 else 'higher'}"


def _setting(candidate: Candidate, goal: Goal, outcome: Remark, margin: Margin | None = None) -> Setting:
    return Setting(
        name=candidate.name,
        engine=candidate.row.engine,
        model=candidate.row.model,
        load=stated_load(candidate.row),
        rows=[row.id for row in candidate.rows],
        value=candidate.value(goal.metric),
        attainment=candidate.attainment,
        accuracy_drop=candidate.accuracy.drop,
        qualifies=not candidate.objection,
        margin=margin,
        outcome=outcome,
    )
