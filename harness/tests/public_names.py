"""Prints the harness's public surface, one promise a line. Each release stores it under releases/."""

import dataclasses
import inspect
import re

import typer

import paceline_bench
from paceline_bench.cli import build_app

PRIVATE_FIELDS_OF_KIND = (
    *("routes", "prepare", "describe", "compile_notice", "older_protocol", "docker_arguments"),
    *("priority_args", "cache_report_args", "slot_settings", "read_args", "read_gauges"),
)


def _of_commands():
    for name, command in typer.main.get_command(build_app()).commands.items():
        yield f"bench {name}"
        for place, argument in enumerate(p for p in command.params if p.param_type_name == "argument"):
            yield f"bench {name}: argument {place}" + ", several" * (argument.nargs == -1)
        for option in (p for p in command.params if p.param_type_name == "option"):
            kind = "switch" if option.is_flag else "values" if option.multiple else "value"
            default = "required" if option.required else f"default {option.default!r}"
            yield from (f"bench {name} {flag}: {kind}, {default}" for flag in option.opts)
        if name == "load":  # It parses its own flags, and its help lists them.
            yield from (f"bench load {flag}" for flag in re.findall(r"--[\w-]+", command.help))


def _of_function(name, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        default = "required" if each.default is each.empty else f"default {each.default!r}"
        yield f"{name}({each.name}): {'by name' if each.kind is each.KEYWORD_ONLY else place}, {default}"


def public_names():
    yield from _of_commands()
    yield from (f"paceline_bench.{name}" for name in paceline_bench.__all__)
    yield from _of_function("load", paceline_bench.load)
    for name in paceline_bench.plots.__all__:
        yield from _of_function(f"plots.{name}", getattr(paceline_bench.plots, name))
    kind = paceline_bench.Kind()
    for field in dataclasses.fields(kind):
        if field.name not in PRIVATE_FIELDS_OF_KIND:
            yield f"Kind({field.name}): default {getattr(kind, field.name)!r}"


if __name__ == "__main__":
    print(*public_names(), sep="\n")
