"""`paceline chat`: talks to a running server."""

import argparse
import json
import os
import sys
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from http.client import HTTPException
from typing import Any


class ChatError(Exception):
    pass


def chat_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("paceline chat", description="Chat with a running server. Ctrl-D ends.")
    parser.add_argument(
        "--url", default="http://127.0.0.1:8000/v1", help="the server's API (default: %(default)s)"
    )
    parser.add_argument("--model-name", help="default: the first that the server lists")
    parser.add_argument(
        "--api-key", default=os.environ.get("OPENAI_API_KEY"), help="default: $OPENAI_API_KEY"
    )
    parser.add_argument("--system-prompt", help="the conversation's system message")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="send one message, print the reply and exit")
    return parser


def chat(words: list[str]) -> int:
    options = chat_parser().parse_args(words)
    messages = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
    try:
        model = options.model_name or json.loads(b"".join(_request_lines(options, "models")))["data"][0]["id"]
        for text in [options.quick] if options.quick else _read_messages():
            messages.append({"role": "user", "content": text})
            messages.append({"role": "assistant", "content": _print_reply(options, model, messages)})
    except (ChatError, HTTPException, LookupError, OSError, ValueError) as error:
        print(f"paceline: {options.url}: {error}", file=sys.stderr)
        return 1
    return 0


def _read_messages() -> Iterator[str]:
    with suppress(EOFError):
        while True:
            if text := input("> ").strip():
                yield text


def _print_reply(options: argparse.Namespace, model: str, messages: list[dict[str, str]]) -> str:
    reply = ""
    for line in _request_lines(
        options, "chat/completions", {"model": model, "messages": messages, "stream": True}
    ):
        if not line.startswith(b"data: {"):
            continue
        chunk = json.loads(line.removeprefix(b"data: "))
        if "error" in chunk:
            raise ChatError(chunk["error"]["message"])
        for choice in chunk["choices"]:
            print(choice["delta"].get("reasoning") or "", end="", file=sys.stderr, flush=True)
            print(text := choice["delta"].get("content") or "", end="", flush=True)
            reply += text
    print()
    return reply


def _request_lines(options: argparse.Namespace, route: str, body: Any = None) -> Iterator[bytes]:
    """Call a route, and yield the lines of its response as they come."""
    headers = {"Content-Type": "application/json"}
    if options.api_key:
        headers["Authorization"] = f"Bearer {options.api_key}"
    data = None if body is None else json.dumps(body).encode()
    try:
        with urllib.request.urlopen(
            urllib.request.Request(f"{options.url.rstrip('/')}/{route}", data, headers)
        ) as reply:
            yield from reply
    except urllib.error.HTTPError as error:
        hint = "\nGive the server's key with --api-key or OPENAI_API_KEY." if error.code == 401 else ""
        raise ChatError(f"{error.code} {error.read().decode(errors='replace')}{hint}") from None
