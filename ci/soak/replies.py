"""Checks that a response is what its request asked for."""

import json
import math
import re
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Literal

from ci.soak.cases import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, Case, Json
from ci.soak.wire import Response

Check = Literal[
    "errors", "hangs", "replies", "refusals", "connections", "returned", "memory", "reach", "exit"
]

_STOPPED = re.compile(rb"The engine is (asleep|paused)|The engine's weights are")


class Fault(Exception):
    """One of the soak's checks has failed."""

    def __init__(self, check: Check, message: str) -> None:
        super().__init__(message)
        self.check = check


@dataclass
class Choice:
    """One choice, put together from its chunks."""

    text: str = ""  # with each call's name and arguments
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    best_logprobs: list[float] = field(default_factory=list)  # of the likeliest token at each position
    finish_reasons: list[str] = field(default_factory=list)
    has_call: bool = False

    def add(self, chunk: Json) -> None:
        require(not self.finish_reasons, "a choice went on after its end")
        message = chunk.get("delta") or chunk.get("message") or {}
        self.text += chunk.get("text") or message.get("content") or ""
        for call in message.get("tool_calls", []):
            self.text += call["function"].get("name", "") + call["function"]["arguments"]
            self.has_call = True
        self.token_ids += chunk.get("token_ids", [])
        if scores := chunk["logprobs"]:
            self._add_logprobs(scores)
        self.finish_reasons += filter(None, [chunk["finish_reason"]])

    def _add_logprobs(self, scores: Json) -> None:
        if "content" in scores:
            values = [each["logprob"] for each in scores["content"]]
            tops = [[top["logprob"] for top in each["top_logprobs"]] for each in scores["content"]]
        else:  # a prompt's first token has none
            values = [each or 0 for each in scores["token_logprobs"]]
            tops = [list((each or {}).values()) for each in scores["top_logprobs"]]
        require(all(-1e4 < value <= 1e-3 for value in values), "a log-probability is out of range")
        self.logprobs += values
        self.best_logprobs += [max(top, default=0) for top in tops]


def require(holds: object, otherwise: str) -> None:
    if not holds:
        raise Fault("replies", otherwise)


def says_stopped(response: Response) -> bool:
    """Whether a paused engine refused the request: with a 503, or in a stream that had just begun."""
    is_stream = response.headers.get(b"content-type", b"").startswith(b"text/event-stream")
    return (response.status == 503 or is_stream) and bool(_STOPPED.search(response.body))


def check_response(case: Case, response: Response, may_abort: bool = False) -> list[Choice]:
    """Raise a `Fault` if the response is wrong. Otherwise return its choices, if it has any."""
    if response.status not in case.statuses:
        check: Check = (
            "errors" if response.status >= 500 else "replies" if 200 in case.statuses else "refusals"
        )
        raise Fault(check, f"status {response.status}: {response.body[:200].decode(errors='replace')}")
    try:
        choices = _read(case, response.status, response.body.decode())
    except (ValueError, LookupError, TypeError) as error:
        raise Fault("replies", f"malformed: {error!r}") from None
    for choice in choices:
        require(may_abort or choice.finish_reasons != ["abort"], "it was cut short, and nobody aborted it")
        if case.pattern and choice.finish_reasons[0] in ("stop", "tool_calls"):
            require(re.fullmatch(case.pattern, choice.text), f"{choice.text!r} breaks its grammar")
    return choices


def _read(case: Case, status: int, text: str) -> list[Choice]:
    if status != 200:
        if b" HTTP/1.1" in case.request:  # otherwise uvicorn answers
            error = json.loads(text)["error"]
            require(
                error["message"] and (error["type"] if case.path == MESSAGES else error["code"] == status),
                "an error has no message or code",
            )
    elif case.path == RESPONSES:
        return [_read_response(case.body, text)]
    elif case.path == MESSAGES:
        return [_read_message(case.body, text)]
    elif case.path in (COMPLETIONS, CHAT):
        return _read_choices(case, text)
    elif case.path == EMBEDDINGS:
        lengths = [math.hypot(*each["embedding"]) for each in json.loads(text)["data"]]
        require(len(lengths) == len(case.body["input"]), "an embedding is missing")
        unit = all(abs(length - 1) < 0.01 for length in lengths)
        require(unit or "use_activation" in case.body, "an embedding is not normalised")
    elif case.path == "/v1/rerank":
        require(len(json.loads(text)["results"]) == len(case.body["documents"]), "a document is missing")
    elif case.path == "/tokenize":
        reply = json.loads(text)
        require(reply["count"] == len(reply["tokens"]) > 0, "the count is not that of the tokens")
    elif case.path == "/detokenize":
        require(json.loads(text)["prompt"], "no text")
    return []


def _events(text: str) -> list[Json]:
    require(text.endswith("\n\n"), "the stream ends inside an event")
    events = [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]
    for event in events:
        if error := event.get("error") or event.get("response", {}).get("error"):
            raise Fault("errors", f"an error event: {error}")
    return events


