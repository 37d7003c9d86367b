import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.frontend.chat.old_formats import REASONING_FORMATS, TOOL_FORMATS
from paceline.frontend.chat.parser import Markup, ReplyParser

THINK = REASONING_FORMATS["qwen3"]
BOX = '{"box": {"size": 3}}'
TRICKY = json.dumps({"a": ['}]"\\', {"name": "</tool_call>"}], "é": -1.5e3}, ensure_ascii=False)
TWO = [("f", BOX), ("g", "{}")]


def markup(tools=None, **fields):
    return Markup(tools=TOOL_FORMATS.get(tools), tool_names={"f", "g"}, **fields)


def parse(markup, pieces):
    parser, texts, calls = ReplyParser(markup), {"reasoning": "", "content": ""}, {}
    for number, piece in enumerate(pieces, 1):
        for part in parser.feed(piece, last=number == len(pieces)):
            if part.call:
                calls[part.call] = calls.get(part.call, "") + part.text
            else:
                texts[part.kind] += part.text
    assert [call.index for call in calls] == list(range(len({call.id for call in calls})))
    return texts["reasoning"], texts["content"], [(call.name, text) for call, text in calls.items()]


def hermes(*bodies):
    return "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def call(name, arguments, key="arguments"):
    return f'{{"name": "{name}", "{key}": {arguments}}}'


CALLS = call("f", BOX), call("g", "{}")
CASES = [
    (markup("hermes"), "Let me see.\n" + hermes(*CALLS), ("", "Let me see.", TWO)),
    (markup("hermes", one_call=True), hermes(*CALLS), ("", "", TWO[:1])),
    (markup("hermes"), hermes(call("f", TRICKY)) + "\nDone.", ("", "Done.", [("f", TRICKY)])),
    (markup("hermes"), hermes(f'{{"arguments": {BOX}, "name": "f"}}', '{"name": "g"}'), ("", "", TWO)),
    (markup("hermes"), hermes(call("f", json.dumps(BOX))), ("", "", TWO[:1])),
    (markup("hermes"), '<tool_call>{"name": "f", "arguments": {"bo', ("", "", [("f", '{"bo')])),
    (markup("hermes"), hermes(call("g", "null"), call("g", '""')), ("", "", TWO[1:] * 2)),
    (markup("hermes"), hermes(CALLS[0]).removesuffix("call>"), ("", "", TWO[:1])),
    (markup("hermes"), 'a <tool_call>{"nam', ("", 'a <tool_call>{"nam', [])),
    (markup("hermes"), " 1 < 2 <tool_call> no <tool \n", ("", " 1 < 2 <tool_call> no <tool \n", [])),
    (markup("llama3_json"), call("f", BOX, "parameters") + "; " + CALLS[1], ("", "", TWO)),
    (markup("llama3_json"), "<|python_tag|>" + CALLS[0], ("", "", TWO[:1])),
    (markup("llama3_json"), '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [])),
    (markup("llama3_json"), CALLS[0] + '; {"a": 1} b', ("", '{"a": 1} b', TWO[:1])),
    (markup("llama3_json"), "[1, 2]", ("", "[1, 2]", [])),
    (markup("mistral"), f"[TOOL_CALLS] [{', '.join(CALLS)}]", ("", "", TWO)),
    (markup("mistral"), f"Sure[TOOL_CALLS]f[ARGS]{BOX}[TOOL_CALLS]g{{}}", ("", "Sure", TWO)),
    (markup(reasoning=THINK), "<think>\na < b\n</think>\n\nYes.", ("a < b", "Yes.", [])),
    (markup(reasoning=THINK), " No <think>ing", ("", " No <think>ing", [])),
    (markup(reasoning=THINK), "<think>cut </thi", ("cut </thi", "", [])),
    (markup(reasoning=THINK, starts_reasoning=True), "hm</think>Yes", ("hm", "Yes", [])),
    (
        markup("hermes", reasoning=THINK),
        "<think><tool_call>?</think>" + hermes(*CALLS),
        ("<tool_call>?", "", TWO),
    ),
]


@pytest.mark.parametrize(("markup", "text", "expected"), CASES)
def test_every_split_gives_the_same_reply(markup, text, expected):
    assert parse(markup, [text]) == expected
    assert parse(markup, [*text, ""]) == expected
    for at in range(len(text)):
        assert parse(markup, [text[:at], text[at:]]) == expected


def test_arguments_are_passed_on_before_the_call_ends():
    parser = ReplyParser(markup("hermes"))
    (part,) = parser.feed('<tool_call>{"name": "f", "arguments": {"box": "la', last=False)
    assert (part.call.name, part.text) == ("f", '{"box": "la')


seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
SCRAPS = [*CALLS, *'{}[]",:\\ \nf', '"name"', '"f"', '"arguments"', '{"name": "g",', '"\\ud800"', " " * 300]
VALUES = st.recursive(
    st.none()
    | st.integers()
    | st.text(max_size=4)
    | st.sampled_from(['}]"\\', "</tool_call>", "[TOOL_CALLS]"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("name"), inner),
    max_leaves=4,
)
PROSE = st.text("ab <[/é\n", max_size=8).map(lambda text: f"x{text}y")
WRITERS = {
    "hermes": lambda calls: hermes(*(call(*each) for each in calls)),
    "llama3_json": lambda calls: "<|python_tag|>" + "; ".join(call(*each, "parameters") for each in calls),
    "mistral": lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{arguments}" for name, arguments in calls),
}


def cut(text, rng):
    ends = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(6)))
    return [text[start:end] for start, end in zip([0, *ends], [*ends, None], strict=True)]


