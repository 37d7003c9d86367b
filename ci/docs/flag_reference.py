"""The references of `paceline`'s and `bench`'s flags, and of what becomes of vLLM's."""

import inspect
import json
import textwrap
from dataclasses import MISSING, Field, fields
from typing import Any, Literal, get_args, get_origin, get_type_hints

import typer

from ci.docs.blocks import Block
from ci.docs.markdown import code, markdown_table
from paceline.config import EngineConfig
from paceline.frontend import vllm_options
from paceline.frontend.options import without_none
from paceline.frontend.settings import FrontendConfig
from paceline.server.flags import SHORT_FLAGS, flag_help
from paceline.server.settings import BatchConfig, ServerConfig
from paceline.server.terminal import chat_parser
from paceline_bench.cli import build_app

SETTINGS = {"engine": EngineConfig, "frontend": FrontendConfig, "server": ServerConfig, "batch": BatchConfig}


def paceline_flags(block: Block) -> str:
    """`GROUP`: the flags of one class of settings, or of `chat`."""
    group = block.declaration.strip()
    if group == "chat":
        parser = chat_parser()
        return markdown_table(
            {"Flag": ", ".join(map(code, each.option_strings)), "Meaning": (each.help or "") % vars(each)}
            for each in parser._actions
            if each.dest != "help"
        )
    if group not in SETTINGS:
        raise ValueError(f"the groups are chat, {', '.join(SETTINGS)}")
    types = get_type_hints(SETTINGS[group])
    return markdown_table(_setting_line(each, types[each.name]) for each in fields(SETTINGS[group]))


def bench_flags(block: Block) -> str:
    """A section for each command of `bench`."""
    commands: Any = typer.main.get_command(build_app())
    sections = []
    for name, command in sorted(commands.commands.items()):
        summary, _, rest = inspect.cleandoc(command.help).partition("\n\n\b\n")
        parts = [f"### bench {name}", summary]
        if rest:  # It parses its own flags, and its help lists them.
            parts.append(f"```text\n{rest}\n```")
        elif command.params:
            parts.append(markdown_table(map(_option_line, command.params)))
        sections.append("\n\n".join(parts))
    return "\n\n".join(sections)


def vllm_names(block: Block) -> str:
    """`ignored`, `aliases`, `fixed` or `variables`: one of the lists in `vllm_options`."""
    match block.declaration.strip():
        case "ignored":
            listed = ", ".join(code(_flag(name)) for name in sorted(vllm_options.IGNORED))
            return textwrap.fill(f"{listed}.", 125, break_on_hyphens=False)
        case "aliases":
            return markdown_table(
                {"vLLM's other name": code(_flag(alias)), "For": code(_flag(name) + dot + key)}
                for alias, target in vllm_options.NAME_ALIASES.items()
                for name, dot, key in [target.partition(".")]
            )
        case "fixed":
            return markdown_table(
                {"Flag": code(_flag(name)), "Values": ", ".join(map(_value, values))}
                for name, values in vllm_options.ONLY_AT.items()
            )
        case "variables":
            return markdown_table(
                {
                    "Variable": code(variable),
                    "Flag": code(_flag(name)) + ", in MiB" * variable.endswith("_MB"),
                }
                for variable, name in vllm_options.VARIABLES.items()
            )
    raise ValueError("the lists are ignored, aliases, fixed and variables")


def _setting_line(setting: Field[Any], kind: Any) -> dict[str, str]:
    flag, kind = _flag(setting.name), without_none(kind)
    default = setting.default if setting.default_factory is MISSING else setting.default_factory()
    names = [flag, *(short for short, long in SHORT_FLAGS.items() if long == flag)]
    meaning = flag_help(setting).removesuffix(f" ({names[-1]})")
    if setting.name == "model":
        meaning = "the same as `MODEL`"
    if not meaning:
        raise ValueError(f"{flag} has no help")
    if get_origin(kind) is Literal:
        meaning += f". One of {', '.join(map(code, get_args(kind)))}"
    if default is True:
        names.append(_flag(f"no_{setting.name}"))
    shown = "on" if default is True else _value(default) if default and default is not MISSING else ""
    return {"Flag": ", ".join(map(code, names)), "Default": shown, "Meaning": meaning}


def _option_line(option: Any) -> dict[str, str]:
    is_argument = option.param_type_name == "argument"
    name = option.metavar or option.name.upper()
    if not is_argument:
        name = f"{option.opts[0]} {option.metavar or ('' if option.is_flag else 'VALUE')}".strip()
    return {
        "Option": code(name),
        "Default": _value(option.default) if option.default else "",
        "Meaning": option.help,
    }


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _value(value: Any) -> str:
    return code(value if isinstance(value, str) else json.dumps(value))
