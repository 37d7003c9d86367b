"""Keeps secrets out of a run's files.

Settings (flags, environment variables, URLs and request fields) pass through an `AllowList`: a value is
stored only if it is known to be safe, and otherwise as `${NAME}` or `***`. Logs and error messages are free
text that no list can describe, so a `Redactor` removes from them every value that the allow-list withheld,
and whatever has the shape of a credential.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from pydantic import SecretStr

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.overrides import as_value
from paceline_bench.suite.schema import Suite

HIDDEN = "***"


def _names_ending_in(words: str) -> re.Pattern[str]:
    """Match the name of a flag or a variable by its last words."""
    return re.compile(rf"(^|[-_.])({'|'.join(words.replace('_', '[-_]').split())})$", re.IGNORECASE)


# Settings whose values are safe to store.
DESCRIPTIVE_NAMES = _names_ending_in(
    """algorithm arch architectures backend branch cache_type_[kv] ctk ctv column compile_sizes connector
    custom_ops dataset dataset_name dataset_path device devices dir dtype effort endpoint engine file format
    goodput host hostname ifname image impl implementation kind label level lora_assignment lora_modules m
    method mode model model_id model_name model_path out override_kv parser percentile_metrics policy
    precision program python quantization quantize result_filename revision role routing runner select
    served_name split strategy subset task threads_bind tokenizer tokenizer_path type version"""
)
QUANTITY_NAMES = _names_ending_in(
    "blocks budget bytes count embeddings len length limit memory ms override prompts rate seed size theta "
    "timeout tokens"
)
OUTPUT_CONSTRAINT_NAMES = _names_ending_in(
    r"bad_words chat_template_kwargs guided_\w+ logit_bias response_format stop stop_token_ids "
    "structured_outputs tool_choice tools"
)
SAFE_WORD = re.compile(
    r"|true|false|on|off|yes|no|none|null|auto|inf|serve|cpu|cuda|half|b?float\d*|(bf|fp|int)\d+",
    re.IGNORECASE,
)
PLAIN_TEXT = re.compile(r"([\w.,:=/+|^$*{}()\[\]~ -]|@sha256:){1,300}")
NUMBER = re.compile(r"-?\d+(\.\d+)?(e-?\d+|[kmg]i?b?)?", re.IGNORECASE)
_SMALL_ITEM = r"(-?\d{1,5}(\.\d+){0,3}(e-?\d+)?|localhost|\$?\{\w+\})"
SMALL_NUMBERS_AND_PLACEHOLDERS = re.compile(rf"{_SMALL_ITEM}([ ,:]{_SMALL_ITEM})*")
"""Such as `0,1` or `127.0.0.1:{port}`. A longer number may be a PIN or an account."""
URL = re.compile(r"([a-z][\w+.-]*://)(?:.*@)?((?:[\w.{}-]+|\[[\w:]+\])(?::(?:\d+|\{\w+\}))?)?(.*)", re.DOTALL)
SAFE_URL_PATH = re.compile(r"(/(v\d+|api|openai|chat|completions|traces|metrics))*/?")
FLAG = re.compile(r"(--?[a-z][a-z0-9_.-]*|-[A-Z]\w?)(?:=(.*))?", re.DOTALL)

# Settings that are withheld even where their values look harmless, as the key `1234` does.
CREDENTIAL_NAME = re.compile(
    r"(api[-_]?keys?|token|secret|passw(or)?d|credentials?|authorization|cookie|headers?"
    r"|(^|[-_.])(key|pass|pin|auth)|_pwd)$",
    re.IGNORECASE,
)
CREDENTIAL_SHAPES = (
    r"(://)(?!\*)([^\s/@]+)(?=@)",
    r"(Bearer )(\w[^\s\"',]*)",
    r"(?i)(?=[-_acpst])((?:(?:api|[-_])key|token|secret|passw(?:or)?d|authorization|cookie|sig(?:nature)?)s?"
    r"[\"']? ?[:=] ?[\[\"']*(?:basic |token )?)(?!(?:none|null|true|false|bearer|[\d.]+)\b)(\w[^\s\"',&]*)",
    r"(--[a-z-]*(?:key|token|secret|password) )(\w[^\s\"',]*)",
    r"()((?:hf_|sk-|gh[pousr]_|AKIA|eyJ)(?<![\w/-]...)(?=[\w.-]*[A-Z\d])[\w.-]{16,})",
)
"""Patterns for free text. Group 1 introduces a credential, and group 2 is the credential."""


def _is_path(text: str) -> bool:
    if re.match(r"(\.\.?|~|\$?\{\w+\})/", text):
        return True
    # A folder that the server will create counts too, if its first component exists.
    first_component = re.match(r"/[^/]+(?=/)|.*", text, re.DOTALL)
    return bool(first_component and os.path.exists(first_component[0]))  # noqa: PTH110  # Path's can raise.


class AllowList:
    """Converts settings to the form that may be stored, and remembers what it withheld."""

    def __init__(self, public: Iterable[str] = ()) -> None:
        self.public = set(public)
        """Texts that a run stores in any case, such as the model's name."""
        self.withheld: dict[str, str] = {}
        """The stored form of each value that was not kept."""
        self.credentials: set[str] = set()
        """The withheld values whose setting is named like a credential."""

    def allows(self, name: str, text: str) -> bool:
        """Return whether `text` is known to be safe as the value of the setting `name`."""
        if CREDENTIAL_NAME.search(name):
            return bool(re.fullmatch(r"|\$?\{\w+\}", text))
        if text in self.public or SAFE_WORD.fullmatch(text) or SMALL_NUMBERS_AND_PLACEHOLDERS.fullmatch(text):
            return True
        if QUANTITY_NAMES.search(name) and NUMBER.fullmatch(text):
            return True
        if "://" in text or any(key in text for key in _credentials_in_environment()):
            return False
        return bool(PLAIN_TEXT.fullmatch(text) and (DESCRIPTIVE_NAMES.search(name) or _is_path(text)))

    def value(self, name: str, value: Any) -> Any:
        """Return the stored form of one setting's value, which may be a list or an object."""
        is_credential = bool(CREDENTIAL_NAME.search(name))
        if isinstance(value, SecretStr):
            value = value.get_secret_value()
        if value is None or isinstance(value, bool) or OUTPUT_CONSTRAINT_NAMES.search(name):
            return value
        if isinstance(value, dict):
            return {key: self.value(name if is_credential else key, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(name, item) for item in value]
        text = str(value)
        if self.allows(name, text):
            self.public.add(text)
            return value
        if is_credential:
            self.credentials.add(text)
        elif isinstance(parsed := as_value(text), dict | list):
            return json.dumps(self.value(name, parsed), separators=(",", ":"))
        self.withheld[text] = _by_variable_name(text) if is_credential else self._partly_hidden(text)
        return self.withheld[text]

    def _partly_hidden(self, text: str) -> str:
        if url := URL.fullmatch(text):
            scheme, host, rest = url.groups("")
            return scheme + host + (rest if SAFE_URL_PATH.fullmatch(rest) else f"/{HIDDEN}")
        return _by_variable_name(text)

    def command(self, words: list[str]) -> list[str]:
        """Return the stored form of a command line, judging each word by the flag before it."""
        stored, name = [], "program"
        for word in words:
            if flag := FLAG.fullmatch(word):
                name = flag[1]
                if flag[2] is None:
                    stored.append(name)
                    continue
                stored.append(f"{name}={self._argument(name, flag[2])}")
            else:
                stored.append(self._argument(name, word))
            takes_several = CREDENTIAL_NAME.search(name) or re.search("goodput|lora.modules|metadata", name)
            name = name if takes_several else ""
        return stored

    def _argument(self, flag: str, word: str) -> str:
        key, equals, value = word.partition("=")
        is_variable = re.fullmatch("[A-Z_]+", key) and not CREDENTIAL_NAME.search(flag)
        if equals and value.strip("=") and (flag in ("--set", "--metadata") or is_variable):
            return f"{key}={self.value(key, value)}"
        return self.value(flag, word)

    def engine(self, settings: dict[str, Any]) -> dict[str, Any]:
        """Return the stored form of an engine's settings, given as `model_dump` returns them."""
        stored = {}
        for key, value in settings.items():
            if not value or key in ("sweep", "skip", "random_adapters", "price_per_hour", "ready_timeout_s"):
                stored[key] = value
            elif key == "command":
                stored[key] = self.command(value)
            elif key == "parts":
                stored[key] = {name: self.engine(part) for name, part in value.items()}
            else:
                stored[key] = self.value(key, value)
        return stored

    def suite(self, suite: Suite) -> dict[str, Any]:
        """Return a suite as JSON, with its engines' settings and its request fields in their stored form."""
        self.public.update(_public_names(suite))
        document = suite.model_dump(mode="json", exclude_none=True)
        # JSON mode would mask the keys before they could be remembered.
        for name, engine in suite.engines.items():
            document["engines"][name] = self.engine(engine.model_dump(exclude_none=True))
        for test in document["tests"]:
            if isinstance(test.get("engines"), dict):
                test["engines"] = {name: self.engine(own) for name, own in test["engines"].items()}
            if "sampling" in test:
                test["sampling"] = self.value("sampling", test["sampling"])
        return document


def _model_names(suite: Suite) -> list[str]:
    named = (suite.model, suite.tokenizer, *(test.model for test in suite.tests))
    return [name for names in named for name in as_list(names or [])]


def _public_names(suite: Suite) -> list[str]:
    return [suite.name, *suite.engines, *(test.name for test in suite.tests), *_model_names(suite)]


def _credentials_in_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if len(value) >= 8 and CREDENTIAL_NAME.search(name) and not _is_path(value):
            yield value


def _by_variable_name(text: str) -> str:
    """Return `text` with the environment's values as `${NAME}`, and with all else hidden."""
    names = {
        value: name
        for name, value in sorted(os.environ.items(), reverse=True)
        if (value == text and len(value) >= 4) or (value in text and len(value) >= 8)
    }
    if not names:
        return HIDDEN
    longest = max(names, key=len)
    before, _, after = text.partition(longest)
    return f"{HIDDEN if before else ''}${{{names[longest]}}}{HIDDEN if after else ''}"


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
        for piece in [] if _is_path(part) or FLAG.fullmatch(part) else {part, *part.split("/")}:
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
            if allow_list.allows(name, value) or (value.startswith("/") and _is_path(value)):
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
        if isinstance(value, dict):
            return {key: self.scrub(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.scrub(item) for item in value]
        if isinstance(value, str):
            for pattern, replacement in self.rules:
                value = re.sub(pattern, replacement, value)
        return value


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
    settings = {"model": {"model": _model_names(suite)}}
    settings |= {f"engines.{name}.sweep": engine.sweep for name, engine in suite.engines.items()}
    for place, values in settings.items():
        allow_list = AllowList()
        allow_list.value("", values)
        for text, stored in allow_list.withheld.items():
            has_credential_shape = any(re.search(shape, text) for shape in CREDENTIAL_SHAPES)
            is_from_environment = "${" in stored and not _is_path(text)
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

    def shortened(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: shortened(item) for key, item in node.items()}
        if isinstance(node, list):
            return [shortened(item) for item in node]
        return known.sub(lambda found: names[found[0]], node) if isinstance(node, str) else node

    return shortened(value)
