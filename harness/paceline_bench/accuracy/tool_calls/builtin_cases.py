"""The built-in cases of the `tool_calls` test. They and their expected calls are model-written.

They are easy for a model, and aim at what servers get wrong: types, escapes, empty and nested arguments,
several calls, calls in the history, and each `tool_choice`. The kinds alternate, so a `limit` keeps a mix.
"""

import json
from typing import Any

from paceline_bench.suite.tool_call_cases import ANY_OF, Case, Json


def _tool(name: str, description: str, optional: tuple[str, ...] = (), /, **properties: Json) -> Json:
    parameters = {
        "type": "object",
        "properties": properties,
        "required": [key for key in properties if key not in optional],
        "additionalProperties": False,
    }
    return {"name": name, "description": description, "parameters": parameters}


def _value(type: str, description: str, **keywords: Any) -> Json:
    return {"type": type, "description": description, **keywords}


_TRAVEL = [
    _tool(
        "get_weather",
        "Get the current weather in a city.",
        ("unit",),
        city=_value("string", "The city's name alone."),
        unit=_value("string", "The unit of temperature.", enum=["celsius", "fahrenheit"]),
    ),
    _tool(
        "convert_currency",
        "Convert an amount of money.",
        amount=_value("number", "The amount."),
        source=_value("string", "The code of the currency to convert from, such as USD."),
        target=_value("string", "The code of the currency to convert to."),
    ),
    _tool("list_bookings", "List the user's hotel bookings."),
]
_FILES = [
    _tool(
        "read_file",
        "Read a text file.",
        ("max_lines",),
        path=_value("string", "The file's path."),
        max_lines=_value("integer", "Read only so many lines."),
    ),
    _tool(
        "write_file",
        "Write a text file.",
        path=_value("string", "The file's path."),
        text=_value("string", "The exact text to write."),
    ),
    _tool(
        "delete_files",
        "Delete files.",
        paths=_value("array", "The files' paths.", items={"type": "string"}),
        dry_run=_value("boolean", "If true, only report what would be deleted."),
    ),
]
_SHOP = [
    _tool("track_order", "Find where an order is.", order_id=_value("string", "The order's id.")),
    _tool(
        "set_address",
        "Set the address for deliveries.",
        address=_value(
            "object",
            "The new address.",
            properties={"city": {"type": "string"}, "postcode": {"type": "string"}},
            required=["city", "postcode"],
        ),
    ),
    _tool(
        "adjust_stock",
        "Change how many of a product are in stock.",
        product=_value("string", "The product's code."),
        change=_value("integer", "How many to add. A negative number removes some."),
    ),
]


def _call(name: str, /, **arguments: Any) -> Json:
    return {"name": name, "arguments": arguments}


def _after_call(question: str, call: Json, result: str) -> list[Json]:
    """Return a conversation in which a tool has answered. Mistral's templates need an id of this length."""
    function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
    made = {"id": "a1b2c3d4e", "type": "function", "function": function}
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": None, "tool_calls": [made]},
        {"role": "tool", "tool_call_id": made["id"], "content": result},
    ]


def _case(id: str, tools: list[Json], prompt: str | list[Json], *expected: Json, **options: Any) -> Case:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return Case.model_validate(
        {"id": id, "tools": tools, "messages": messages, "expected": expected} | options
    )


def builtin_cases() -> list[Case]:
    weather_in_oslo = _after_call(
        "What is the weather in Oslo?", _call("get_weather", city="Oslo"), '{"celsius": 4, "sky": "rain"}'
    )
    follow_up = [
        {"role": "assistant", "content": "It is 4 degrees and raining in Oslo."},
        {"role": "user", "content": "And what is the weather in Lima?"},
    ]
    return [
        _case("one-string", _TRAVEL, "What is the weather in Paris?", _call("get_weather", city="Paris")),
        _case("greeting", _TRAVEL, "Good morning! Just say hello back."),
        _case(
            "decimal",
            _TRAVEL,
            "Convert 12.5 EUR to JPY.",
            _call("convert_currency", amount=12.5, source="EUR", target="JPY"),
        ),
        _case("no-arguments", _TRAVEL, "List my hotel bookings.", _call("list_bookings")),
        _case(
            "same-tool-twice",
            _TRAVEL,
            "Get the weather in Rome and the weather in Cairo, both at once.",
            _call("get_weather", city="Rome"),
            _call("get_weather", city="Cairo"),
        ),
        _case("answer-from-result", _TRAVEL, weather_in_oslo),
        _case(
            "integer",
            _FILES,
            "Read the first 20 lines of notes.txt.",
            _call("read_file", path="notes.txt", max_lines=20),
        ),
        _case(
            "required",
            _TRAVEL,
            "I wonder whether to take an umbrella in Dublin.",
            _call("get_weather", city="Dublin"),
            tool_choice="required",
        ),
        _case("general-knowledge", _FILES, "What is the capital of Japan? Answer in one word."),
        _case(
            "quotes",
            _FILES,
            'Write the file hello.py with exactly this text: print("hi")',
            _call("write_file", path="hello.py", text='print("hi")'),
        ),
        _case(
            "digits-as-string",
            _SHOP,
            "Where is my order 40721?",
            _call("track_order", order_id="40721"),
        ),
        _case(
            "named-tool",
            _TRAVEL,
            "I am going to Madrid.",
            _call("get_weather", city="Madrid"),
            tool_choice={"type": "function", "function": {"name": "get_weather"}},
        ),
        _case(
            "array-and-boolean",
            _FILES,
            "Do a dry run of deleting a.log and b.log, in one call.",
            _call("delete_files", paths={ANY_OF: [["a.log", "b.log"], ["b.log", "a.log"]]}, dry_run=True),
        ),
        _case("thanks", _SHOP, "Thank you, that is all for today."),
        _case(
            "nested-object",
            _SHOP,
            "Set my delivery address to the city Boston, postcode 02134.",
            _call("set_address", address={"city": "Boston", "postcode": "02134"}),
        ),
        _case("call-after-history", _TRAVEL, weather_in_oslo + follow_up, _call("get_weather", city="Lima")),
        _case(
            "enum",
            _TRAVEL,
            "What is the weather in Chicago, in Fahrenheit?",
            _call("get_weather", city="Chicago", unit="fahrenheit"),
        ),
        _case("tool-choice-none", _TRAVEL, "In one sentence, what is weather?", tool_choice="none"),
        _case(
            "non-ascii",
            _FILES,
            "Write the file menu.txt with exactly this text: café 寿司",
            _call("write_file", path="menu.txt", text="café 寿司"),
        ),
        _case(
            "two-tools",
            _TRAVEL,
            "Do two things at once: get the weather in Seoul, and convert 100 USD to KRW.",
            _call("get_weather", city="Seoul"),
            _call("convert_currency", amount=100, source="USD", target="KRW"),
        ),
        _case(
            "negative-number",
            _SHOP,
            "Remove 3 of the product K7 from stock.",
            _call("adjust_stock", product="K7", change=-3),
        ),
        _case("no-tool-fits", _SHOP, "What colour is a ripe banana? Answer in one word."),
        _case(
            "line-break-and-brackets",
            _FILES,
            "Write the file page.html with exactly these two lines:\n<p>{a}</p>\n<p>[b]</p>",
            _call("write_file", path="page.html", text="<p>{a}</p>\n<p>[b]</p>"),
        ),
        _case(
            "one-call-only",
            _SHOP,
            "Track order A1, and track order B2.",
            _call("track_order", order_id={ANY_OF: ["A1", "B2"]}),
            parallel_tool_calls=False,
        ),
    ]
