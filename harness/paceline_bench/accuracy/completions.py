"""Untimed completion requests, which the accuracy and fidelity tests share."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from paceline_bench.client.replies import excerpt
from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.engines.server import Server
from paceline_bench.errors import REFUSALS, ServerError

Item = TypeVar("Item")
Result = TypeVar("Result")


class Unsupported(Exception):
    """The server cannot return what a test needs. Its row is skipped, and gets no score."""


class PromptLogprobs(NamedTuple):
    """For each scored token: its log-probability, and the text and log-probability of the top token there."""

    logprobs: list[float]
    top_texts: list[str]
    top_logprobs: list[float]


def in_parallel(send: Callable[[Item], Result], items: Iterable[Item], concurrency: int) -> list[Result]:
    """Call `send` on each item in threads, and return the results in order. A failure cancels the rest."""
    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(pool.map(send, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def complete(server: Server, body: dict[str, Any], timeout_s: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """Send a completion or chat request, and return the reply's first choice and its usage."""
    endpoint = "chat" if "messages" in body else "completions"
    route = OPENAI_ROUTES[endpoint].path
    reply = server.json(route, {"model": server.model_name(endpoint), **body}, timeout_s)
    match reply:
        case {"choices": [dict(choice), *_]}:
            return choice, reply.get("usage") or {}
    raise ServerError(f"{route} answered with no choice: {excerpt(str(reply))}")


def prompt_logprobs(
    server: Server, context: list[int], tokens: list[int], timeout_s: float
) -> PromptLogprobs:
    """Have the server score `tokens` after `context`, by sending both as a prompt with `echo`."""
    prompt = context + tokens
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    choice, _ = complete(server, body, timeout_s)
    match choice.get("logprobs"):
        case {"token_logprobs": list(values), "top_logprobs": list(tops)} if len(values) == len(prompt) + 1:
            scored = slice(len(context), len(prompt))
            require_finite(values[scored])
            return PromptLogprobs(
                logprobs=values[scored],
                top_texts=[max(top, key=top.get) for top in tops[scored]],
                top_logprobs=[max(top.values()) for top in tops[scored]],
            )
    raise Unsupported("the server returns no log-probabilities of a prompt")


def require_finite(logprobs: list[Any]) -> None:
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in logprobs):
        raise ServerError("a token came with no finite log-probability")


def require_prompt_logprobs(server: Server, token: int, timeout_s: float) -> None:
    """Raise `Unsupported` unless the server scores prompts. The probe is too short to fail otherwise."""
    if not server.capabilities.token_ids:
        raise Unsupported("the server takes no token ids, which scoring a text needs")
    try:
        prompt_logprobs(server, [token], [token, token], timeout_s)
    except ServerError as error:
        if error.status in REFUSALS:
            raise Unsupported(f"the server returns no log-probabilities of a prompt ({error})") from None
        raise
