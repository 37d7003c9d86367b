"""Whatever a model draws under the masks, its calls parse and fit their schemas."""

import json
import random
import shutil

import jsonschema
import numpy as np
import pytest
from chat_cases import CASES, OWN_CASES
from chat_front_end import VOCAB, FrontEnd, sample
from scripted import write_tokenizer

from paceline import LLM, SamplingParams
from paceline.frontend.chat.events import as_message

SHORT = {"type": "string", "maxLength": 12}
SCHEMAS = {
    "nothing": {"type": "object", "properties": {}},
    "get": {
        "type": "object",
        "properties": {
            "word": SHORT | {"minLength": 2},
            "unit": {"enum": ["c", "it's", "42", 7, None]},
            "code": {"type": "string", "pattern": r"^[A-Z]{2}\d/x$"},
            "day": {"type": "string", "format": "date"},
            "count": {"type": "integer", "minimum": -3, "maximum": 40},
            "flag": {"type": "boolean"},
            "maybe": {"type": ["string", "null"], "maxLength": 3},
        },
        "required": ["word", "count"],
    },
    "get_more": {
        "type": "object",
        "properties": {
            "rows": {"type": "array", "items": {"$ref": "#/$defs/row"}, "minItems": 1, "maxItems": 2},
            "Either": {"anyOf": [{"type": "number", "minimum": 0, "maximum": 1}, {"$ref": "#/$defs/row"}]},
        },
        "required": ["rows"],
        "$defs": {
            "row": {
                "type": "object",
                "properties": {"id": {"const": 1}, "name": SHORT, "next": {"$ref": "#/$defs/row"}},
                "required": ["id"],
                "additionalProperties": False,
            }
        },
    },
}
FREE_TEXT = {"say": {"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]}}


def tools_of(schemas):
    return [
        {"type": "function", "function": {"name": name, "parameters": each}} for name, each in schemas.items()
    ]


def weights(front_end):
    """Favour what closes a string or a call, and the characters that could break one."""
    found = np.ones(VOCAB)
    found[front_end.ids("\"'\\\n<>{}[](),")] = 8
    found[[id for _, id in front_end.input_processor.tokenizer.control_tokens]] = 8
    return found


QUICK = [pytest.param(each, True, 4, id=each.name) for each in OWN_CASES]
FULL = [
    pytest.param(each, as_tokens, 200, id=f"{each.name}-{as_tokens}-200", marks=pytest.mark.nightly)
    for each in CASES
    for as_tokens in ((True, False) if each in OWN_CASES else (True,))
    if each.calls or each.name == "gemma3"
]


@pytest.mark.slow
@pytest.mark.parametrize(("case", "as_tokens", "count"), QUICK + FULL)
def test_a_random_models_forced_calls_parse_and_validate(case, as_tokens, count, tmp_path):
    front_end = FrontEnd(tmp_path, case.source, case.special_tokens if as_tokens else ())
    # A random model can end free text only with a single token.
    schemas = SCHEMAS | FREE_TEXT if as_tokens and case.name != "dsml" else SCHEMAS
    params = {"n": count, "thinking_token_budget": 5}
    turn = front_end.admit(params=params, tools=tools_of(schemas), tool_choice="required")
    rng, called = random.Random(case.name), set()
    for index, parser in enumerate(turn.parsers):
        sequence = sample(turn, index, rng, weights(front_end))
        assert sequence.finish_reason == "stop"
        events = [event for text in sequence.texts for event in parser.feed(text, last=False)]
        message = as_message(events + parser.feed("", last=True))
        assert message["content"] is None and message["tool_calls"], sequence.text
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], json.loads(call["function"]["arguments"])
            validator = jsonschema.Draft202012Validator(
                schemas[name], format_checker=jsonschema.FormatChecker()
            )
            assert validator.is_valid(arguments), (sequence.text, arguments)
            called.add(name)
        assert len({call["id"] for call in message["tool_calls"]}) == len(message["tool_calls"])
    assert count < 200 or called == schemas.keys()


@pytest.mark.slow
def test_llm_chat_takes_the_same_path_through_the_engine(folder, tmp_path):
    (own,) = [each for each in OWN_CASES if each.name == "qwen_xml"]
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    write_tokenizer(
        tmp_path,
        template=own.source.replace("tools | tojson", "tools[0].function.name"),
        special=own.special_tokens,
    )
    schema = {"type": "object", "properties": {"unit": {"enum": ["c", 7]}}, "required": ["unit"]}
    params = SamplingParams(n=8, max_tokens=160, seed=0, thinking_token_budget=3)
    llm = LLM(str(tmp_path), max_model_len=256)
    (output,) = llm.chat(
        [{"role": "user", "content": "Go."}],
        params,
        use_tqdm=False,
        tools=tools_of({"f": schema}),
        tool_choice="required",
        parallel_tool_calls=False,
    )
    for choice in output.outputs:
        (call,) = choice.message["tool_calls"]
        assert call["function"]["name"] == "f" and "<tool_call>" not in choice.text
        assert call["function"]["arguments"] in ('{"unit": "c"}', '{"unit": 7}')
