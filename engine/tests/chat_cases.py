"""Chat templates to test against, each with the richest turn that it can write.

transformers is the oracle: it renders the turn, which gives the text that a model would generate, and it
renders the turn again as history. The small templates here are our own. Those of real models are read from
the folder in PACELINE_TEST_DATA, and their cases skip without it.
"""

import json
import os
import re
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import pytest

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Look up the weather.",
            "parameters": {
                "type": "object",
                "properties": {
                    "city": {"type": "string", "description": "Where."},
                    "days": {"type": "integer", "description": "How far ahead."},
                    "metric": {"type": "boolean", "description": "In which units."},
                    "zip": {"type": "string", "description": "A postcode."},
                },
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "write_file",
            "description": "Write a file.",
            "parameters": {
                "type": "object",
                "properties": {
                    "lines": {"type": "array", "items": {"type": "string"}, "description": "Its lines."},
                    "options": {
                        "type": "object",
                        "properties": {"mode": {"type": "number"}, "owner": {"type": "string"}},
                        "description": "How.",
                    },
                    "text": {"type": "string", "description": "Its text."},
                },
                "required": ["text"],
            },
        },
    },
]
CALLS = [
    ("get_weather", {"city": "São Paulo", "days": 3, "metric": True, "zip": "10115"}),
    (
        "write_file",
        {
            "lines": ["a, b", "}]"],
            "options": {"mode": -0.5, "owner": "me"},
            "text": '  if a < b:\n\t"it\'s" \\n\n',
        },
    ),
]
REASONING, TEXT = "Two things: is 1 < 2?\nYes.", "Let me look."
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What now?"}]
NAMED_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_TAG = re.compile(r"<[|｜][^<>\s]*>|<[\w]+\|>|</?[\w:]+>|\[/?[A-Z_]+\]|｜DSML｜|\]<\]minimax\[>\[")


def markers_in(text):
    return sorted(set(_TAG.findall(text)))


@dataclass
class Case:
    name: str
    tool_format: str | None  # the names that the log should give
    reasoning_format: str | None
    end: str  # what the template writes after the turn, from its end-of-sequence token on
    calls: int = 2
    has_text: bool = True
    has_reasoning: bool = True
    lists_tools: bool = True
    string_arguments: bool = False
    writes_text_after_results: bool = False  # which would end the turn, so the text needs its own message
    kwargs: dict = field(default_factory=dict)
    own_source: str | None = None

    @cached_property
    def source(self):
        if self.own_source:
            return self.own_source
        path = Path(
            os.environ.get("PACELINE_TEST_DATA", "/nonexistent"), "chat-templates", f"{self.name}.jinja"
        )
        if not path.exists():
            pytest.skip("needs the chat templates in PACELINE_TEST_DATA")
        return path.read_text(encoding="utf-8")

    @property
    def tools(self):
        return TOOLS if self.calls else None

    @property
    def turn(self):
        """The assistant's message, as OpenAI's chat API would return it."""
        message = {"role": "assistant", "content": TEXT if self.has_text else None}
        if self.has_reasoning:
            message["reasoning"] = REASONING
        for index, (name, arguments) in enumerate(CALLS[: self.calls]):
            function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
            id = f"functions.{name}:{index}" if self.tool_format == "kimi_k2" else f"callid00{index}"
            message.setdefault("tool_calls", []).append({"id": id, "type": "function", "function": function})
        return message

    @cached_property
    def reply(self):
        """The text that a model generates for `turn`, without its end-of-sequence token."""
        prompt = self.render(QUESTION)
        whole = self.render([*QUESTION, self.turn], add_generation_prompt=False)
        assert whole.startswith(prompt) and whole.endswith(self.end), (prompt[-80:], whole[-400:])
        return whole[len(prompt) :].removesuffix(self.end)

    @property
    def special_tokens(self):
        """The tags in the reply, for a tokenizer that has them as special tokens."""
        tags = markers_in(self.render(QUESTION)[-30:] + self.reply)
        # One format makes a tag of each argument's key.
        return sorted(tag for tag in tags if f'"{tag.strip("</>")}' not in json.dumps([*CALLS, "item"]))

    def history(self, turn=None):
        """The conversation of the next request, with `turn` as the client got it."""
        turn = turn or self.turn
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": f"Result {index}."}
            for index, call in enumerate(turn.get("tool_calls") or [])
        ]
        return [*QUESTION, turn, *(results or [{"role": "user", "content": "And then?"}])]

    def next_prompt(self, turn):
        """Return transformers' prompt for the request that follows `turn`."""
        messages = self.history(turn)
        if self.writes_text_after_results:
            text = {key: value for key, value in turn.items() if key != "tool_calls"}
            calls = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
            messages[len(QUESTION) : len(QUESTION) + 1] = text, calls
        return self.render(messages)

    def render(self, messages, add_generation_prompt=True):
        """Return transformers' prompt. Ours adds the tools where the template lists none."""
        from transformers.utils.chat_template_utils import render_jinja_template

        (text,), _ = render_jinja_template(
            [list(map(self._for_transformers, messages))],
            tools=self.tools,
            chat_template=self.source,
            add_generation_prompt=add_generation_prompt,
            **NAMED_TOKENS | self.kwargs,
        )
        return text

    def _for_transformers(self, message):
        message = {key: value for key, value in message.items() if value is not None}
        message.setdefault("content", None if self.string_arguments else "")
        if reasoning := message.get("reasoning"):
            message |= {"reasoning_content": reasoning, "thinking": reasoning}
        if "tool_calls" in message and not self.string_arguments:
            message["tool_calls"] = [
                call
                | {"function": call["function"] | {"arguments": json.loads(call["function"]["arguments"])}}
                for call in message["tool_calls"]
            ]
        return message


