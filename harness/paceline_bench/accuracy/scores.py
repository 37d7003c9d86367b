"""The accuracy test: runs an lm-eval task on a server, and gives each score a confidence interval."""

import math
import random
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance

from paceline_bench.accuracy.completions import Unsupported
from paceline_bench.accuracy.server_model import ReplyInfo, ServerModel
from paceline_bench.accuracy.stored import Question, Questions
from paceline_bench.accuracy.task_loading import evaluate_task, load_task
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, ServerError
from paceline_bench.results.records import PassInfo
from paceline_bench.results.remarks import Remark
from paceline_bench.results.statistics import Interval, wilson_interval
from paceline_bench.suite.accuracy import AccuracyTest

BOOTSTRAP_RESAMPLES = 200


def run_task(test: AccuracyTest, server: Server, info: PassInfo) -> Questions:
    """Put the task's scores in `info`, and return every question with its reply."""
    loaded = load_task(test)
    has_images = any(getattr(task, "MULTIMODAL", False) for task in loaded["tasks"].values())
    endpoint = "chat" if has_images else test.endpoint
    if endpoint not in server.capabilities.endpoints:
        raise Unsupported(f"the server has no {endpoint} route")
    if endpoint == "chat" and any(task.OUTPUT_TYPE != "generate_until" for task in loaded["tasks"].values()):
        raise Unsupported("the chat route returns no log-probabilities of a prompt")
    template = "server" if endpoint == "chat" else "client" if test.apply_chat_template else "none"

    def target_of(request: Instance) -> str:
        return str(loaded["tasks"][request.task_name].doc_to_target(request.doc))

    try:
        model = ServerModel(test, server, chat_route=endpoint == "chat", target_of=target_of)
        results = evaluate_task(test, loaded, model, templated=template != "none")
    except (Unsupported, ServerError, BadInput):
        raise
    except Exception as error:  # A task runs its own code, which may raise anything.
        raise BadInput(f"Task {test.task} failed: {type(error).__name__}: {error}") from None
    scores = task_scores(test.task, loaded, results)
    metric = test.metric or next(iter(scores))
    if metric not in scores:
        raise BadInput(f"Task {test.task} has no metric {metric!r}; it has {', '.join(map(repr, scores))}")
    questions = _questions(results, metric, model.replies)
    info.measured |= {
        "task": test.task,
        "score": scores[metric]["value"],
        "score_metric": metric,
        "scores": scores,
        "questions": len(questions),
        "asked_through": endpoint,
        "chat_template": template,
    }
    info.cell.headline = ["score"]
    if not math.isfinite(scores[metric]["value"]):
        info.problems.append(Remark.of("score_not_finite", f"The score is {scores[metric]['value']}."))
    if replies := list(model.replies.values()):
        _note_replies(replies, info)
        _check_prompt_lengths(replies, info)
    return Questions(questions=questions)


