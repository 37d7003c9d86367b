"""The accuracy test: a task's scores on a server, with intervals and every question."""

import math
import random
from numbers import Real
from typing import Any

import numpy as np

from paceline_bench.accuracy.completions import Unsupported
from paceline_bench.accuracy.server_model import Exchange, ServerModel
from paceline_bench.accuracy.stored import Question, Questions
from paceline_bench.accuracy.task_loading import load_task, run_loaded
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, ServerError
from paceline_bench.results.records import PassInfo
from paceline_bench.results.statistics import Interval, wilson_interval
from paceline_bench.suite.accuracy import AccuracyTest

RESAMPLES = 200


def run_task(test: AccuracyTest, server: Server, info: PassInfo) -> Questions:
    loaded = load_task(test)
    pictures = any(getattr(task, "MULTIMODAL", False) for task in loaded["tasks"].values())
    endpoint = "chat" if pictures else test.endpoint
    if endpoint not in server.capabilities.endpoints:
        raise Unsupported(f"the server has no {endpoint} route")
    if endpoint == "chat" and any(task.OUTPUT_TYPE != "generate_until" for task in loaded["tasks"].values()):
        raise Unsupported("the chat route returns no log-probabilities of a prompt")
    template = "server" if endpoint == "chat" else "client" if test.apply_chat_template else "none"
    try:
        model = ServerModel(test, server, chat_route=endpoint == "chat")
        results = run_loaded(test, loaded, model, templated=template != "none")
    except (Unsupported, ServerError, BadInput):
        raise
    except Exception as error:  # a task runs its own code
        raise BadInput(f"Task {test.task} failed: {type(error).__name__}: {error}") from None
    scores = task_scores(test.task, loaded, results)
    metric = test.metric or next(iter(scores))
    if metric not in scores:
        raise BadInput(f"Task {test.task} has no metric {metric!r}; it has {', '.join(map(repr, scores))}")
    questions = _questions(results, metric, model.exchanges)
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
        info.problems.append(f"The score is {scores[metric]['value']}.")
    if model.exchanges:
        _check_exchanges(list(model.exchanges.values()), info)
    return Questions(questions=questions)


def task_scores(name: str, loaded: dict[str, Any], results: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """For each `metric,filter`: its value, its 95% interval and its direction."""
    values = {
        task: {key: value for key, value in found.items() if "," in key and isinstance(value, Real)}
        for task, found in results["results"].items()
    }
    scores = {}
    # A tag, or a group with no score of its own, gets each metric over all its questions.
    for key in values.get(name) or dict.fromkeys(key for task in loaded["tasks"] for key in values[task]):
        metric, _, chosen_filter = key.partition(",")
        tasks = [task for task in loaded["tasks"] if key in values[task]]
        aggregate = loaded["tasks"][tasks[0]].aggregation().get(metric, np.mean)
        samples = (sample for task in tasks for sample in results["samples"][task])
        items = [
            sample[metric] for sample in samples if sample["filter"] == chosen_filter and metric in sample
        ]
        pooled = float(aggregate(items))
        value = float(values.get(name, {}).get(key, pooled))
        scores[key] = {
            "value": value,
            "interval": _interval(items, aggregate, value) if math.isclose(value, pooled) else None,
            "higher_is_better": results["higher_is_better"][tasks[0]].get(metric) is not False,
        }
    return scores


def _interval(items: list[Any], aggregate: Any, value: float) -> Interval | None:
    if all(isinstance(item, Real | np.bool_) and item in (0, 1) for item in items):
        return wilson_interval(value, len(items))
    if len(items) < 2:
        return None
    rng = random.Random(0)
    draws = [aggregate(rng.choices(items, k=len(items))) for _ in range(RESAMPLES)]
    return Interval(*np.percentile(draws, [2.5, 97.5]).tolist()) if np.isfinite(draws).all() else None


def _questions(
    results: dict[str, Any], key: str, exchanges: dict[tuple[str, int], Exchange]
) -> list[Question]:
    metric, _, chosen_filter = key.partition(",")

    def question(task: str, sample: dict[str, Any]) -> Question:
        exchange, score = exchanges.get((task, sample["doc_id"])), sample[metric]
        # lm-eval's "perplexity" keeps a log-likelihood for each question, which is no score.
        scored = isinstance(score, Real | np.bool_) and metric != "perplexity"
        return Question(
            task=task,
            doc_id=sample["doc_id"],
            doc_hash=sample["doc_hash"][:16],
            prompt=sample["arguments"][0][0],
            target=str(sample["target"]),
            reply="\n".join(str(reply) for replies in sample["resps"] for reply in replies),
            answer="\n".join(map(str, sample["filtered_resps"])) if exchange else "",
            score=float(score) if scored else None,
            cut=bool(exchange and exchange.cut),
            prompt_tokens=exchange.counted_tokens if exchange else None,
        )

    return [
        question(task, sample)
        for task, samples in results["samples"].items()
        for sample in samples
        if sample["filter"] == chosen_filter and metric in sample
    ]


def _check_exchanges(exchanges: list[Exchange], info: PassInfo) -> None:
    cut, limit = sum(e.cut for e in exchanges), max(e.max_tokens for e in exchanges)
    counts = [e.counted_tokens for e in exchanges if e.counted_tokens]
    info.measured |= {"cut_answers": cut, "max_answer_tokens": limit}
    if counts:
        info.measured |= {"prompt_tokens": sum(counts), "longest_prompt_tokens": max(counts)}
    if cut:
        info.notes.append(f"{cut} of {len(exchanges)} answers were cut at the limit of {limit} tokens.")
    pairs = [(e.sent_tokens, e.counted_tokens) for e in exchanges if e.sent_tokens and e.counted_tokens]
    if short := [(sent, counted) for sent, counted in pairs if counted < 0.9 * sent - 2]:
        sent, counted = short[0]
        info.problems.append(
            f"The server shortened {len(short)} questions, one from {sent} tokens to {counted}."
        )
    elif changed := [(sent, counted) for sent, counted in pairs if counted != sent]:
        sent, counted = changed[0]
        info.notes.append(
            f"The server counted other prompt lengths than were sent in {len(changed)} questions ({counted} "
            f"tokens for {sent}): it adds a template or a BOS token, or has another tokenizer."
        )
