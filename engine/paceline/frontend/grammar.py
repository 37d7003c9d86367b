"""Structured output: turns what a request asks for into an llguidance grammar, and checks it."""

import json
from collections.abc import Callable, Collection
from typing import Any

import msgspec
from llguidance import gbnf_to_lark, regex_to_lark

from paceline.frontend.chat.parser import Markup
from paceline.frontend.params import RequestError, StructuredOutputsParams
from paceline.matchers import compile_matcher
from paceline.messages import Grammar

Rules = list[dict[str, Any]]  # llguidance's list of grammars. The first is the root, and names the others.

MAX_GRAMMAR_BYTES = 256 * 1024
MAX_TOOLS_BYTES = 512 * 1024
# Space only after a separator, and little of it, so that a model cannot pad its way to the token limit.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": r",( |\n[ \t]{0,20})?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
_MORE_PROPERTIES = ("$ref", "allOf", "anyOf", "oneOf", "minProperties")
_COMPACT = {"item_separator": ",", "key_separator": ":"}


def output_rules(asked: StructuredOutputsParams) -> Rules:
    form = asked.json or asked.regex or asked.choice or asked.grammar or ""
    if len(form.encode() if isinstance(form, str) else msgspec.json.encode(form)) > MAX_GRAMMAR_BYTES:
        cause = f"A schema or grammar may have at most {MAX_GRAMMAR_BYTES} bytes."
        raise RequestError(cause, "structured_outputs")
    if asked.regex is not None:
        # As in a schema's pattern, \d and \w are ASCII: nobody who asks for a digit means Unicode's.
        return [{"lark_grammar": f"start: /{regex_to_lark(asked.regex, 'dw') or '(?:)'}/"}]
    if asked.choice is not None:
        return [{"lark_grammar": "start: " + " | ".join(map(_literal, asked.choice))}]
    if asked.grammar is not None:
        try:
            return [{"lark_grammar": gbnf_to_lark.any_to_lark(asked.grammar)}]
        except Exception as error:  # the converter raises nothing narrower
            raise RequestError(f"The grammar is not valid: {error}") from None
    schema = {"type": "object"} if asked.json_object else asked.json
    if isinstance(schema, str):
        try:
            schema = msgspec.json.decode(schema, type=dict)
        except (RecursionError, ValueError) as error:
            raise RequestError(f"The schema is not a JSON object: {error}.") from None
    return [_json_rule(schema or {}, _COMPACT if asked.disable_any_whitespace else {})]


def call_rules(tools: dict[str, dict[str, Any] | None], several: bool) -> Rules:
    """A call, or a list of calls, to `tools`, which maps names to the schemas of their arguments."""
    if len(msgspec.json.encode(tools)) > MAX_TOOLS_BYTES:
        raise RequestError(f"The schemas of forced tools may have at most {MAX_TOOLS_BYTES} bytes.", "tools")
    rules, calls = [], []
    for index, (name, schema) in enumerate(tools.items()):
        rules.append({"name": f"tool{index}"} | _json_rule(_arguments(schema or {"properties": {}}), {}))
        calls.append(_literal(f'{{"name": {json.dumps(name)}, "arguments": ') + f' @tool{index} "}}"')
    start = '"[" call (", " call)* "]"' if several else "call"
    return [{"lark_grammar": f"start: {start}\ncall: {' | '.join(calls)}"}, *rules]


def after_reasoning(rules: Rules, markup: Markup, token_id: Callable[[str], int | None]) -> Rules:
    """Let the model think freely first."""
    if not markup.reasoning:
        return rules
    start_id, end_id = token_id(markup.reasoning.start), token_id(markup.reasoning.end)
    opener = _literal(markup.reasoning.start) if start_id is None else f"<[{start_id}]>"
    if end_id is None:
        thought = f"thought[suffix={_literal(markup.reasoning.end)}]: /(?s:.*)/"
    else:
        thought = f"thought: /(?s:.*)/ <[{end_id}]>"
    thinking = r"thought /\n{0,2}/" if markup.starts_reasoning else rf"({opener} thought /\n{{0,2}}/)?"
    return [
        {"lark_grammar": f"start: {thinking} @answer\n{thought}"},
        rules[0] | {"name": "answer"},
        *rules[1:],
    ]


def spelled_out(rules: Rules, added_tokens: Collection[str]) -> Rules:
    """Let a grammar's text, such as `<think>`, be written in ordinary tokens.

    llguidance forces certain text as the tokenizer would split it, and then refuses an added token as text.
    """
    text = msgspec.json.encode(rules).decode().replace("\\", "")
    if not any(token in text for token in added_tokens):
        return rules
    root = '%llguidance {"no_forcing": true}\nstart: @spelled'
    return [{"lark_grammar": root}, rules[0] | {"name": "spelled"}, *rules[1:]]


def checked_grammar(rules: Rules, tokenizer_file: str, vocab_size: int, eos_ids: tuple[int, ...]) -> Grammar:
    """Compiles the grammar once here, so that it cannot fail to compile beside the step loop."""
    if not eos_ids:
        raise RequestError("Structured output needs a model with an end-of-sequence token.")
    grammar = Grammar(msgspec.json.encode({"grammars": rules}).decode(), tokenizer_file, vocab_size, eos_ids)
    try:
        problem = compile_matcher(grammar).get_error()
    except ValueError as error:
        problem = str(error)
    if problem:
        cause = problem.partition("\n<state>")[0].replace("NoExtensionBias", "no text can match it")
        raise RequestError(f"The schema or grammar cannot be used: {cause[:500]}")
    return grammar


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _arguments(schema: dict[str, Any]) -> dict[str, Any]:
    """A tool that lists its arguments takes no others, unless its schema may name more elsewhere."""
    whole = {"type": "object"} | schema
    try:
        complete = set(schema.get("required", ())) <= set(schema["properties"])
    except (KeyError, TypeError):  # llguidance says what is wrong, if anything is
        return whole
    if complete and schema.keys().isdisjoint(_MORE_PROPERTIES):
        whole.setdefault("additionalProperties", False)
    return whole


def _json_rule(schema: dict[str, Any], style: dict[str, str]) -> dict[str, Any]:
    return {"json_schema": schema | {"x-guidance": _JSON_STYLE | style}}