def own_template(call, start="", separator="", end="", think=("<think>", "</think>"), macros=""):
    """Return a small template. In `call`, `c` is the call and `f` its function. The rest is plain text."""
    start, separator, end, opener, closer = (json.dumps(each) for each in (start, separator, end, *think))
    return (
        f"{macros}{{% if tools %}}<|turn|>tools: {{{{ tools | tojson }}}}</s>{{% endif %}}"
        "{% for m in messages %}<|turn|>{{ m.role }}: "
        f"{{% if m.reasoning_content %}}{{{{ {opener} + m.reasoning_content + {closer} }}}}{{% endif %}}"
        "{{ m.content }}{% for c in m.tool_calls %}{% set f = c.function %}"
        f"{{{{ {start} if loop.first else {separator} }}}}{call}{{{{ {end} if loop.last }}}}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant: {% endif %}"
    )


def _own(name, tool_format, reasoning_format="qwen3", *, call, fields=None, **parts):
    source = own_template(call, **parts)
    return Case(name, tool_format, reasoning_format, "</s>", own_source=source, **fields or {})


def _each(argument):
    """Write `argument` for each key `k` and value `v`. `raw` is the value, unquoted if a string."""
    raw = "{% set raw = v if v is string else v | tojson %}"
    return f"{{% for k, v in f.arguments.items() %}}{raw}{argument}{{% endfor %}}"


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_ARGUMENTS = "{{ f.arguments | tojson }}"
_NL = "{{ '\\n' }}"
_DSML = "｜DSML｜"
_M3 = "]<]minimax[>["
_GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    '{% for k in v %}{{ k }}:{{ value(v[k]) }}{{ "," if not loop.last }}{% endfor %}}{% elif v is iterable %}'
    '[{% for x in v %}{{ value(x) }}{{ "," if not loop.last }}{% endfor %}]'
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_ELEMENTS = (
    "{% macro inner(v) %}{% if v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}"
    f"{{% set tag = x if v is mapping else 'item' %}}{_M3}<{{{{ tag }}}}>"
    f"{{{{ inner(v[x] if v is mapping else x) }}}}{_M3}</{{{{ tag }}}}>"
    "{% endfor %}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_HARMONY = (
    "{% if tools %}<|start|>developer<|message|>{{ tools | tojson }}<|end|>{% endif %}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    f"<|channel|>commentary to=functions.{{{{ f.name }}}} <|constrain|>json<|message|>{_ARGUMENTS}<|call|>"
    "{% else %}{{ '<|channel|>final' if m.role == 'assistant' }}<|message|>{{ m.content }}<|end|>{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)

OWN_CASES = [
    _own("hermes", "hermes", call=f"<tool_call>{_NL}{_JSON}{_NL}</tool_call>", separator="\n"),
    _own(
        "qwen_xml",
        "qwen3_coder",
        call=f"<tool_call>{_NL}<function={{{{ f.name }}}}>{_NL}"
        + _each(f"<parameter={{{{ k }}}}>{_NL}{{{{ raw }}}}{_NL}</parameter>{_NL}")
        + f"</function>{_NL}</tool_call>",
    ),
    _own(
        "glm",
        "glm47",
        call=f"<tool_call>{{{{ f.name }}}}{_NL}"
        + _each(f"<arg_key>{{{{ k }}}}</arg_key>{_NL}<arg_value>{{{{ raw }}}}</arg_value>{_NL}")
        + "</tool_call>",
    ),
    _own(
        "gemma",
        "gemma4",
        "gemma4",
        call="<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        think=("<|channel>thought\n", "<channel|>"),
        macros=_GEMMA_VALUE,
    ),
    Case("harmony", "openai", "openai_gptoss", "<|call|>", calls=1, has_text=False, own_source=_HARMONY),
    _own(
        "python",
        "lfm2",
        call="{{ f.name }}(" + _each("{{ k }}={{ '%r' % (v,) }}{{ ', ' if not loop.last }}") + ")",
        start="<|tool_call_start|>[",
        separator=", ",
        end="]<|tool_call_end|>",
    ),
    _own(
        "pythonic",
        "pythonic",
        call="{{ f.name }}(" + _each("{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}") + ")",
        start="[",
        separator=", ",
        end="]",
        fields={"has_text": False},
    ),
    _own(
        "llama",
        "llama3_json",
        call=_JSON.replace('"arguments"', '"parameters"'),
        separator="; ",
        fields={"has_text": False},
    ),
    _own(
        "mistral_ids",
        "mistral",
        "mistral",
        call=f"[TOOL_CALLS]{{{{ f.name }}}}[CALL_ID]{{{{ c.id }}}}[ARGS]{_ARGUMENTS}",
        think=("[THINK]", "[/THINK]"),
    ),
    _own(
        "mistral_list",
        "mistral",
        call="{{ raise_exception('bad id') if c.id | length != 9 }}" + _JSON[:-1] + ', "id": "{{ c.id }}"}',
        start="[TOOL_CALLS] [",
        separator=", ",
        end="]",
    ),
    _own(
        "deepseek",
        "deepseek_v31",
        call=f"<｜tool▁call▁begin｜>{{{{ f.name }}}}<｜tool▁sep｜>{_ARGUMENTS}<｜tool▁call▁end｜>",
        start="<｜tool▁calls▁begin｜>",
        end="<｜tool▁calls▁end｜>",
    ),
    _own(
        "dsml",
        "deepseek_v32",
        call=f'<{_DSML}invoke name="{{{{ f.name }}}}">{_NL}'
        + _each(
            f'<{_DSML}parameter name="{{{{ k }}}}" string="{{{{ (v is string) | tojson }}}}">'
            f"{{{{ raw }}}}</{_DSML}parameter>{_NL}"
        )
        + f"</{_DSML}invoke>{_NL}",
        start=f"\n\n<{_DSML}function_calls>\n",
        end=f"</{_DSML}function_calls>",
    ),
    _own(
        "kimi",
        "kimi_k2",
        call=f"<|tool_call_begin|>{{{{ c.id }}}}<|tool_call_argument_begin|>{_ARGUMENTS}<|tool_call_end|>",
        start="<|tool_calls_section_begin|>",
        end="<|tool_calls_section_end|>",
    ),
    _own("minimax_m1", "minimax", call=_JSON + _NL, start="<tool_calls>\n", end="</tool_calls>"),
    _own(
        "minimax_m2",
        "minimax_m2",
        call=f'<invoke name="{{{{ f.name }}}}">{_NL}'
        + _each(f'<parameter name="{{{{ k }}}}">{{{{ raw }}}}</parameter>{_NL}')
        + f"</invoke>{_NL}",
        start="\n<minimax:tool_call>\n",
        end="</minimax:tool_call>",
    ),
    _own(
        "minimax_m3",
        "minimax_m3",
        "minimax_m3",
        call=f'{_M3}<invoke name="{{{{ f.name }}}}">{{{{ inner(f.arguments) }}}}{_M3}</invoke>{_NL}',
        start=f"{_M3}<tool_call>\n",
        end=f"{_M3}</tool_call>",
        think=("<mm:think>", "</mm:think>"),
        macros=_ELEMENTS,
    ),
    _own("granite", "granite", call=_JSON, start="<|tool_call|>[", separator=", ", end="]"),
    _own("nemotron", "nemotron_json", call=_JSON, start="<TOOLCALL>[", separator=", ", end="]</TOOLCALL>"),
    _own("unknown_named", "learned", call=f"<run>{{{{ f.name }}}}<with>{_ARGUMENTS}</run>"),
    _own(
        "unknown_list",
        "learned",
        call=_JSON.replace('"name"', '"tool"').replace('"arguments"', '"input"'),
        start="<|act|>[",
        separator=", ",
        end="]<|/act|>",
    ),
]

_IM_END, _DEEPSEEK_END = "<|im_end|>\n", "<｜end▁of▁sentence｜>"
_DEEPSEEK = {"has_reasoning": False, "lists_tools": False, "string_arguments": True}
REAL_CASES = [
    Case("deepseek_r1_distill_v2", "deepseek_v3", "deepseek_r1", _DEEPSEEK_END, has_text=False, **_DEEPSEEK),
    Case("deepseekv3_v6", "deepseek_v31", "qwen3", _DEEPSEEK_END, **_DEEPSEEK),
    Case("gemma3", None, None, "<end_of_turn>\n", calls=0, has_reasoning=False),
    Case(
        "gemma4_v10",
        "gemma4",
        "gemma4",
        "<|tool_response>",
        writes_text_after_results=True,
        kwargs={"enable_thinking": True},
    ),
    Case("glm4_7", "glm47", "qwen3", ""),
    Case("gptoss", "openai", "openai_gptoss", "<|call|>", calls=1, has_text=False),
    Case("lfm2_2_5_v4", "lfm2", "qwen3", _IM_END),
    Case("llama3_1", "llama3_json", None, "<|eot_id|>", calls=1, has_text=False, has_reasoning=False),
    Case("mistral", None, None, "</s>", calls=0, has_reasoning=False),
    Case("mistral_medium_3_5", "mistral", "mistral", "</s>"),
    Case("nemotron_3_nano", "qwen3_coder", "qwen3", _IM_END),
    Case("qwen3", "hermes", "qwen3", _IM_END),
    Case("qwen3_5_think", "qwen3_coder", "qwen3", _IM_END),
    Case("qwen3_6", "qwen3_coder", "qwen3", _IM_END),
    Case("qwen3_coder", "qwen3_coder", None, _IM_END, has_reasoning=False),
]
CASES = OWN_CASES + REAL_CASES


def case(name):
    return next(each for each in CASES if each.name == name)


def summary(message):
    """Return what two assistant messages must share to be equal: all but ids, and space around the text."""
    calls = [call["function"] for call in message.get("tool_calls") or []]
    return (
        message.get("reasoning") or "",
        (message.get("content") or "").strip(),
        [(call["name"], json.loads(call["arguments"])) for call in calls],
    )
