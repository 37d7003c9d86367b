"""The cases of a `tool_calls` test, and the reader of a user's file of them."""

import json
import re
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from jsonschema import Draft202012Validator, SchemaError, validators
from jsonschema.protocols import Validator
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from referencing import Registry

from paceline_bench.errors import BadInput, nearest, refuse_typos, repeated
from paceline_bench.suite.fields import Name, Several
from paceline_bench.suite.validation import check_tree, validate
from paceline_bench.userfiles import checked_size, parse_json, read_objects

MAX_CASES = 100_000
MAX_CASES_BYTES = 256 << 20
ROLES = ("system", "developer", "user", "assistant", "tool")
ANY_OF = "$any_of"
"""The key of an expected value that lists several right ones."""
_OPENS_AN_OBJECT = ("additionalProperties", "patternProperties", "allOf", "anyOf", "oneOf", "$ref", "if")
Json = dict[str, Any]
# The tags in which models write calls and reasoning. In a reply's text, they show that a parser missed them.
MODEL_MARKUP = re.compile(
    r"<[|｜/]*(\w+:)?(tool[_▁]?call|(start_)?function_?call|python_(tag|start)|DSML)[^<>\s]{0,40}>?"
    r"|\[TOOL_CALLS\]|<function=|<\|channel\|?>|</think>",
    re.IGNORECASE,
)


def _decode_text(value: Any) -> Any:
    """OpenAI's API writes arguments as JSON inside a string, and data sets do the same with whole columns."""
    return parse_json(value, "the text") if isinstance(value, str) else value


def _unwrap_function(value: Any) -> Any:
    """Take `{"type": "function", "function": {...}}` as the function that it holds."""
    return value["function"] if isinstance(value, dict) and "function" in value else value


@lru_cache(maxsize=4096)  # The check is slow, and a file's cases share their tools.
def _check_schema(text: str) -> None:
    schema = json.loads(text)
    try:
        validators.validator_for(schema, Draft202012Validator).check_schema(schema)
    except SchemaError as error:
        raise ValueError(f"parameters is no JSON schema: {error.json_path}: {error.message:.200}") from None


JsonOrText = BeforeValidator(_decode_text)
MaybeWrapped = BeforeValidator(_unwrap_function)


class Function(BaseModel):
    """A tool. Its other keys, such as `description` and `strict`, are sent as they are."""

    model_config = ConfigDict(extra="allow")

    name: Name
    parameters: Json | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_other_apis(cls, given: Any) -> Any:
        """Responses puts `type` beside the name, and Anthropic calls the parameters `input_schema`."""
        if not isinstance(given, dict):
            return given
        return {"parameters" if key == "input_schema" else key: given[key] for key in given if key != "type"}

    @model_validator(mode="after")
    def _has_valid_schema(self) -> Self:
        _check_schema(json.dumps(self.parameters or {}))
        return self

    def validator(self) -> Validator:
        schema = self.parameters or {}
        # With a registry of its own, jsonschema never downloads a `$ref`.
        return validators.validator_for(schema, Draft202012Validator)(schema, registry=Registry())

    def as_tool(self) -> Json:
        """Return the tool as the chat API takes it. Templates write keys in order, so this is OpenAI's."""
        fields = self.model_dump(exclude_unset=True)
        first = {key: fields[key] for key in ("name", "description") if key in fields}
        return {"type": "function", "function": first | fields}


