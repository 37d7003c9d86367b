"""Finds the API keys in a suite, so that no stored file holds one."""

import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import SecretStr

_NAME = r"(?i)(^|[-_.=])(api[-_]?keys?|token|secret|password|(secret|access)[-_]key)"
SECRET_NAME, SECRET_ASSIGNMENT = re.compile(_NAME + "$"), re.compile(_NAME + "=")
SHORTEST, SHORTEST_AMBIENT = 4, 12
"""Replacing a shorter value inside other text would mangle it; `SEND_TOKEN=true` is no secret."""


def _secrets_in(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, SecretStr):
        yield value.get_secret_value()
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from _secrets_in(each, key)
    elif isinstance(value, list):
        for before, each in pairwise(["", *value]):
            yield from _secrets_in(each, before if str(before).startswith("-") else name)
    elif isinstance(value, str):
        if SECRET_NAME.search(name):
            yield value
        elif assigned := SECRET_ASSIGNMENT.search(value):
            yield value[assigned.end() :]


def find_secrets(*documents: Any) -> list[str]:
    """Those in the documents, which may be command lines, and in the environment. Longest first."""
    found = {secret for secret in _secrets_in(dict(os.environ)) if len(secret) >= SHORTEST_AMBIENT}
    found |= {secret for each in documents for secret in _secrets_in(each) if len(secret) >= SHORTEST}
    return sorted((secret for secret in found if "{" not in secret), key=len, reverse=True)


def without_secrets(value: Any, secrets: list[str]) -> Any:
    if isinstance(value, dict):
        kept = {key: without_secrets(each, secrets) for key, each in value.items()}
        return kept | {
            key: "***" for key in value if SECRET_NAME.search(key) and type(value[key]) in (str, int)
        }
    if isinstance(value, list):
        return [without_secrets(each, secrets) for each in value]
    if isinstance(value, str):
        for secret in secrets:
            value = re.sub(rf"(?<![A-Za-z0-9]){re.escape(secret)}(?![A-Za-z0-9])", "***", value)
    return value
