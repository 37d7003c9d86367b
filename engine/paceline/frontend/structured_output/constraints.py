"""The forms that a request can demand of its output. Each makes a grammar, and judges a finished text.

Making a constraint is cheap. Its methods work on untrusted input, and are called only in helper processes.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import msgspec
from llguidance import gbnf_to_lark

from paceline.frontend.params import RequestError, StructuredOutputsParams
from paceline.frontend.structured_output.builder import NO_CONTROL_TOKENS, ControlTokens, GrammarBuilder
from paceline.frontend.structured_output.grammars import Grammars, accepts, lark, quoted, regex_terminal
from paceline.frontend.structured_output.json_schema import schema_grammars
from paceline.frontend.structured_output.structural_tag import expression, fixed_text, read_structural_tag

MAX_GRAMMAR_BYTES = 256 * 1024


class Constraint(ABC):
    # Whether an output that ran to its end-of-sequence token still has to pass `find_violation`.
    # One that a stop string or a stop token cut short always has to.
    always_check = True

    @property
    def markup(self) -> tuple[str, ...]:
        """The fixed text whose special tokens belong to the output, so that they are not skipped."""
        return ()

    @abstractmethod
    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars: ...

    def find_violation(self, text: str) -> str | None:
        """Return why `text` does not fit, or None if it does."""
        return None if accepts(self.grammars(), text) else f"{text[:100]!r} does not match"


@dataclass(frozen=True)
class Regex(Constraint):
    pattern: str

    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars:
        return [lark(f"start: {regex_terminal(self.pattern)}")]


@dataclass(frozen=True)
class Choice(Constraint):
    choices: tuple[str, ...]

    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars:
        # As one terminal the choices form a trie in the lexer. As rules, each would be an item of the parser.
        return [lark("start: CHOICE\nCHOICE: " + " | ".join(map(quoted, self.choices)))]

    def find_violation(self, text: str) -> str | None:
        return None if text in self.choices else f"{text[:100]!r} is not one of the choices"


@dataclass(frozen=True)
class UserGrammar(Constraint):
    """A grammar in Lark or GBNF."""

    source: str
    always_check = False  # it is its own definition, and may name special tokens that the text leaves out

    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars:
        try:
            return [lark(gbnf_to_lark.any_to_lark(self.source))]
        except Exception as error:  # the converter raises nothing narrower
            raise RequestError(f"The grammar is not valid: {error!s:.500}") from None


@dataclass(frozen=True)
class JsonSchema(Constraint):
    schema_json: str
    compact: bool = False  # no whitespace between tokens

    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars:
        try:
            schema = msgspec.json.decode(self.schema_json, type=dict)
        except ValueError as error:
            raise RequestError(f"The schema is not a JSON object: {error}.") from None
        return schema_grammars(schema, compact=self.compact)

    def find_violation(self, text: str) -> str | None:
        try:
            value = json.loads(text)
        except ValueError as error:
            return f"it is not valid JSON ({error})"
        # Only a helper process pays for importing jsonschema.
        from paceline.frontend.structured_output.validator import find_schema_violation

        return find_schema_violation(self.schema_json, value)


@dataclass(frozen=True)
class StructuralTag(Constraint):
    source: str
    always_check = False  # it is its own definition

    @property
    def markup(self) -> tuple[str, ...]:
        return tuple(fixed_text(read_structural_tag(self.source)))

    def grammars(self, tokens: ControlTokens = NO_CONTROL_TOKENS) -> Grammars:
        builder = GrammarBuilder(tokens)
        return builder.build(builder.one_of([expression(builder, read_structural_tag(self.source), [])]))


def constraint_from_params(params: StructuredOutputsParams) -> Constraint:
    form: Any = {"type": "object"} if params.json_object else params.json
    forms = (form, params.regex, params.choice, params.grammar, params.structural_tag)
    form = next(each for each in forms if each is not None)
    encoded = encode_json(form, "structured_outputs")
    if len(encoded) > MAX_GRAMMAR_BYTES:
        cause = f"A schema or grammar may have at most {MAX_GRAMMAR_BYTES} bytes."
        raise RequestError(cause, "structured_outputs")
    if params.regex is not None:
        return Regex(params.regex)
    if params.choice is not None:
        return Choice(tuple(params.choice))
    if params.grammar is not None:
        return UserGrammar(params.grammar)
    if params.structural_tag is not None:
        return StructuralTag(params.structural_tag)
    return JsonSchema(encoded.decode(), compact=params.disable_any_whitespace)


def encode_json(form: Any, field: str) -> bytes:
    """Return text in UTF-8, and anything else as JSON."""
    try:
        return form.encode() if isinstance(form, str) else msgspec.json.encode(form)
    except (RecursionError, TypeError, ValueError) as error:
        raise RequestError(f"{field} cannot be written as JSON: {error}.", field) from None