def solid(text):
    return re.sub(r"\s", "", text)


@pytest.mark.parametrize("tools", TOOL_FORMATS)
@seeded
@given(
    PROSE,
    PROSE,
    st.lists(
        st.tuples(st.sampled_from("fg"), VALUES.map(lambda v: json.dumps({"a": v}))), min_size=1, max_size=3
    ),
    st.randoms(use_true_random=True),
)
def test_what_a_model_writes_is_read_back_with_no_markup(tools, thought, words, calls, rng):
    text = f"<think>\n{thought}\n</think>\n\n{words}\n{WRITERS[tools](calls)}"
    for pieces in ([text], [*text], cut(text, rng)):
        assert parse(markup(tools, reasoning=THINK), pieces) == (thought, words, calls)


@pytest.mark.parametrize("tools", TOOL_FORMATS)
@settings(seeded, max_examples=150)
@given(data=st.data(), thinking=st.booleans(), rng=st.randoms(use_true_random=True))
def test_any_text_parses_alike_in_any_pieces_and_loses_nothing(tools, data, thinking, rng):
    own = markup(tools, reasoning=THINK if thinking else None)
    scraps = st.sampled_from([*filter(None, own.markers), *SCRAPS])
    text = "".join(data.draw(st.lists(scraps, max_size=12))) + data.draw(st.text(max_size=3))
    reasoning, content, calls = whole = parse(own, [text])
    assert parse(own, [*text, ""]) == parse(own, cut(text, rng)) == whole
    if calls:
        assert all(name and arguments for name, arguments in calls)
    elif thinking and text.lstrip().startswith(THINK.start):
        assert solid(reasoning + content) == solid(text.replace(THINK.start, "", 1).replace(THINK.end, "", 1))
    else:
        assert (reasoning, content) == ("", text)


@pytest.mark.parametrize(
    ("start", "repeated"),
    [
        ("a", " \n"),
        ("<tool_call>", " \n"),
        ('<tool_call>{"name": "f", "arguments": {"a": "', "text "),
        ('<tool_call>{"arguments": {"a": "', "text "),
        ("", '<tool_call>{"a": ['),
    ],
)
def test_work_grows_no_faster_than_the_reply(monkeypatch, start, repeated):
    def work(count):
        """Return the parser's steps, plus the characters left unread after each piece."""
        parser, sizes = ReplyParser(markup("hermes")), []
        advance = parser._advance
        monkeypatch.setattr(parser, "_advance", lambda *given: sizes.append(1) or advance(*given))
        for piece in [start, *[repeated] * count]:
            parser.feed(piece, last=False)
            sizes.append(len(parser._unread) + 1)
        parser.feed("", last=True)
        return sum(sizes)

    assert work(1000) <= 10.5 * work(100)