def task_scores(name: str, loaded: dict[str, Any], results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return, for each `metric,filter` of lm-eval's results, its value, 95% interval and direction."""
    values = {
        task: {key: value for key, value in figures.items() if "," in key and isinstance(value, Real)}
        for task, figures in results["results"].items()
    }
    scores = {}
    # A tag, or a group with no score of its own, gets each metric over all its questions.
    for key in values.get(name) or dict.fromkeys(key for task in loaded["tasks"] for key in values[task]):
        metric, _, filter_name = key.partition(",")
        tasks = [task for task in loaded["tasks"] if key in values[task]]
        aggregate = loaded["tasks"][tasks[0]].aggregation().get(metric, np.mean)
        samples = (sample for task in tasks for sample in results["samples"][task])
        items = [sample[metric] for sample in samples if sample["filter"] == filter_name and metric in sample]
        pooled = float(aggregate(items))
        value = float(values.get(name, {}).get(key, pooled))
        scores[key] = {
            "value": value,
            "interval": _interval(items, aggregate, value) if math.isclose(value, pooled) else None,
            "higher_is_better": results["higher_is_better"][tasks[0]].get(metric) is not False,
        }
    return scores


def _interval(items: list[Any], aggregate: Any, value: float) -> Interval | None:
    """Return Wilson's interval for right-or-wrong scores, and else a bootstrap over the questions."""
    if all(isinstance(item, Real | np.bool_) and item in (0, 1) for item in items):
        return wilson_interval(value, len(items))
    if len(items) < 2:
        return None
    rng = random.Random(0)
    draws = [aggregate(rng.choices(items, k=len(items))) for _ in range(BOOTSTRAP_RESAMPLES)]
    return Interval(*np.percentile(draws, [2.5, 97.5]).tolist()) if np.isfinite(draws).all() else None


def _questions(
    results: dict[str, Any], key: str, replies: dict[tuple[str, int], ReplyInfo]
) -> list[Question]:
    """Return each question of lm-eval's results, with its score in the metric that `key` names."""
    metric, _, filter_name = key.partition(",")

    def question(task: str, sample: dict[str, Any]) -> Question:
        reply, score = replies.get((task, sample["doc_id"])), sample[metric]
        responses = "\n".join(str(response) for responses in sample["resps"] for response in responses)
        # For "perplexity", lm-eval keeps each question's log-likelihood, which is not a score.
        has_score = isinstance(score, Real | np.bool_) and metric != "perplexity"
        return Question(
            task=task,
            doc_id=sample["doc_id"],
            doc_hash=sample["doc_hash"][:16],
            prompt=sample["arguments"][0][0],
            target=str(sample["target"]),
            reply=reply.text_with_calls if reply and reply.text_with_calls else responses,
            answer="\n".join(map(str, sample["filtered_resps"])) if reply else "",
            score=float(score) if has_score else None,
            cut=bool(reply and reply.truncated),
            prompt_tokens=reply.counted_tokens if reply else None,
        )

    return [
        question(task, sample)
        for task, samples in results["samples"].items()
        for sample in samples
        if sample["filter"] == filter_name and metric in sample
    ]


def _note_replies(replies: list[ReplyInfo], info: PassInfo) -> None:
    """Count the replies that were truncated, and those that held tool calls."""
    truncated = sum(reply.truncated for reply in replies)
    limit = max(reply.max_tokens for reply in replies)
    info.measured |= {"cut_answers": truncated, "max_answer_tokens": limit}
    if truncated:
        note = f"{truncated} of {len(replies)} answers were cut at the limit of {limit} tokens."
        info.notes.append(Remark.of("answers_cut", note, count=truncated, limit=limit))
    if calls := sum(bool(reply.text_with_calls) for reply in replies):
        note = f"{calls} of {len(replies)} answers were tool calls, and were scored as JSON."
        info.notes.append(Remark.of("answers_were_tool_calls", note, count=calls))


def _check_prompt_lengths(replies: list[ReplyInfo], info: PassInfo) -> None:
    """Compare the prompt tokens that the server counted with those that were sent."""
    if counts := [reply.counted_tokens for reply in replies if reply.counted_tokens]:
        info.measured |= {"prompt_tokens": sum(counts), "longest_prompt_tokens": max(counts)}
    pairs = [(r.sent_tokens, r.counted_tokens) for r in replies if r.sent_tokens and r.counted_tokens]
    if shortened := [(sent, counted) for sent, counted in pairs if counted < 0.9 * sent - 2]:
        sent, counted = shortened[0]
        problem = f"The server shortened {len(shortened)} questions, one from {sent} tokens to {counted}."
        info.problems.append(Remark.of("questions_shortened", problem, count=len(shortened)))
    elif changed := [(sent, counted) for sent, counted in pairs if counted != sent]:
        sent, counted = changed[0]
        note = (
            f"The server counted other prompt lengths than were sent in {len(changed)} questions ({counted} "
            f"tokens for {sent}): it adds a template or a BOS token, or has another tokenizer."
        )
        info.notes.append(Remark.of("other_prompt_lengths", note, count=len(changed)))
