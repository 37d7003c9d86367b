"""Builds the command line and the environment that start a server."""

import json
import os
import re
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import SecretStr

from paceline_bench.checkpoints.locate import adapters_path, weights_path
from paceline_bench.checkpoints.shapes import random_adapter_names
from paceline_bench.engines.gpus import visible_gpus
from paceline_bench.engines.kind import Kind, find_kind
from paceline_bench.suite.allow_list import HIDDEN, AllowList
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.schema import CommonArgs, Engine

HOST = "127.0.0.1"
COMMON_ENV = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
NEEDS_NO_FLAG = (("tensor_parallel_size", 1), ("dtype", "auto"))
"""Common settings with the value that every server has by default."""


@dataclass
class Command:
    words: list[str]
    env: dict[str, str]
    args: dict[str, Any]
    """The engine's `args`, with the kind's defaults."""
    unapplied: list[str] = field(default_factory=list)
    """The common settings that this kind has no flag for."""
    container: str | None = None
    """The name of its Docker container, if it runs in one."""


def flags(name: str, value: Any, keeps_underscores: bool = False) -> list[str]:
    """Return the words that pass one entry of `args` on a command line."""
    bare = name if keeps_underscores else name.replace("_", "-")
    flag = name if name.startswith("-") else f"--{bare}"
    if value is None:
        return []
    if value is False:
        has_negation = not (keeps_underscores or name.startswith("-"))
        return [f"--no-{bare}".replace("--no-no-", "--")] if has_negation else []
    if value is True or value == "":
        return [flag]
    words = [
        item if isinstance(item, str) else json.dumps(item, separators=(",", ":"))
        for item in as_list(value)
        if item is not None
    ]
    return [flag, *words]


def _translate_common_setting(kind: Kind, name: str, value: Any) -> list[str] | None:
    """Return the kind's words for a common setting, or None if it cannot apply it."""
    template = kind.settings.get(name)
    if isinstance(template, dict):
        template = template.get(value)
    if template is None:
        return [] if (name, value) in NEEDS_NO_FLAG else None
    return [word.replace("{}", str(value)) for word in template.split()]


def has_known_port(engine: Engine) -> bool:
    """Return whether the harness knows where the engine listens: it fixes the port, or is given one."""
    settings = repr((engine.command, engine.args, engine.env, find_kind(engine.kind).env))
    return not engine.command or bool(engine.port) or "{port}" in settings


def build_command(launch: Launch, port: int | str, scratch: Path, **other_ports: int) -> Command:
    engine, kind = launch.engine, find_kind(launch.engine.kind)
    model = weights_path(launch.weights)
    key = engine.api_key.get_secret_value() if engine.api_key else ""
    placeholders = {"model": model, "host": HOST, "port": port, "scratch": scratch, "api_key": key}
    placeholders |= other_ports

    def fill(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: str(placeholders.get(match[1], match[0])), text)

    args = _with_defaults(launch, kind)
    command = Command([], {name: fill(value) for name, value in kind.env.items()} | COMMON_ENV, args)
    for name, value in args.items():
        if name not in CommonArgs.model_fields or value is None:
            command.words += map(fill, flags(name, value, kind.keeps_underscores))
        elif (words := _translate_common_setting(kind, name, value)) is None:
            command.unapplied.append(name)
        elif words and (variable := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
            command.env[variable[1]] = variable[2]
        else:
            command.words += map(fill, words)
    command.env |= {name: fill(str(value)) for name, value in engine.env.items()}
    if key and kind.key_variable:
        command.env[kind.key_variable] = key

    start = [fill(word) for word in engine.command or kind.arguments.split()]
    if engine.image:
        command.container = scratch.name
        start = _docker_run(launch, kind, command.env, scratch) + start
    elif not engine.command:
        start = _executable(engine, kind) + start
    command.words = start + command.words
    return command


def public_launch(launch: Launch) -> Launch:
    """Return the launch without its secrets. Its command is the one that may be stored or printed."""
    engine = launch.engine
    settings = engine.model_dump(include={"command", "args", "env", "model", "image", "url"})
    public = AllowList(public=[launch.model, launch.weights if "://" not in launch.weights else ""])
    update = public.engine(settings) | {"api_key": engine.api_key and SecretStr(HIDDEN)}
    return replace(launch, engine=engine.model_copy(update=update))


def _with_defaults(launch: Launch, kind: Kind) -> dict[str, Any]:
    """Return the engine's `args`, with what its kind and its random adapters add."""
    engine, defaults = launch.engine, dict[str, Any]()
    if not engine.command:
        has_gpu = visible_gpus({name: str(value) for name, value in engine.env.items()})
        defaults = kind.cache_report_args | ({} if has_gpu else kind.args_without_gpu)
    args = defaults | engine.args
    if adapters := engine.random_adapters:
        folder = adapters_path(launch.weights, adapters.count, adapters.rank)
        modules = [f"{name}={folder / name}" for name in random_adapter_names(adapters.count)]
        args = {"enable_lora": True, "max_loras": adapters.count, "max_lora_rank": adapters.rank} | args
        args["lora_modules"] = modules + as_list(args.pop("lora_modules", None) or [])
    return args


def _executable(engine: Engine, kind: Kind) -> list[str]:
    if kind.module and not engine.program:
        return [engine.python or sys.executable, "-m", kind.module]
    beside_python = engine.python and str(Path(engine.python).with_name(kind.program or ""))
    return [engine.program or beside_python or kind.program or ""]


def _docker_run(launch: Launch, kind: Kind, env: dict[str, str], scratch: Path) -> list[str]:
    """Return the words up to the server's own arguments. Files have the same paths inside as outside."""
    from huggingface_hub.constants import HF_HOME

    words = ["docker", "run", "--rm", "--name", scratch.name, "--network", "host", "--ipc", "host"]
    if gpus := visible_gpus(env):
        words += ["--gpus", f'"device={",".join(gpu.uuid for gpu in gpus)}"']
    paths = [Path(HF_HOME), Path(weights_path(launch.weights)), scratch]
    if adapters := launch.engine.random_adapters:
        paths.append(adapters_path(launch.weights, adapters.count, adapters.rank))
    paths = [path for path in paths if path.is_absolute()]
    for path in dict.fromkeys([*paths, *map(Path.resolve, paths)]):  # A link's target must be there too.
        words += ["--volume", f"{path}:{path}"]
    # Docker takes the values from its own environment, so no key is on a command line.
    for variable in (f"HF_HOME={HF_HOME}", "HF_TOKEN", *env):
        if variable != "CUDA_VISIBLE_DEVICES":  # The container numbers its GPUs from 0.
            words += ["--env", variable]

    default = f"--entrypoint {kind.program} {{image}}"
    if not kind.program:
        default = f"--entrypoint python3 {{image}} -m {kind.module}"
    values = {"image": launch.engine.image, "scratch": scratch, "user": f"{os.getuid()}:{os.getgid()}"}
    return words + [word.format_map(values) for word in (kind.docker_arguments or default).split()]