def _read_response(body: Json, text: str) -> Choice:
    events = _events(text) if body["stream"] else []
    reply = events[-1]["response"] if body["stream"] else json.loads(text)
    require(reply["status"] in ("completed", "incomplete"), "the response has not ended")
    choice = _ended(
        reply["status"] == "completed", reply["usage"]["output_tokens"], body["max_output_tokens"]
    )
    whole = ""
    for item in reply["output"]:
        own = item["arguments"] if "call_id" in item else "".join(part["text"] for part in item["content"])
        whole += own
        choice.text += "" if item["type"] == "reasoning" else item.get("name", "") + own
        choice.has_call |= "call_id" in item
    if events:
        require([each["sequence_number"] for each in events] == [*range(len(events))], "an event is missing")
        require("".join(each.get("delta", "") for each in events) == whole, "the deltas are not the text")
    return choice


def _read_message(body: Json, text: str) -> Choice:
    reply = _join_message(_events(text)) if body["stream"] else json.loads(text)
    reason = reply["stop_reason"]
    choice = _ended(reason != "max_tokens", reply["usage"]["output_tokens"], body["max_tokens"])
    for block in reply["content"]:
        if block["type"] == "tool_use":
            choice.text += block["name"] + block.get("partial_json", json.dumps(block["input"]))
            choice.has_call = True
        choice.text += block.get("text", "")
    require(reason in ("max_tokens", "tool_use" if choice.has_call else "end_turn"), f"it ends with {reason}")
    return choice


def _join_message(events: list[Json]) -> Json:
    """Return the message that a stream of Anthropic's events spells."""
    order = "".join(each["type"] + " " for each in events)
    one_block = "content_block_start (content_block_delta )*content_block_stop "
    require(
        re.fullmatch(f"message_start ({one_block})*message_delta message_stop ", order), "an event is missing"
    )
    blocks = [each["content_block"] for each in events if "content_block" in each]
    for event in events:
        if event["type"] == "content_block_delta":
            block = blocks[event["index"]]
            block |= {
                name: block.get(name, "") + part for name, part in event["delta"].items() if name != "type"
            }
    return {"content": blocks, "usage": events[-2]["usage"], **events[-2]["delta"]}


def _ended(stopped: bool, tokens: int, most: int) -> Choice:
    """Responses and Messages have no word for an abort: it is a reply that was cut before its limit."""
    require(stopped <= tokens <= most, "the length is wrong")
    return Choice(finish_reasons=["stop" if stopped else "length" if tokens == most else "abort"])


def _read_choices(case: Case, text: str) -> list[Choice]:
    body, choices = case.body, defaultdict[int, Choice](Choice)
    chunks = _events(text) if body.get("stream") else [json.loads(text)]
    require(not body.get("stream") or text.endswith("data: [DONE]\n\n"), "the stream has no [DONE]")
    for chunk in chunks:
        for own in chunk["choices"]:
            choices[own["index"]].add(own)
            if "prompt_logprobs" in body and own["finish_reason"] != "abort":
                require(len(own["prompt_logprobs"]) == len(body["prompt"]), "a prompt token has no score")
    prompt = body.get("prompt", "")
    prompts = len(prompt) if isinstance(prompt, list) and not isinstance(prompt[0], int) else 1
    require(sorted(choices) == [*range(prompts * body.get("n", 1))], "a choice is missing")
    counts = [_count_tokens(case, choice) for choice in choices.values()]
    if not body.get("stream") or body["stream_options"]["include_usage"]:
        least, most = map(sum, zip(*counts, strict=True))
        require(least <= chunks[-1]["usage"]["completion_tokens"] <= most, "the usage is wrong")
    return list(choices.values())


def _count_tokens(case: Case, choice: Choice) -> tuple[int, int]:
    """Check a choice, and return the fewest and the most tokens that it can have."""
    body = case.body
    require(
        choice.finish_reasons in (["stop"], ["length"], ["tool_calls"], ["abort"]),
        f"a choice ends with {choice.finish_reasons}",
    )
    most: int = body["max_tokens"]
    fewest: int = body.get("min_tokens") or 1
    least = {"length": most, "abort": 0}.get(choice.finish_reasons[0], fewest)
    counts = {len(choice.token_ids)} if body.get("return_token_ids") else set()
    if "logprobs" in body:
        counts.add(len(choice.logprobs) - (len(body["prompt"]) if body.get("echo") else 0))
    require(len(counts) < 2 and all(least <= count <= most for count in counts), "the length is wrong")
    if not body.get("min_tokens"):
        require(not any(stop in choice.text for stop in body.get("stop", ())), "it ran past a stop string")
    if allowed := body.get("allowed_token_ids"):
        require(set(choice.token_ids) <= set(allowed), "a token was not allowed")
    return (min(counts), max(counts)) if counts else (least, most)
