"""The `tool_calls` test: asks each case whole and streamed, and gives each check a score."""

import hashlib
import json
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from paceline_bench.accuracy.completions import Unsupported, in_parallel
from paceline_bench.accuracy.stored import Question, Questions
from paceline_bench.accuracy.tool_calls.builtin_cases import builtin_cases
from paceline_bench.accuracy.tool_calls.chat_replies import FAILED, ChatReply, ask
from paceline_bench.accuracy.tool_calls.checks import check_case, difference
from paceline_bench.engines.server import Server
from paceline_bench.errors import REFUSALS, ServerError
from paceline_bench.results.records import PassInfo
from paceline_bench.results.remarks import Remark
from paceline_bench.results.statistics import wilson_interval
from paceline_bench.suite.accuracy import ToolCallMetric, ToolCallsTest
from paceline_bench.suite.tool_call_cases import Case, read_cases

METRICS = get_args(ToolCallMetric)


@dataclass
class Outcome:
    """One case, its replies, and what the checks found."""

    case: Case
    whole: ChatReply
    streamed: ChatReply
    is_repeatable: bool
    results: dict[str, str]
    """For each metric that applies to the case, its fault or ""."""


def run_cases(test: ToolCallsTest, server: Server, info: PassInfo) -> Questions:
    """Put the test's scores in `info`, and return every case with its reply."""
    if "chat" not in server.capabilities.endpoints:
        raise Unsupported("the server has no chat route")
    cases = read_cases(test.path, test.limit) if test.path else builtin_cases()[: test.limit]
    outcomes = in_parallel(partial(_run_case, test, server), cases, test.concurrency)
    _require_tool_support(outcomes)
    scores = {metric: _score(outcomes, metric) for metric in METRICS}
    info.measured |= {
        "task": test.path.name if test.path else "built-in cases (model-written)",
        "score": scores[test.metric]["value"],
        "score_metric": test.metric,
        "scores": scores,
        "questions": len(cases),
        "asked_through": "chat",
        "chat_template": "server",
        "cut_answers": sum(outcome.whole.is_cut for outcome in outcomes),
        "max_answer_tokens": test.max_tokens,
    }
    if counts := [count for outcome in outcomes if (count := outcome.whole.prompt_tokens)]:
        info.measured |= {"prompt_tokens": sum(counts), "longest_prompt_tokens": max(counts)}
    info.cell.headline = ["score"]
    if not scores[test.metric]["questions"]:
        info.problems.append(Remark.of("no_case_scored", f"No case has a score in {test.metric}."))
    info.notes += _notes(outcomes, test.max_tokens)
    return Questions(questions=[_question(index, each, test.metric) for index, each in enumerate(outcomes)])


def _run_case(test: ToolCallsTest, server: Server, case: Case) -> Outcome:
    settings = {"temperature": 0, "max_tokens": test.max_tokens} | test.sampling
    fields = case.request_fields() | {key: value for key, value in settings.items() if value is not None}
    send = partial(ask, server, fields, timeout_s=test.timeout_s)
    whole, streamed, is_repeatable = send(stream=False), send(stream=True), True
    if difference(whole, streamed) and not (whole.error or streamed.error):
        # The stream met a warm prefix cache, which can change a greedy reply. So will a second whole one.
        is_repeatable = not difference(whole, send(stream=False))
    results = check_case(case, whole, streamed, is_repeatable)
    results["accuracy"] = next(filter(None, results.values()), "")
    return Outcome(case, whole, streamed, is_repeatable, results)


def _require_tool_support(outcomes: list[Outcome]) -> None:
    """A server that answers no case has no score. Nor has one that answers only when a call is forced."""
    free = [outcome for outcome in outcomes if outcome.case.tool_choice in (None, "auto")]
    errors = [outcome.whole.error for outcome in free or outcomes]
    if all(error and error.status in REFUSALS for error in errors):
        raise Unsupported(f"the server refuses the requests with tools ({errors[0]})")
    if all(error and error.status for error in errors):
        raise ServerError(f"the server fails on the requests with tools ({errors[0]})")


def _score(outcomes: list[Outcome], metric: str) -> dict[str, Any]:
    passed = [not outcome.results[metric] for outcome in outcomes if metric in outcome.results]
    value = sum(passed) / len(passed) if passed else None
    return {
        "value": value,
        "interval": None if value is None else wilson_interval(value, len(passed)),
        "higher_is_better": True,
        "questions": len(passed),
    }


def _notes(outcomes: list[Outcome], max_tokens: int) -> list[Remark]:
    """Say how many cases failed each check, with the first as an example."""
    notes = []
    for metric in (metric for metric in METRICS if metric != "accuracy"):
        checked = [(index, each) for index, each in enumerate(outcomes) if metric in each.results]
        if failed := [(index, each) for index, each in checked if each.results[metric]]:
            index, first = failed[0]
            name = f"case {index + 1}" + ("" if first.case.id is None else f" ({first.case.id!s:.60})")
            text = (
                f"{len(failed)} of {len(checked)} cases failed {metric}. In {name}, {first.results[metric]}."
            )
            notes.append(Remark.of(f"failed_{metric}", text, metric=metric, count=len(failed)))
    if count := sum(not outcome.is_repeatable for outcome in outcomes):
        text = f"{count} cases got another reply each time, so their streams were not compared."
        notes.append(Remark.of("replies_not_repeatable", text, count=count))
    if count := sum(outcome.whole.is_cut for outcome in outcomes):
        text = f"{count} of {len(outcomes)} answers were cut at the limit of {max_tokens} tokens."
        notes.append(Remark.of("answers_cut", text, count=count, limit=max_tokens))
    return notes


def _question(index: int, outcome: Outcome, metric: str) -> Question:
    case, results = outcome.case, outcome.results
    prompt = json.dumps(case.request_fields(), ensure_ascii=False)
    target = json.dumps([call.model_dump() for call in case.expected], ensure_ascii=False)
    faults = {name: fault for name, fault in results.items() if fault and name != "accuracy"}
    # A server's error can quote a secret, so it is kept only in the notes, from which secrets are removed.
    for error in filter(None, (outcome.whole.error, outcome.streamed.error)):
        faults = {name: fault.replace(str(error), FAILED) for name, fault in faults.items()}
    return Question(
        task="tool_calls",
        doc_id=index,
        doc_hash=hashlib.sha256((prompt + target).encode()).hexdigest()[:16],
        prompt=prompt,
        target=target,
        reply=outcome.whole.as_text(),
        answer="",
        score=float(not results[metric]) if metric in results else None,
        cut=outcome.whole.is_cut,
        # How a server writes tools into the prompt is under test, so another count must not bar a comparison.
        prompt_tokens=None,
        faults=faults,
        streamed_reply=outcome.streamed.as_text() if difference(outcome.whole, outcome.streamed) else None,
    )
