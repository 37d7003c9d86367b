"""The command line and environment that start an engine, and whether it can start here."""

import importlib.util
import json
import math
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from paceline_bench.checkpoints.locate import adapters_path, weights_path
from paceline_bench.checkpoints.shapes import random_adapter_names
from paceline_bench.engines.gpus import visible_gpus
from paceline_bench.engines.kind import Kind, find_kind
from paceline_bench.suite.cells import Launch
from paceline_bench.suite.fields import as_list
from paceline_bench.suite.schema import CommonArgs, Engine

HOST = "127.0.0.1"
QUIET = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1"}
PARALLEL_SIZES = {"tensor_parallel_size": "-tp", "pipeline_parallel_size": "-pp", "data_parallel_size": "-dp"}


@dataclass
class Command:
    words: list[str]
    env: dict[str, str]
    args: dict[str, Any]
    ignored: list[str] = field(default_factory=list)
    """Common settings that this kind has no flag for."""
    cleanup: list[str] | None = None


def flags(name: str, value: Any, keeps_underscores: bool = False) -> list[str]:
    bare = name if keeps_underscores else name.replace("_", "-")
    flag = name if name.startswith("-") else f"--{bare}"
    if value is None:
        return []
    if value is False:
        return [] if keeps_underscores or name.startswith("-") else [f"--no-{bare}".replace("--no-no-", "--")]
    if value is True or value == "":
        return [flag]
    values = value if isinstance(value, list) else [value]
    return [
        flag,
        *(each if isinstance(each, str) else json.dumps(each, separators=(",", ":")) for each in values),
    ]


def _translated(kind: Kind, name: str, value: Any) -> list[str] | None:
    template = kind.settings.get(name)
    if isinstance(template, dict):
        template = template.get(value)
    if template is None:
        return [] if (name, value) in (("tensor_parallel_size", 1), ("dtype", "auto")) else None
    return [word.replace("{}", str(value)) for word in template.split()]


def is_told_its_port(engine: Engine) -> bool:
    told = repr((engine.command, engine.args, engine.env, find_kind(engine.kind).env))
    return not engine.command or bool(engine.port) or "{port}" in told


def build_command(launch: Launch, port: int | str, scratch: Path, **other_ports: int) -> Command:
    engine, kind = launch.engine, find_kind(launch.engine.kind)
    model = weights_path(launch.weights)
    key = engine.api_key.get_secret_value() if engine.api_key else ""
    blanks = {"model": model, "host": HOST, "port": str(port), "scratch": str(scratch), "api_key": key}
    blanks |= {name: str(number) for name, number in other_ports.items()}

    def fill(text: str) -> str:
        return re.sub(r"\{(\w+)\}", lambda match: blanks.get(match[1], match[0]), text)

    has_gpu = visible_gpus({name: str(value) for name, value in engine.env.items()})
    args = ({} if has_gpu or engine.command else kind.args_without_gpu) | engine.args
    paths = [Path(model), scratch]
    if wanted := engine.random_adapters:
        paths.append(folder := adapters_path(launch.weights, wanted.count, wanted.rank))
        modules = [f"{name}={folder / name}" for name in random_adapter_names(wanted.count)]
        args = {"enable_lora": True, "max_loras": wanted.count, "max_lora_rank": wanted.rank} | args
        args["lora_modules"] = modules + as_list(args.get("lora_modules") or [])
    command = Command([], {name: fill(value) for name, value in kind.env.items()} | QUIET, args)
    for name, value in args.items():
        if name not in CommonArgs.model_fields or value is None:
            command.words += map(fill, flags(name, value, kind.keeps_underscores))
        elif (words := _translated(kind, name, value)) is None:
            command.ignored.append(name)
        elif words and (variable := re.fullmatch(r"([A-Z_]+)=(.*)", words[0])):
            command.env[variable[1]] = variable[2]
        else:
            command.words += map(fill, words)
    command.env |= {name: fill(str(value)) for name, value in engine.env.items()}
    if key and kind.key_variable:
        command.env[kind.key_variable] = key
    start = list(map(fill, engine.command or kind.arguments.split()))
    if engine.image:
        container = scratch.name
        command.cleanup = ["docker", "rm", "--force", container]
        start = [*_docker_run(container, engine.image, kind, command.env, paths), *start]
    elif not engine.command:
        start = [*_executable(launch), *start]
    command.words[:0] = start
    return command


