"""Decides, before anything starts, whether an engine can do a test on this machine, and with which flags."""

import importlib.util
import math
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from paceline_bench.engines.command import Command, build_command
from paceline_bench.engines.gpus import visible_gpus
from paceline_bench.engines.kind import find_kind
from paceline_bench.engines.slots import slots_for
from paceline_bench.suite.base import BaseTest
from paceline_bench.suite.launch import Launch
from paceline_bench.suite.workload import Workload
from paceline_bench.workloads.build import cache_policy

PARALLEL_SIZE_FLAGS = {
    "tensor": ("tensor_parallel_size", "tensor_parallel", "tp", "tp_size", "num_shard"),
    "pipeline": ("pipeline_parallel_size", "pp", "pp_size"),
    "data": ("data_parallel_size", "dp", "dp_size", "replica_num"),
}
"""How the kinds spell each parallel size."""
NEUTRAL_SAMPLING = {"top_k": (0, -1), "repetition_penalty": (1,), "n": (1,), "logprobs": (), "seed": ()}
"""The values with which a sampling field changes nothing. For any other field, that value is 0."""


def gpus_needed(launch: Launch) -> int:
    """Return the GPUs that the flags ask for. What a server really uses is measured once it runs."""
    engine, given = launch.engine, dict[str, Any]()
    for word, following in pairwise([*(engine.command or ()), ""]):
        flag, equals, value = word.partition("=")
        if flag.startswith("-"):
            given[flag] = value if equals else following
    given = {name.lstrip("-").replace("-", "_"): str(value) for name, value in (given | engine.args).items()}
    if given.get("distributed_backend") == "gloo":  # paceline's ranks can then share one GPU.
        return 1
    sizes = {
        dimension: max([1, *(int(given[name]) for name in names if given.get(name, "").isdecimal())])
        for dimension, names in PARALLEL_SIZE_FLAGS.items()
    }
    # SGLang's DP attention and LMDeploy's `--dp` divide the tensor-parallel GPUs, and add none.
    if "enable_dp_attention" in given or engine.kind == "lmdeploy":
        return max(sizes["tensor"], sizes["data"]) * sizes["pipeline"]
    return math.prod(sizes.values())


def why_not_here(launch: Launch) -> str | None:
    """Return the reason to skip an engine on this machine, if there is one."""
    if launch.unset:
        return f"{launch.name} needs the environment variable {', '.join(launch.unset)}."
    if launch.engine.url:
        return None
    for part in launch.parts.values():
        if reason := why_not_here(part):
            return reason
    command = _command_of(launch)
    return _why_not_installed(launch, command) or _why_too_large(launch, command)


def launch_for_test(launch: Launch, test: BaseTest) -> Launch:
    """Return the launch with what its kind needs for this test: priority scheduling, and enough slots."""
    engine, kind, load = launch.engine, find_kind(launch.engine.kind), test.load()
    if engine.url:
        return launch
    args, env = engine.args, engine.env
    if load and load.workload.priorities:
        args = kind.priority_args | args
    if kind.slot_settings:
        concurrency = (test.axes().get("concurrency") or load.num_requests) if load else None
        max_model_len = str(args.get("max_model_len"))
        context_len = int(max_model_len) if max_model_len.isdecimal() else None
        slots = slots_for(load.workload if load else None, concurrency or 1, context_len)
        added = kind.slot_settings(slots, engine)
        args, env = args | added.args, env | added.env
    if engine.command:  # It has the flags that the user chose.
        args = engine.args
    return replace(launch, engine=engine.model_copy(update={"args": args, "env": env}))


def why_not_this_test(launch: Launch, test: BaseTest) -> str | None:
    """Return the reason to skip a test whose work the engine would not do as it is described."""
    kind, endpoint = find_kind(launch.engine.kind), test.row_endpoint() or "completions"
    if launch.engine.skip:
        return launch.engine.skip
    if endpoint not in kind.routes:
        return f"{launch.name} has no {endpoint} endpoint."
    # A command of the user's sets its own parallel sizes.
    must_apply = ["dtype"] if launch.engine.command else ["dtype", "tensor_parallel_size"]
    if load := test.load():
        for feature in _features_of(load.workload, load.sampling):
            if feature in kind.lacks:
                return f"{launch.name} does not support {feature}."
            if feature in kind.routes[endpoint].ignores:
                return f"{launch.name} does not support {feature} on its {endpoint} endpoint."
        if cache_policy(load.workload) != "fresh":
            must_apply.append("enable_prefix_caching")
    for member in [] if launch.engine.url else [launch, *launch.parts.values()]:
        for name in _command_of(member).unapplied:
            if name in must_apply:
                return (
                    f"{member.name} has no flag for {name}, which changes the work. "
                    f'To run it without, put `"{name}": null` in its args.'
                )
    return None


def _features_of(workload: Workload, sampling: dict[str, Any]) -> list[str]:
    """Return the keys of the workload and the sampling fields that a test uses."""
    keys = [key for key, value in workload if value not in (None, 0)]
    fields = [
        key
        for key, value in sampling.items()
        if value is not None and value not in NEUTRAL_SAMPLING.get(key, (0,))
    ]
    return keys + fields


def _command_of(launch: Launch) -> Command:
    return build_command(launch, port=0, scratch=Path("scratch"))


def _why_not_installed(launch: Launch, command: Command) -> str | None:
    program, module = command.words[0], find_kind(launch.engine.kind).module
    if not shutil.which(program, path=command.env.get("PATH")):
        return f"{launch.name} is not installed: there is no program {program}."
    if module and command.words[1:3] == ["-m", module] and "PYTHONPATH" not in command.env:
        package = module.split(".")[0]
        if not _has_package(program, package):
            return f"{launch.name} is not installed: {program} cannot import {package}."
    return None


def _why_too_large(launch: Launch, command: Command) -> str | None:
    engine, needed = launch.engine, gpus_needed(launch)
    if engine.args.get("device") == "cpu" or any(name.startswith("VLLM_CPU_") for name in command.env):
        if engine.kind == "vllm" and needed > (nodes := _numa_nodes()):
            return f"{launch.name} needs {needed} NUMA nodes, and this machine has {nodes}."
        return None
    present = len(visible_gpus(command.env))
    if needed > present and (needed > 1 or find_kind(engine.kind).needs_gpu):
        return f"{launch.name} needs {needed} GPU{'s' * (needed > 1)}, and this machine has {present}."
    return None


def _numa_nodes() -> int:
    return max(1, len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))))


def _evaluate_in(python: str, expression: str, env: dict[str, str] | None = None) -> str:
    """Return what another interpreter prints for an expression, which is nothing if it fails."""
    code = f"import importlib.metadata, importlib.util; print({expression})"
    return subprocess.run([python, "-c", code], capture_output=True, text=True, env=env).stdout.strip()


def _has_package(python: str, package: str) -> bool:
    if python == sys.executable:
        return importlib.util.find_spec(package) is not None
    return _evaluate_in(python, f"bool(importlib.util.find_spec({package!r}))").endswith("True")


def package_version(python: str, package: str, env: dict[str, str]) -> str | None:
    """`env` is the server's environment, whose PYTHONPATH may be what holds the package."""
    return _evaluate_in(python, f"importlib.metadata.version({package!r})", env) or None
