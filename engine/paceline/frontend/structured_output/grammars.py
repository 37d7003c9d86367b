"""The pieces of llguidance's grammar format, and a test of a whole text against a grammar."""

import json
from functools import cache, lru_cache
from typing import Any

import msgspec
from llguidance import LLMatcher, LLTokenizer, regex_to_lark

from paceline.matchers import new_matcher

# llguidance takes a list of grammars, in Lark or as JSON schemas. The first is the root, and
# refers to the others as @name.
Grammars = list[dict[str, Any]]


def lark(source: str) -> dict[str, Any]:
    return {"lark_grammar": source}


def named(name: str, grammars: Grammars) -> Grammars:
    """Return `grammars` with a name on their root, so that another grammar can refer to it."""
    return [grammars[0] | {"name": name}, *grammars[1:]]


def quoted(text: str) -> str:
    """Return `text` as a string literal of both Lark and JSON."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def regex_terminal(pattern: str) -> str:
    r"""Return `pattern` as a Lark terminal. As in a schema, \d and \w are ASCII, and not Unicode's."""
    return f"/{regex_to_lark(pattern, 'dw') or '(?:)'}/"


def serialize(grammars: Grammars) -> str:
    return msgspec.json.encode({"grammars": grammars}).decode()


def compiles(grammars: Grammars) -> bool:
    return not _byte_matcher(serialize(grammars)).is_error()


def accepts(grammars: Grammars, text: str) -> bool:
    """Return whether all of `text` is a sentence of `grammars`."""
    matcher = _byte_matcher(serialize(grammars)).deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@lru_cache(maxsize=128)
def _byte_matcher(source: str) -> LLMatcher:
    return new_matcher(_byte_vocabulary(), source)


@cache
def _byte_vocabulary() -> LLTokenizer:
    return LLTokenizer("byte")
