import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.formats.catalog import reasoning_formats, tool_formats
from paceline.frontend.chat.formats.harmony import HARMONY
from paceline.frontend.chat.formats.reply import ChatFormat
from paceline.frontend.chat.reader import ReplyRules, Tool
from paceline.frontend.chat.reply_parser import ReplyParser

THINK = reasoning_formats()[0]
SCHEMA = json.dumps({"properties": {"s": {"type": "string"}, "n": {"type": ["integer", "null"]}}})
BOX = '{"box": {"size": 3}}'
TRICKY = json.dumps({"a": ['}]"\\', {"name": "</tool_call>"}], "é": -1.5e3}, ensure_ascii=False)
TWO = [("f", BOX), ("g", "{}")]


def markup(tools=None, reasoning=None, **rules):
    """Return the arguments of a parser."""
    format = ChatFormat(
        reasoning=reasoning, tools=tuple(each for each in tool_formats() if each.name == tools)
    )
    listed = (Tool("f", SCHEMA, False), Tool("g", "{}", False)) if tools else ()
    return HARMONY if tools == "openai" else format, ReplyRules(tools=listed, **rules)


def parse(markup, pieces):
    parser = ReplyParser(*markup)
    events = [
        event for at, piece in enumerate(["", *pieces]) for event in parser.feed(piece, at == len(pieces))
    ]
    message = as_message(events)
    calls = [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]
    return message.get("reasoning", ""), message["content"] or "", calls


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
    (markup("hermes"), '<tool_call>{"name": "f", "argu', ("", "", [("f", "")])),
    (markup("hermes"), hermes(call("g", "null"), call("g", '""')), ("", "", TWO[1:] * 2)),
    (markup("hermes"), hermes(CALLS[0]).removesuffix("call>"), ("", "", TWO[:1])),
    (markup("hermes"), 'a <tool_call>{"nam', ("", 'a <tool_call>{"nam', [])),
    (markup("hermes"), " 1 < 2 <tool_call> no <tool \n", ("", " 1 < 2 <tool_call> no <tool \n", [])),
    (markup("llama3_json"), call("f", BOX, "parameters") + "; " + CALLS[1], ("", "", TWO)),
    (markup("llama3_json"), "<|python_tag|>" + CALLS[0], ("", "", TWO[:1])),
    (markup("llama3_json"), '{"name": "Bob", "age": 3}', ("", '{"name": "Bob", "age": 3}', [])),
    (markup("llama3_json"), CALLS[0] + '; {"a": 1} b', ("", '{"a": 1} b', TWO[:1])),
    (
        markup("qwen3_coder"),
        "<tool_call><function=f><parameter=s>7</parameter><parameter=n>\nNone\n</parameter>"
        "<parameter=x>['a']</parameter><parameter=y>NaN</parameter></function></tool_call>",
        ("", "", [("f", '{"s": "7", "n": null, "x": ["a"], "y": "NaN"}')]),
    ),
    (markup("glm47"), "Use <tool_call> tags here.", ("", "Use <tool_call> tags here.", [])),
    (markup("pythonic"), r"[f(s='\x41\q\'', n=-1)]", ("", "", [("f", r"""{"s": "\u0041\\q'", "n": -1}""")])),
    (markup("llama3_json"), "[1, 2]", ("", "[1, 2]", [])),
    (markup("mistral"), f"[TOOL_CALLS] [{', '.join(CALLS)}]", ("", "", TWO)),
    (markup("mistral"), f"Sure[TOOL_CALLS]f[ARGS]{BOX}[TOOL_CALLS]g{{}}", ("", "Sure", TWO)),
    (markup(reasoning=THINK), "<think>\na < b\n</think>\n\nYes.", ("a < b", "Yes.", [])),
    (markup(reasoning=THINK), " No <think>ing", ("", " No <think>ing", [])),
    (markup(reasoning=THINK), "<think>cut </thi", ("cut </thi", "", [])),
    (markup(reasoning=THINK, thought="open"), "hm</think>Yes", ("hm", "Yes", [])),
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


def test_a_call_starts_as_soon_as_it_names_a_listed_tool():
    (start,) = ReplyParser(*markup("hermes")).feed('<tool_call>{"name": "f"', False)
    assert start.call.name == "f"
    assert not ReplyParser(*markup("llama3_json")).feed('{"name": "f"', False)  # it may be a JSON answer


def test_arguments_are_passed_on_before_the_call_ends():
    start, delta = ReplyParser(*markup("hermes")).feed(
        '<tool_call>{"name": "f", "arguments": {"box": "la', False
    )
    assert (start.call.name, delta.text) == ("f", '{"box": "la')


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


@pytest.mark.parametrize("tools", WRITERS)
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


@pytest.mark.slow
@pytest.mark.parametrize("tools", sorted({each.name for each in tool_formats()} | {"openai"}))
@pytest.mark.parametrize("thinking", [False, True])
def test_any_text_parses_alike_in_any_pieces_and_loses_nothing(tools, thinking):
    own, rng = markup(tools, reasoning=THINK if thinking else None), random.Random(0)
    format, rules = own
    valid = format.tools[0].write([("f", {"s": "a", "n": [1, {"b": None}]}, "a1b2c3d4e"), ("g", {}, "1")])
    for _ in range(40):
        scraps = rng.choices([*format.markup(rules), *SCRAPS, THINK.start], k=rng.randrange(5))
        scraps.insert(rng.randrange(len(scraps) + 1), valid[: rng.randrange(len(valid) + 1)])
        check_any_text(own, "".join(scraps), thinking, rng)


def check_any_text(own, text, thinking, rng):
    reasoning, content, calls = whole = parse(own, [text])
    assert parse(own, [*text, ""]) == parse(own, cut(text, rng)) == whole, text
    if own[0] is HARMONY:
        return
    if calls:
        assert all(name for name, _ in calls)
    elif thinking and text.lstrip().startswith(THINK.start):
        assert solid(reasoning + content) == solid(text.replace(THINK.start, "", 1).replace(THINK.end, "", 1))
    else:
        assert (reasoning, content) == ("", text) or any(stop in text for stop in own[0].stop)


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
        parser, sizes = ReplyParser(*markup("hermes")), []
        advance = parser._reader.advance
        monkeypatch.setattr(parser._reader, "advance", lambda *given: sizes.append(1) or advance(*given))
        for piece in [start, *[repeated] * count]:
            parser.feed(piece, last=False)
            sizes.append(len(parser._reader.unread) + 1)
        parser.feed("", last=True)
        return sum(sizes)

    assert work(1000) <= 10.5 * work(100)
