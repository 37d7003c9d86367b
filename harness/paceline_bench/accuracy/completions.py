"""Untimed requests to a server, several at once."""

import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from paceline_bench.engines.server import Server
from paceline_bench.errors import REFUSALS, ServerError

T = TypeVar("T")
R = TypeVar("R")


class Unsupported(Exception):
    """The server cannot return what a test needs: its row is skipped, and gets no score."""


class Echo(NamedTuple):
    """For each token that followed a context: its log-probability, and the likeliest token's."""

    logprobs: list[float]
    top_texts: list[str]
    top_logprobs: list[float]


def in_parallel(ask: Callable[[T], R], items: Iterable[T], concurrency: int) -> list[R]:
    """Results in order. The first failure cancels what has not been sent."""
    pool = ThreadPoolExecutor(concurrency)
    try:
        return list(pool.map(ask, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def complete(server: Server, body: dict[str, Any], timeout_s: float) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first choice and the usage."""
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    reply = server.json(route, {"model": server.served_name, **body}, timeout_s)
    match reply:
        case {"choices": [dict(choice), *_]}:
            return choice, reply.get("usage") or {}
    raise ServerError(f"{route} answered with no choice: {server.without_key(str(reply))[:200]}")


def echo(server: Server, context: list[int], tokens: list[int], timeout_s: float) -> Echo:
    prompt = context + tokens
    body = {"prompt": prompt, "echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    match complete(server, body, timeout_s)[0].get("logprobs"):
        case {"token_logprobs": list(values), "top_logprobs": list(tops)} if len(values) == len(prompt) + 1:
            wanted = slice(len(context), len(prompt))
            require_finite(values[wanted])
            texts = [max(top, key=top.get) for top in tops[wanted]]
            return Echo(values[wanted], texts, [max(top.values()) for top in tops[wanted]])
    raise Unsupported("the server returns no log-probabilities of a prompt")


def require_finite(logprobs: list[Any]) -> None:
    if not all(isinstance(value, int | float) and math.isfinite(value) for value in logprobs):
        raise ServerError("a token came with no finite log-probability")


def require_echo(server: Server, token: int, timeout_s: float) -> None:
    """Asks with a prompt too short to be refused for any other reason."""
    if not server.capabilities.token_ids:
        raise Unsupported("the server takes no token ids, which scoring a text needs")
    try:
        echo(server, [token], [token, token], timeout_s)
    except ServerError as error:
        if error.status in REFUSALS:
            raise Unsupported(f"the server returns no log-probabilities of a prompt ({error})") from None
        raise