def _executable(launch: Launch) -> list[str]:
    engine, kind = launch.engine, find_kind(launch.engine.kind)
    if kind.module and not engine.program:
        return [engine.python or sys.executable, "-m", kind.module]
    beside_python = engine.python and str(Path(engine.python).with_name(kind.program or ""))
    return [engine.program or beside_python or kind.program or ""]


def _docker_run(name: str, image: str, kind: Kind, env: dict[str, str], paths: list[Path]) -> list[str]:
    from huggingface_hub.constants import HF_HOME

    entrypoint, *rest = [kind.program] if kind.program else ["python3", "-m", kind.module or ""]
    words = ["docker", "run", "--rm", "--name", name, "--network", "host", "--ipc", "host"]
    if gpus := visible_gpus():
        words += ["--gpus", f'"device={",".join(str(gpu.index) for gpu in gpus)}"']
    for path in [Path(HF_HOME), *(path for path in paths if path.is_absolute())]:
        words += ["--volume", f"{path}:{path}"]
    # Only the names: Docker takes the values from its own environment, so no key is on a command line.
    for variable in (f"HF_HOME={HF_HOME}", "HF_TOKEN", *env):
        words += ["--env", variable]
    return [*words, "--entrypoint", entrypoint, image, *rest]


def gpus_needed(launch: Launch) -> int:
    if launch.engine.args.get("distributed_backend") == "gloo":  # paceline's ranks may then share one
        return 1
    args = launch.engine.args
    sizes = (str(args.get(name) or args.get(short)) for name, short in PARALLEL_SIZES.items())
    return math.prod(int(size) or 1 for size in sizes if size.isdecimal())


def why_not_here(launch: Launch) -> str | None:
    """The reason to skip an engine on this machine."""
    engine, kind = launch.engine, find_kind(launch.engine.kind)
    if launch.unset:
        return f"{launch.name} needs the environment variable {', '.join(launch.unset)}."
    if engine.url:
        return None
    for reason in filter(None, map(why_not_here, launch.parts.values())):
        return reason
    command = build_command(launch, 0, Path("scratch"))
    if not shutil.which(command.words[0], path=command.env.get("PATH")):
        return f"{launch.name} is not installed: there is no program {command.words[0]}."
    if kind.module and command.words[1:3] == ["-m", kind.module]:
        package = kind.module.split(".")[0]
        if "PYTHONPATH" not in command.env and not _has_package(command.words[0], package):
            return f"{launch.name} is not installed: {command.words[0]} cannot import {package}."
    if "tensor_parallel_size" in command.ignored and not engine.command:
        return f"{launch.name} has no setting for tensor parallelism."
    needed, present = gpus_needed(launch), len(visible_gpus(command.env))
    on_cpu = engine.args.get("device") == "cpu" or any(name.startswith("VLLM_CPU_") for name in command.env)
    if on_cpu and engine.kind == "vllm" and needed > (nodes := _numa_nodes()):
        return f"{launch.name} needs {needed} NUMA nodes, and this machine has {nodes}."
    if needed > present and not on_cpu and (needed > 1 or kind.needs_gpu):
        return f"{launch.name} needs {needed} GPU{'s' * (needed > 1)}, and this machine has {present}."
    return None


def _numa_nodes() -> int:
    return max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))


def _python_says(python: str, expression: str) -> str:
    """Empty if it fails there."""
    code = f"import importlib.metadata, importlib.util; print({expression})"
    return subprocess.run([python, "-c", code], capture_output=True, text=True).stdout.strip()


def _has_package(python: str, package: str) -> bool:
    if python == sys.executable:
        return importlib.util.find_spec(package) is not None
    return _python_says(python, f"bool(importlib.util.find_spec({package!r}))").endswith("True")


def package_version(python: str, package: str) -> str | None:
    return _python_says(python, f"importlib.metadata.version({package!r})") or None
