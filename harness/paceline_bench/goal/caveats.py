"""What a reader should know before they act on a recommendation."""

from collections.abc import Iterator

from paceline_bench.goal.candidates import Candidate
from paceline_bench.goal.slo import share_text
from paceline_bench.results.headlines import LATENCY
from paceline_bench.results.recommendation import Recommendation, Setting
from paceline_bench.results.remarks import Remark
from paceline_bench.results.statistics import wilson_interval
from paceline_bench.suite.allow_list import HIDDEN
from paceline_bench.suite.goal import Goal

NO_INTERVAL = "no_interval"
NO_ACCURACY_REFERENCE = "no_accuracy_reference"
NOT_MEASURED_AFRESH = "not_measured_afresh"


def caveats(
    answer: Recommendation, winner: Candidate, runner_up: Candidate | None, goal: Goal
) -> list[Remark]:
    return [
        *_on_the_search(answer, winner),
        *_on_the_load(answer),
        *_on_the_interval(answer, winner, runner_up),
        *_on_the_slo(answer, winner),
        *_on_accuracy(winner, goal),
        *_on_the_command(answer, winner),
    ]


def _on_the_search(answer: Recommendation, winner: Candidate) -> Iterator[Remark]:
    better = [each.name for each in answer.settings if _did_better_unconfirmed(each)]
    if winner.is_trial:
        text = "The search ended before it measured the winner afresh, so its figure may flatter it."
        yield Remark.of(NOT_MEASURED_AFRESH, text)
    elif better:
        text = f"{better[0]} did better in its one trial, but the search ended before it could repeat that."
        yield Remark.of("better_trial", text, settings=better)


def _did_better_unconfirmed(setting: Setting) -> bool:
    return setting.outcome.code == "not_confirmed" and setting.margin is not None and setting.margin.ratio < 1


def _on_the_load(answer: Recommendation) -> Iterator[Remark]:
    if answer.tied and "qps" in answer.load and answer.metric.endswith(("_throughput", "_goodput")):
        text = "All servers that keep up with a rate have its throughput: try higher rates, or capacity."
        yield Remark.of("limited_by_rate", text)
    if LATENCY.fullmatch(answer.metric) and any(each.load != answer.load for each in answer.settings):
        text = "A lighter load has lower latencies. To compare servers at your own load, test only that one."
        yield Remark.of("latency_across_loads", text)


def _on_the_interval(
    answer: Recommendation, winner: Candidate, runner_up: Candidate | None
) -> Iterator[Remark]:
    if not runner_up or not answer.margin or answer.margin.low is not None:
        return
    if not (answer.value and runner_up.value(answer.metric)):
        yield Remark.of(NO_INTERVAL, "There is no confidence interval, since a figure is zero.")
        return
    started_once = min(len(each.samples(answer.metric)) for each in (winner, runner_up)) < 2
    if winner.is_trial or runner_up.is_trial:
        why = "the search did not measure both afresh. Give it more time to confirm"
    elif not started_once and (disturbance := winner.disturbance or runner_up.disturbance):
        why = f"the run was disturbed ({disturbance.short_text.lower()}). Run it again to confirm"
    else:
        why = "each server was started only once. Set repeats to 3, interleaved, to confirm"
    yield Remark.of(NO_INTERVAL, f"There is no confidence interval, since {why}.")


def _on_the_slo(answer: Recommendation, winner: Candidate) -> Iterator[Remark]:
    share, required = winner.attainment, answer.required_attainment
    if share is None or required is None:
        yield Remark.of("no_slo", "The test has no slo, so nothing limits the latency.")
        return
    count = min(row.num_judged for row in winner.rows)
    too_few_to_miss_one = count * (1 - required) < 1 - 1e-9
    if count and required < 1 and (share < 1 or too_few_to_miss_one):
        low = wilson_interval(share, count).low
        if low < required:
            requests = f"{count:,} requests" if count > 1 else "one request"
            text = f"With {requests}, its true SLO attainment may be as low as {share_text(low)}."
            yield Remark.of("few_requests", text, requests=count, low=low)


def _on_accuracy(winner: Candidate, goal: Goal) -> Iterator[Remark]:
    questions = winner.accuracy.questions
    if winner.accuracy.drop is None:
        yield Remark.of("accuracy_not_tested", "No accuracy test ran on it.")
    elif winner.accuracy.lacks_reference:
        text = "Its accuracy could not be held against the baseline's or, without one, any other engine's."
        yield Remark.of(NO_ACCURACY_REFERENCE, text)
    if questions and 0 < questions * goal.max_accuracy_drop < 1:
        text = f"An accuracy test has only {questions} questions, so one answer outweighs max_accuracy_drop."
        yield Remark.of("few_questions", text, questions=questions)


def _on_the_command(answer: Recommendation, winner: Candidate) -> Iterator[Remark]:
    if HIDDEN in (answer.command or ""):
        text = f"Replace {HIDDEN} in the command with the suite's value, which the run did not store."
        yield Remark.of("command_incomplete", text)
    if winner.row.server.parts:
        yield Remark.of(
            "command_has_parts", "The other processes also need the env that the suite gives them."
        )
