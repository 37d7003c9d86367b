"""Our shortcuts in Jinja change no template's text, against transformers' own environment."""

import gc
import random
import weakref

import pytest
from chat_cases import NAMED_TOKENS, REAL_CASES, TOOLS, case
from jinja2.exceptions import SecurityError, UndefinedError
from transformers.utils.chat_template_utils import render_jinja_template

from paceline.frontend.chat.jinja import render_template

MESSAGES = [
    {"role": "user", "content": " a,b ", "items": 1, "get": 2, "_own": 3},
    {"role": "tool", "content": ["c"]},
    {"role": "assistant", "content": 0},
    {"role": "tool", "content": {"keys": "d"}},
]
FLAG = "{% set ns = namespace(done=false, count=0) %}"
COUNT = "{% set ns.count = ns.count + 1 %}"
SNIPPETS = [
    # Keys, attributes and methods, on each type that a message may hold.
    "{% for m in messages %}{{ m.role }}{{ m['role'] }}{{ m.no }}{{ m['no'] is defined }}"
    "{{ m._own }}{% endfor %}",
    "{{ messages[0]['items'] }}{{ messages[0].items() | list }}{{ messages[1]['items']() | list }}",
    "{% for m in messages %}{{ m.get('no', m.get('role')) }}{{ m.content is mapping }}{% endfor %}",
    "{{ messages[0].content.strip().split(',') }}{{ messages[0].content.split(sep=',', maxsplit=1) }}",
    "{{ (messages[0].content | safe).replace('a', '<') }}{{ messages[1].content.index('c') }}",
    "{{ '{} {}'.format(1, messages[0].role) }}{{ {'a': {'b': 1}}.a.b }}{{ messages[0][\"it's\"] }}",
    "{{ dict(a=1) }}{{ dict.fromkeys('ab', 1) }}",
    "{% set owner = 'mine' %}{{ messages[0].role }}{{ owner }}",
    "{% set ns = namespace({'a': 1}, role=2) %}{{ ns.a }}{{ ns.role }}{{ ns['role'] }}{{ ns.no }}",
    "{% macro f(a, b=messages[0].role) %}{{ a }}{{ b }}{% endmacro %}{% set ns = namespace(get=f) %}"
    "{% for m in messages %}{{ f(loop.index) }}{{ f(1, b=2) }}{{ ns.get(m.role) }}{% endfor %}",
    "{% macro f() %}[{{ caller() }}]{% endmacro %}{% for m in messages %}{% call f() %}{{ m.role }}"
    "{% endcall %}{% endfor %}",
    "{% for m in messages %}{% block b scoped %}{{ range(2) | list }}{{ m.role }}{% endblock %}{% endfor %}",
    "{% set a = 1 %}{% generation %}{% set a = 2 %}{{ a }}{% endgeneration %}{{ a }}",
    # Loops that may be left early.
    FLAG
    + "{% for i in range(5) %}{% if not ns.done %}{{ i }}{% set ns.done = i == 2 %}{% endif %}{% endfor %}",
    FLAG + "{% for m in messages[1:] %}{% if ns.done %}{% elif m.role != 'tool' %}{% set ns.done = true %}"
    "{% else %}{{ m.content }}{% endif %}{% endfor %}",
    FLAG + "{% for m in messages[1:] %}{% if m.role == 'assistant' %}{% set ns.done = true %}{% endif %}"
    "{% endfor %}{{ ns.done }}",
    # Loops that look alike, and may not.
    "{% for m in messages[1:] %}{% if not m.content %}{{ m.role }}{% endif %}{% endfor %}",
    "{% for i, m in [(1, {}), (2, {'a': 1})][:] %}{% if m.a %}{{ i }}{% endif %}{% endfor %}",
    "{% for i in range(3) %}{% if loop.last %}{{ i }}{% endif %}{% endfor %}",
    FLAG + "{% for i in range(3) %}{% if ns.done %}{{ i }}{% endif %}{% set ns.done = true %}{% endfor %}",
    FLAG + "{% for i in range(3) %}{% if ns.done %}a{% elif i %}{{ i }}{% endif %}{% endfor %}",
    FLAG + "{% for i in range(3) %}{% if ns.done %}a{% endif %}{% else %}none{% endfor %}",
    FLAG + "{% for i in range(4) %}{% if i %}{% set ns.count = i %}{% endif %}{% endfor %}{{ ns.count }}",
    FLAG + "{% macro f() %}" + COUNT + "1{% endmacro %}{% for i in range(4) %}{% if f() %}"
    "{% set ns.done = true %}{% endif %}{% endfor %}{{ ns.count }}",
    "{% set all = [namespace(), namespace()] %}{% for ns in all[:] %}{% if true %}{% set ns.a = 1 %}"
    "{% endif %}{% endfor %}{{ all[1].a }}",
    FLAG
    + "{% set roles = messages | map(attribute='role') %}{% for r in roles %}{% if ns.done %}a{% endif %}"
    "{% endfor %}{{ roles | list }}",
]


