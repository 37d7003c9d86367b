"""Keeps secrets out of a run's files.

Settings pass through an `AllowList`. Logs and error messages are free text that no list can describe, so a
`Redactor` removes from them every value that the allow-list withheld, and whatever has the shape of a
credential.
"""

import json
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from paceline_bench.errors import BadInput
from paceline_bench.suite.allow_list import (
    CREDENTIAL_NAME,
    FLAG,
    HIDDEN,
    SAFE_WORD,
    AllowList,
    is_path,
    model_names,
)
from paceline_bench.suite.overrides import map_values
from paceline_bench.suite.schema import Suite

CREDENTIAL_SHAPES = (
    r"(://)(?!\*)([^\s/@]+)(?=@)",
    r"(Bearer )(\w[^\s\"',]*)",
    r"(?i)(?=[-_acpst])((?:(?:api|[-_])key|token|secret|passw(?:or)?d|authorization|cookie|sig(?:nature)?)s?"
    r"[\"']? ?[:=] ?[\[\"']*(?:basic |token )?)(?!(?:none|null|true|false|bearer|[\d.]+)\b)(\w[^\s\"',&]*)",
    r"(--[a-z-]*(?:key|token|secret|password) )(\w[^\s\"',]*)",
    r"()((?:hf_|sk-|gh[pousr]_|AKIA|eyJ)(?<![\w/-]...)(?=[\w.-]*[A-Z\d])[\w.-]{16,})",
)
"""Patterns for free text. Group 1 introduces a credential, and group 2 is the credential."""


def _pattern_for(secret: str) -> str:
    """Return the pattern that finds a secret in free text.

    A secret that could be an ordinary word matches only where it stands alone, so that the key `test`
    leaves `/data/test/model` and `latest` as they are.
    """
    literal = re.escape(secret)
    could_be_a_word = len(secret) < 8 or (secret.isalpha() and len(secret) < 16)
    return rf"{literal}(?<![\w/.-]{literal})(?![\w/-]|\.\w)" if could_be_a_word else literal


def _secret_parts(text: str) -> Iterator[str]:
    """Yield the parts of a value that a server may print alone, such as the password in a URL."""
    for shape in CREDENTIAL_SHAPES:
        for match in re.finditer(shape, text):
            yield match[2].rpartition(":")[2]
    for part in re.findall(r"[^\s=:,;@&?\"'()\[\]{}]+", text):
        for piece in [] if is_path(part) or FLAG.fullmatch(part) else {part, *part.split("/")}:
            is_long = len(piece) >= 16 and not re.fullmatch("[a-z]+(_[a-z]+)+", piece)  # no identifier
            if is_long or (len(piece) >= 8 and re.search(r"\d", piece) and "." not in piece):
                yield piece


class Redactor:
    """Removes a suite's and the environment's secrets from free text, such as a server's log."""

    def __init__(self, suite: Suite | None = None) -> None:
        allow_list = AllowList()
        if suite:
            allow_list.suite(suite)
        secrets = dict(allow_list.withheld)
        self.rules: list[tuple[str, str]] = []
        """Pairs of pattern and replacement for `re.sub`, to be applied in order."""
        for name, value in os.environ.items():
            if allow_list.allows(name, value) or (value.startswith("/") and is_path(value)):
                continue
            if len(value) >= 8 or CREDENTIAL_NAME.search(name):
                secrets.setdefault(value, f"${{{name}}}")
            else:  # Too common a word to replace, except where a server prints its environment.
                assignment = rf"({re.escape(name)}[\"']?[:=] ?[\"']?){re.escape(value)}(?!\w)"
                self.rules.append((assignment, rf"\g<1>{HIDDEN}"))
        secrets = {part: HIDDEN for secret in secrets for part in _secret_parts(secret)} | secrets
        public = allow_list.public - allow_list.credentials
        replacements = {
            spelling: stored
            for secret, stored in secrets.items()
            if len(secret) >= 4 and secret != stored and secret not in public
            if not SAFE_WORD.fullmatch(secret)
            for spelling in (secret, json.dumps(secret)[1:-1], quote(os.fsencode(secret), safe=""))
        }
        for secret in sorted(replacements, key=len, reverse=True):
            self.rules.append((_pattern_for(secret), replacements[secret].replace("\\", r"\\")))
        self.rules += [(shape, rf"\g<1>{HIDDEN}") for shape in CREDENTIAL_SHAPES]

    def scrub(self, value: Any) -> Any:
        """Return a text without its secrets. A list or a dict has each of its values scrubbed."""
        return map_values(value, str, self._scrub_text)

    def _scrub_text(self, text: str) -> str:
        for pattern, replacement in self.rules:
            text = re.sub(pattern, replacement, text)
        return text


def public_suite(suite: Suite) -> dict[str, Any]:
    """Return a suite in the form that `run.json` stores."""
    return AllowList().suite(suite) | {"description": Redactor(suite).scrub(suite.description)}


def without_credentials(node: Any) -> Any:
    """Mask only the values that are named like a credential, for a digest that survives a new API key."""
    if isinstance(node, list):
        return [without_credentials(item) for item in node]
    if not isinstance(node, dict):
        return node
    masked = {key for key in node if CREDENTIAL_NAME.search(key) and type(node[key]) in (str, int, list)}
    return {key: HIDDEN if key in masked else without_credentials(value) for key, value in node.items()}


def check_row_names(suite: Suite) -> None:
    """Refuse a secret in a model's name or in a swept value, since both are stored as part of a row's id."""
    settings = {"model": {"model": model_names(suite)}}
    settings |= {f"engines.{name}.sweep": engine.sweep for name, engine in suite.engines.items()}
    for place, values in settings.items():
        allow_list = AllowList()
        allow_list.value("", values)
        for text, stored in allow_list.withheld.items():
            has_credential_shape = any(re.search(shape, text) for shape in CREDENTIAL_SHAPES)
            is_from_environment = "${" in stored and not is_path(text)
            if text in allow_list.credentials or has_credential_shape or is_from_environment:
                raise BadInput(
                    f"{place}: a value may be a secret, and would be stored in the names of its rows. "
                    "Put it in the `args` or `env` of an engine"
                )


def short_paths(value: Any) -> Any:
    """Write this machine's folders as a shell would name them (`.`, `~`, `${NAME}`), at any depth."""
    names = {
        path.rstrip("/"): f"${{{name}}}"
        for name, path in sorted(os.environ.items(), reverse=True)
        if re.match("/[^/]+/[^/]", path) and name not in ("_", "OLDPWD")
    }
    home = os.path.expanduser("~")  # noqa: PTH111  # Path.home raises for a user with no entry.
    names |= {home: "~", str(Path.cwd()): ".", sys.executable: "python"}
    longest_first = "|".join(map(re.escape, sorted(names.keys() - {"/"}, key=len, reverse=True)))
    known = re.compile(rf"(?<![^\s:='])({longest_first})(?![^\s:/'])")
    return map_values(value, str, lambda text: known.sub(lambda found: names[found[0]], text))
