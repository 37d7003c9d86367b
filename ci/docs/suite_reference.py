"""The reference of a suite's keys, from the classes that validate it."""

import json
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from ci.docs.blocks import Block
from ci.docs.markdown import code, markdown_table, one_line
from paceline_bench.suite import accuracy, base, goal, schema, timed, timed_base, workload

SECTIONS: dict[type[BaseModel], str] = {
    schema.Suite: "Suite",
    schema.CommonArgs: "Common args",
    schema.Engine: "Engine",
    schema.RandomAdapters: "Random adapters",
    goal.Goal: "Goal",
    base.BaseTest: "Any test",
    timed_base.TimedTest: "Any timed test",
    timed.ServingTest: "Serving test",
    timed.ThroughputTest: "Throughput test",
    timed.LatencyTest: "Latency test",
    timed.CapacityTest: "Capacity test",
    timed_base.Slo: "SLO",
    timed_base.Ramp: "Ramp",
    timed_base.Injection: "Injection",
    workload.Workload: "Workload",
    workload.LengthDistribution: "Length distribution",
    accuracy.AccuracyTest: "Accuracy test",
    accuracy.ToolCallsTest: "Tool calls test",
    accuracy.FidelityTest: "Fidelity test",
    accuracy.FidelityLimits: "Fidelity limits",
}
JSON_TYPES = {bool: "boolean", int: "integer", float: "number", dict: "object"}


def suite_keys(block: Block) -> str:
    """A section for each kind of object in a suite, with the keys that no earlier section gives it."""
    sections = []
    for model, title in SECTIONS.items():
        parent = next((each for each in model.__mro__[1:] if each in SECTIONS), None)
        inherited = parent.model_fields if parent else {}
        lines = [
            _key_line(name, field, model)
            for name, field in model.model_fields.items()
            if name not in inherited or field.description != inherited[name].description
        ]
        about = one_line(model.__doc__ or "") + (
            f" It also has the keys of {_link(parent)}." if parent else ""
        )
        sections += [f"## {title}", about.strip(), markdown_table(lines)]
    datasets = markdown_table(
        {
            "`dataset`": code(name),
            "Keys, with defaults": ", ".join(_dataset_key(*each) for each in keys.items()),
        }
        for name, keys in workload.DATASETS.items()
    )
    return "\n\n".join(filter(None, [*sections, "## Data sets", datasets]))


def _key_line(name: str, field: FieldInfo, model: type) -> dict[str, str]:
    if not field.description and name != "type":
        raise ValueError(f"{model.__name__}.{name} needs a docstring")
    default = "required" if field.is_required() else ""
    if isinstance(field.default, str | int | float | list | tuple) and field.default != "":
        default = code(json.dumps(field.default))
    return {
        "Key": code(field.alias or name),
        "Type": "text" if name == "dataset" else _type_text(field.annotation),
        "Default": default,
        "Meaning": one_line(field.description or ""),
    }


def _type_text(kind: Any) -> str:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return _type_text(arguments[0])
    if origin is Literal:
        return ", ".join(code(json.dumps(each)) for each in arguments)
    if origin in (Union, UnionType):
        if all(isinstance(each, type) and issubclass(each, base.BaseTest) for each in arguments):
            return _link(base.BaseTest)
        texts = list(dict.fromkeys(_type_text(each) for each in arguments if each is not NoneType))
        single = " or ".join(text for text in texts if not text.startswith("list of "))
        if single and any(text.startswith("list of ") for text in texts):
            return f"{single}, or a list"
        return " or ".join(texts)
    if origin in (list, tuple):
        return f"{'list' if origin is list else 'pair'} of {_type_text(arguments[0])}"
    if origin is dict and arguments[1] in SECTIONS:
        return f"{_link(arguments[1])} by name"
    return _link(kind) if kind in SECTIONS else JSON_TYPES.get(origin or kind, "text")


def _link(model: Any) -> str:
    title = SECTIONS[model]
    return f"[{title if title.isupper() else title.lower()}](#{title.lower().replace(' ', '-')})"


def _dataset_key(key: str, default: Any) -> str:
    return code(key) + (
        " (required)" if default is workload.REQUIRED else "" if default is None else f" {default}"
    )