class ExpectedCall(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: Name
    arguments: Annotated[Json, JsonOrText] = {}
    """The values that the call must have. It may have other arguments too."""


class Case(BaseModel):
    """A chat request, and the calls that answer it."""

    id: str | int | None = None
    messages: Annotated[Several[Json], JsonOrText]
    tools: Annotated[Several[Annotated[Function, MaybeWrapped]], JsonOrText]
    expected: Annotated[list[Annotated[ExpectedCall, MaybeWrapped]], JsonOrText, Field(max_length=128)]
    """In any order. With none, the right reply calls nothing."""
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None

    @model_validator(mode="after")
    def _can_be_passed(self) -> Self:
        names = [function.name for function in self.tools]
        for role in (message.get("role") for message in self.messages):
            if role not in ROLES:
                raise ValueError(f"a message's role is {role!r:.40}{nearest(str(role), ROLES)}")
        if twice := repeated(names):
            raise ValueError(f"two tools are named {twice[0]!r}")
        for call in self.expected:
            if call.name not in names:
                raise ValueError(
                    f"it expects {call.name!r}, which is not in tools{nearest(call.name, names)}"
                )
            function = self.tools[names.index(call.name)]
            _check_expected(call.arguments, function.parameters, f"{call.name}'s expected arguments")
        if self.expected and self.tool_choice == "none":
            raise ValueError('it expects a call, but its tool_choice is "none"')
        if not self.expected and self.tool_choice not in (None, "auto", "none"):
            raise ValueError("it expects no call, but its tool_choice forces one")
        if len(self.expected) > 1 and self.parallel_tool_calls is False:
            raise ValueError("it expects several calls, but its parallel_tool_calls is false")
        return self

    def request_fields(self) -> Json:
        options = self.model_dump(include={"tool_choice", "parallel_tool_calls"}, exclude_none=True)
        return {"messages": self.messages, "tools": [each.as_tool() for each in self.tools], **options}


def _check_expected(value: Any, schema: Any, where: str) -> None:
    """Refuse a value of the wrong name or type. No valid call could match it, so every server would fail."""
    if isinstance(value, dict) and ANY_OF in value:
        if not isinstance(value[ANY_OF], list):
            raise ValueError(f"{where}: {ANY_OF} should be a list")
        for choice in value[ANY_OF]:
            _check_expected(choice, schema, where)
        return
    if value is None or not isinstance(schema, dict):
        return
    if "type" in schema and not Draft202012Validator({"type": schema["type"]}).is_valid(value):
        raise ValueError(f"{where}: {value!r:.60} is not of the schema's type, {schema['type']}")
    for item in value if isinstance(value, list) else ():
        _check_expected(item, schema.get("items"), where)
    properties = schema.get("properties", {})
    lists_every_key = properties and all(schema.get(keyword, False) is False for keyword in _OPENS_AN_OBJECT)
    for key in value if isinstance(value, dict) else ():
        if lists_every_key and key not in properties:
            raise ValueError(f"{where}: the schema has no {key!r:.60}{nearest(key, properties)}")
        _check_expected(value[key], properties.get(key), f"{where}, {key}")


def read_cases(path: Path, limit: int | None = None) -> list[Case]:
    """Read the first `limit` cases of a JSON Lines file or a JSON array."""
    checked_size(path, MAX_CASES_BYTES)
    cases = [_read_case(where, entry) for where, entry in islice(read_objects(path), limit or MAX_CASES + 1)]
    if not cases:
        raise BadInput(f"{path} holds no case")
    if len(cases) > MAX_CASES:
        raise BadInput(f"{path} holds more than the limit of {MAX_CASES:,} cases")
    return cases


def _read_case(where: str, entry: Json) -> Case:
    check_tree(entry, where)
    entry = {key: value for key, value in entry.items() if value is not None}
    try:
        json.dumps(entry, allow_nan=False)
    except ValueError:
        raise BadInput(f"{where} holds NaN or an infinity, which JSON does not allow") from None
    try:
        absent = Case.model_fields.keys() - entry.keys() - {"id"}
        refuse_typos(entry.keys() - Case.model_fields.keys(), absent)
        if "expected" not in entry:
            entry |= _split_off_reply(_decode_text(entry.get("messages")))
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None
    return validate(Case, entry, where)


def _split_off_reply(messages: Any) -> Json:
    """In a log or a fine-tuning file, the assistant's last message shows what is expected."""
    match messages:
        case [*earlier, {"role": "assistant"} as reply]:
            calls, content = reply.get("tool_calls"), str(reply.get("content"))
            if not calls and (
                reply.get("function_call") or "'tool_use'" in content or _has_call_tag(content)
            ):
                raise BadInput("the last message holds a call, but not in tool_calls: move it there")
            return {"messages": earlier, "expected": calls or []}
        case list():
            raise BadInput(
                "a case needs expected, a list of calls that is [] for none, or else the assistant's reply "
                "as its last message"
            )
    return {"expected": []}  # Validation will say what is wrong with the messages.


def _has_call_tag(text: str) -> bool:
    return any(tag[0] != "</think>" for tag in MODEL_MARKUP.finditer(text))
