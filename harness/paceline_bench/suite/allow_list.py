"""Decides which values of flags, environment variables, URLs and request fields a run may store.

A value is stored only if it is known to be safe. Any other is stored as `***`, or as `${NAME}` if it came
from the environment.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import SecretStr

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
    goodput host hostname ifname image impl implementation kind label level level_http lora_assignment
    lora_modules m method mode model model_id model_name model_path out override_kv parser percentile_metrics
    policy precision program python quantization quantize result_filename revision role routing runner select
    served_name split strategy subset task threads_bind tiles tokenizer tokenizer_path type version"""
)
QUANTITY_NAMES = _names_ending_in(
    "blocks budget bytes count embeddings len length limit memory ms override prompts rate seed size theta "
    "timeout tokens"
)
OUTPUT_CONSTRAINT_NAMES = _names_ending_in(
    r"bad_words chat_template_kwargs guided_\w+ logit_bias response_format stop stop_token_ids "
    "structured_outputs tool_choice tools until"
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


def is_path(text: str) -> bool:
    """Return whether `text` is a path on this machine, or starts with `./`, `~/` or a placeholder."""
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
        return bool(PLAIN_TEXT.fullmatch(text) and (DESCRIPTIVE_NAMES.search(name) or is_path(text)))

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
        """Return the stored form of one word. In `KEY=VALUE`, it is the key that names the value."""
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
            for key in test.keys() & {"sampling", "gen_kwargs"}:
                if isinstance(test[key], str):  # lm-eval's `key=value,key=value`
                    test[key] = ",".join(self._argument("--set", pair) for pair in test[key].split(","))
                else:
                    test[key] = self.value(key, test[key])
        return document


def model_names(suite: Suite) -> list[str]:
    named = (suite.model, suite.tokenizer, *(test.model for test in suite.tests))
    return [name for names in named for name in as_list(names or [])]


def _public_names(suite: Suite) -> list[str]:
    return [suite.name, *suite.engines, *(test.name for test in suite.tests), *model_names(suite)]


def _credentials_in_environment() -> Iterator[str]:
    for name, value in os.environ.items():
        if len(value) >= 8 and CREDENTIAL_NAME.search(name) and not is_path(value):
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
