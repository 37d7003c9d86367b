"""Builds a Lark grammar out of free text, markup and JSON, for replies that mix them.

llguidance does not count a control token, such as `<tool_call>`, as the text that spells it. The builder
hides that: its callers give text, and it names the token wherever the vocabulary has one.
"""

import hashlib
import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any, NamedTuple

from paceline.frontend.markers import markup_pieces
from paceline.frontend.structured_output.grammars import Grammars, lark, named, quoted, serialize

ANY_TEXT = "/(?s:.*)/"
SPACE = r"/[ \t\r\n]{1,8}/?"  # bounded, so that a model cannot pad its way to the token limit


class ControlTokens(NamedTuple):
    """The tokens that llguidance matches only by their id."""

    ids: frozenset[tuple[str, int]] = frozenset()
    eos_ids: tuple[int, ...] = ()


NO_CONTROL_TOKENS = ControlTokens()


class GrammarBuilder:
    """Collects rules. Its methods take and return Lark expressions."""

    def __init__(self, tokens: ControlTokens) -> None:
        self.tokens = tokens
        self._ids = dict(tokens.ids)
        self._lines: list[str] = []
        self._names: dict[str, str] = {}  # by definition, so that equal rules are written once
        self._subgrammars: dict[str, dict[str, Any]] = {}  # by name
        self._count = 0

    def build(self, start: str) -> Grammars:
        return [lark("\n".join([f"start: {start}", *self._lines])), *self._subgrammars.values()]

    def reserve(self) -> str:
        """Return a name for a rule that refers to itself, to `define` later."""
        self._count += 1
        return f"r{self._count}"

    def define(self, name: str, body: str) -> str:
        self._lines.append(f"{name}: {body}")
        return name

    def rule(self, body: str, attributes: str = "") -> str:
        definition = f"[{attributes}]: {body}" if attributes else f": {body}"
        if definition not in self._names:
            self._names[definition] = self.reserve()
            self._lines.append(self._names[definition] + definition)
        return self._names[definition]

    def one_of(self, alternatives: Iterable[str]) -> str:
        return self.rule(" | ".join(each.strip() or '""' for each in dict.fromkeys(alternatives)))

    def lexeme(self, body: str) -> str:
        """Return a terminal: one regular expression, which may use `&` and `~`."""
        if body not in self._names:
            self._names[body] = self.define(self.reserve().upper(), body)
        return self._names[body]

    def embed(self, grammars: Grammars) -> str:
        """Return a reference to another grammar, such as a JSON schema's."""
        # Named by its content, so that the names in an embedded builder's grammar never clash with ours.
        name = "g" + hashlib.sha256(serialize(grammars).encode()).hexdigest()[:16]
        self._subgrammars |= {each["name"]: each for each in named(name, grammars)}
        return f"@{name}"

    def literal(self, text: str) -> str:
        return " ".join(map(self._piece, self._split(text)))

    def markup(self, text: str) -> str:
        """Match `text`, with any whitespace or none where it has a line break, or a space at either end."""
        return f" {SPACE} ".join(map(self.literal, markup_pieces(text)))

    def is_end_of_sequence(self, text: str) -> bool:
        return self._ids.get(text) in self.tokens.eos_ids

    def marker_in(self, text: str, prefix: str) -> str:
        """Return what tells that `text` has begun: `prefix`, or the control token that starts `text`."""
        first = self._split(text)[0]
        return first if first in self._ids else prefix

    def opener(self, marker: str) -> str:
        """Match `marker` at the start of a text that could otherwise be read as free text."""
        first, *rest = self._split(marker)
        head = f"{SPACE} {self._piece(first)}"
        return " ".join([head if first in self._ids else self.rule(head, "lazy"), *map(self._piece, rest)])

    def text_until(
        self,
        exits: Mapping[str, str],
        *,
        may_end: bool = False,
        without: Collection[str] = (),
        never: str = "",
        max_tokens: int | None = None,
    ) -> str:
        """Match any text up to the first of some markers, that marker, and then the expression it maps to.

        A marker counts whether it comes as its control tokens or spelled out, since a parser sees only text.

        Args:
            may_end: the text may also run to the end, with no marker.
            without: other markers whose control tokens the text may not hold.
            never: a marker that the text may not spell out.
            max_tokens: after this many tokens of text, a marker has to follow.
        """
        if max_tokens == 0:
            return self.one_of(f"{self.literal(marker)} {then}" for marker, then in exits.items())
        limit = f"max_tokens={max_tokens}" if max_tokens else ""
        pattern = f"({ANY_TEXT} & ~({ANY_TEXT} {quoted(never)} {ANY_TEXT}))" if never else ANY_TEXT
        text = self.rule(self.lexeme(pattern), limit)
        # At the limit llguidance ends the lexeme that was defined first, so that has to be the plain text.
        alternatives = [f"{text} {self.literal(marker)} {then}" for marker, then in exits.items() if limit]
        for marker, then in exits.items():
            # Text ends by itself at a control token. Otherwise it has to be told to stop at its first chance.
            spelled = self.lexeme(f"{pattern} {quoted(marker)}")
            alternatives.append(f"{self.rule(spelled, ', '.join(filter(None, ['lazy', limit])))} {then}")
            first, *rest = self._split(marker)
            if first in self._ids:
                alternatives.append(f"{text} {self.literal(marker)} {then}")
            elif rest:
                head = self.rule(self.lexeme(f"{pattern} {quoted(first)}"), limit)
                alternatives.append(" ".join([head, *map(self._piece, rest), then]))
        ending = self.one_of([*alternatives, text] if may_end else alternatives)
        # Each control token would start a new lexeme, and with it a new count.
        others = "" if limit else self._other_tokens([*exits, *without])
        return self.rule(f"({text} {others})* {ending}") if others else ending

    def text_before(self, pattern: str, closer: str) -> str:
        """Match a text that fits the terminal `pattern` and does not hold `closer`, and then `closer`."""
        first, *rest = self._split(closer)
        text = self.lexeme(f"({pattern}) & ~({ANY_TEXT} {quoted(closer.strip())} {ANY_TEXT})")
        # In one lexeme, because the lexer would take the closer's first characters for more of the text.
        head = (
            f"{text} {self._piece(first)}" if first in self._ids else self.lexeme(f"{text} {quoted(first)}")
        )
        return " ".join([head, *map(self._piece, rest)])

    def _split(self, text: str) -> list[str]:
        """Split `text` into control tokens and the runs between them."""
        found = sorted((token for token in self._ids if token in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
        return [piece for piece in pieces if piece]

    def _piece(self, piece: str) -> str:
        return f"<[{self._ids[piece]}]>" if piece in self._ids else quoted(piece)

    def _other_tokens(self, markers: list[str]) -> str:
        """Match any control token that neither ends the output nor is part of one of `markers`."""
        excluded = set(self.tokens.eos_ids)
        for marker in markers:
            excluded.update(self._ids[piece] for piece in self._split(marker) if piece in self._ids)
        ranges: list[list[int]] = []
        for id in sorted(set(self._ids.values()) - excluded):
            if ranges and ranges[-1][1] == id - 1:
                ranges[-1][1] = id
            else:
                ranges.append([id, id])
        return f"<[{','.join(f'{low}-{high}' for low, high in ranges)}]>" if ranges else ""