def outcome(render):
    try:
        return render()
    except Exception as error:
        return type(error)


def both(source, messages, **variables):
    """Return our text and transformers', or the type of the error that each raises."""
    ours = outcome(lambda: render_template(source, variables | {"messages": messages}))
    return ours, outcome(lambda: render_jinja_template([messages], chat_template=source, **variables)[0][0])


@pytest.mark.parametrize("source", SNIPPETS)
def test_a_snippet_renders_as_in_transformers(source):
    ours, theirs = both(source, MESSAGES)
    assert isinstance(ours, str) and ours == theirs


@pytest.mark.parametrize("source", ["{{ messages[2].content.strip() }}", "{{ messages[0].no.deeper }}"])
def test_what_is_missing_fails_as_in_transformers(source):
    assert both(source, MESSAGES) == (UndefinedError, UndefinedError)


@pytest.mark.parametrize(
    "expression",
    [
        "messages[0].pop('role')",
        "messages.append(1)",
        "dict.clear(messages[0])",
        "namespace(__html__=1)",
        "messages[0]['update']({})",
        "messages[0].__class__.mro()",
    ],
)
def test_a_template_still_cannot_change_its_input_or_reach_python(expression):
    with pytest.raises((SecurityError, UndefinedError)):
        render_template("{{ " + expression + " }}", {"messages": MESSAGES})


def random_conversation(rng):
    messages = [{"role": "system", "content": "Be brief."}] * rng.randrange(2)
    for turn in range(rng.randint(1, 4)):
        messages.append({"role": "user", "content": f"Question {turn}?"})
        for step in range(rng.randrange(3)):
            function = {"name": "get_weather", "arguments": {"city": "Oslo", "days": step}}
            ids = [f"call{turn}{step}00{index}" for index in range(rng.randint(1, 2))]
            calls = [{"id": id, "type": "function", "function": function} for id in ids]
            thought = dict.fromkeys(("reasoning_content", "thinking"), "Hm.") if rng.random() < 0.7 else {}
            messages.append({"role": "assistant", "content": "", "tool_calls": calls} | thought)
            messages += [{"role": "tool", "tool_call_id": id, "content": "Rain."} for id in ids]
        messages.append({"role": "assistant", "content": f"Answer {turn}."})
    return messages[: -rng.randint(1, 2) or None] or messages[:1]


@pytest.mark.parametrize("template", REAL_CASES, ids=lambda each: each.name)
def test_real_templates_render_random_conversations_as_in_transformers(template):
    rng, rendered = random.Random(0), 0
    for _ in range(40):
        variables = NAMED_TOKENS | {"tools": TOOLS, "add_generation_prompt": True}
        ours, theirs = both(template.source, random_conversation(rng), **variables)
        assert ours == theirs
        rendered += isinstance(ours, str)
    assert rendered >= 3


class CountingMessage(dict):
    reads = 0

    def __getitem__(self, key):
        CountingMessage.reads += 1
        return super().__getitem__(key)


def test_a_search_through_later_messages_stops_at_its_answer():
    def reads(turns):
        call = {"id": "a", "function": {"name": "f", "arguments": {}}}
        turn = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": "Done."},
            {"role": "assistant", "content": "Done."},
        ]
        CountingMessage.reads = 0
        render_template(case("gptoss").source, {"messages": list(map(CountingMessage, turn * turns))})
        return CountingMessage.reads

    assert reads(40) < 2.1 * reads(20)


def test_messages_are_freed_without_the_garbage_collector():
    source = (
        "{% macro f(n) %}{{ f(n - 1) if n }}{% endmacro %}{% set all = messages %}{{ f(2) }}{{ all[0].role }}"
    )
    message = CountingMessage(role="user")
    alive = weakref.ref(message)
    gc.disable()
    try:
        assert render_template(source, {"messages": [message]}) == "user"
        del message
        assert alive() is None
    finally:
        gc.enable()
