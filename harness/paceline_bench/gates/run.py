"""Runs gates on an engine. Each gate becomes a suite with one test for each of its tasks."""

import re
from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput
from paceline_bench.gates.checks import Check, check_rows, checks_not_run, junit_xml
from paceline_bench.gates.file import TOOL_CALLS_TASK, Gate
from paceline_bench.outputs.files import refuse_foreign_report, write_report
from paceline_bench.outputs.folders import make_room, run_folder
from paceline_bench.report import write_reports
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.engine_settings import check_args
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.validation import validate
from paceline_bench.suite_reader import check_engines, new_engine
from paceline_bench.vllm_compat.server_flags import TAKES_VLLM_FLAGS

SERVER_KEYS = ("dtype", "kv_cache_dtype", "enforce_eager", "moe_backend", "trust_remote_code")
"""The keys of a gate that become flags of the server."""
LOADS_CODE = re.compile(
    r"(LD|DYLD)_.*|PYTHON(?!UNBUFFERED|HASHSEED).*|BASH_ENV|.*PATH|.*REMOTE_CODE.*|HF_ENDPOINT|CC|CXX"
)
"""Environment variables by which a gate's file could choose the code that the server runs."""


def gate_suite(
    name: str,
    gate: Gate,
    engine: str,
    model: str | None,
    flags: dict[str, Any],
    trust_remote_code: bool = False,
) -> Suite:
    """Return the suite that runs a gate on `engine`, a kind or a URL. `model` and `flags` override it."""
    # Other weights bring their own tokenizer, unless they are a single file, as a GGUF is.
    weights_file = model if model and Path(model).is_file() else None
    document = {
        "name": name,
        "model": gate.model_name if weights_file else model or gate.model_name,
        "engines": {"paceline": {"kind": "paceline"}},
        "tests": [gate.test(task).model_dump() for task in gate.tasks],
    }
    suite = validate(Suite, document, f"gate {name}")
    server = new_engine(engine, suite)
    if server.url and flags:
        raise BadInput("--set and --tp-size cannot change a server that is already running")
    if not server.url:
        try:
            flags = check_args(flags)
        except ValueError as error:
            raise BadInput(f"--set: {error}") from None
        server.args = _server_args(gate, server.kind, trust_remote_code) | flags
        server.env, server.model = gate.env_vars or {}, weights_file
        if gate.kv_cache_dtype != "auto" and "kv_cache_dtype" not in server.args:
            raise BadInput(
                f"gate {name} tests kv_cache_dtype {gate.kv_cache_dtype}, which bench cannot pass to "
                f"{server.kind}: give its own value with --set kv_cache_dtype=VALUE, or remove the key"
            )
        if not trust_remote_code and (unsafe := list(filter(LOADS_CODE.fullmatch, server.env))):
            raise BadInput(
                f"gate {name} sets {unsafe[0]}, which can load code: that needs --trust-remote-code"
            )
    suite.engines = {server.kind: server}
    check_engines(suite)
    return suite


def _server_args(gate: Gate, kind: str, trust_remote_code: bool) -> dict[str, Any]:
    args: dict[str, Any] = {"max_model_len": gate.max_model_len, "dtype": gate.dtype}
    if kind in TAKES_VLLM_FLAGS:
        args |= {
            "enforce_eager": gate.enforce_eager,
            "moe_backend": gate.moe_backend,
            "kv_cache_dtype": None if gate.kv_cache_dtype == "auto" else gate.kv_cache_dtype,
            "trust_remote_code": trust_remote_code,
            # vLLM measures its gates in process, where a model's own sampling defaults do not apply.
            "generation_config": "vllm",
        }
    return {key: value for key, value in args.items() if value}


def ignored_keys(gate: Gate, suite: Suite) -> list[str]:
    """Return the keys that a gate's file sets and that do not reach the server."""
    (server,) = suite.engines.values()
    stated = gate.model_dump(include=set(SERVER_KEYS), exclude_defaults=True)
    ignored = [*(gate.model_extra or ()), *(key for key in stated if key not in server.args)]
    if gate.env_vars and server.url:
        ignored.append("env_vars")
    if "trust_remote_code" in ignored and not server.url and server.kind in TAKES_VLLM_FLAGS:
        ignored[ignored.index("trust_remote_code")] += " (only --trust-remote-code turns it on)"
    return ignored


def run_gates(runs: list[tuple[Gate, Suite]], folder: Path, junit: Path) -> list[Check]:
    """Run gates into a locked folder; several gates get a subfolder each.

    However the run ends, `junit` then lists every check, and those that were not reached as errors.
    """
    refuse_foreign_report(junit)
    for gate, _ in runs:  # A task that does not load is found before any server starts.
        for task in gate.tasks:
            if task.name == TOOL_CALLS_TASK:
                gate.test(task).check_files()
            else:
                from paceline_bench.accuracy.task_loading import load_task  # lm-eval is slow to import.

                load_task(gate.lm_eval_test(task))
    make_room(folder)
    results = [checks_not_run(suite.name, gate, "The run ended before this gate.") for gate, suite in runs]
    try:
        for index, (gate, suite) in enumerate(runs):
            own_folder = folder / f"{index + 1}-{suite.name}" if len(runs) > 1 else folder
            results[index] = _run_gate(gate, suite, own_folder)
    finally:
        checks = [check for result in results for check in result]
        write_report(junit, junit_xml(checks))
    return checks


def _run_gate(gate: Gate, suite: Suite, folder: Path) -> list[Check]:
    if gate.required_gpu_arch and (arch := _amd_architecture()) and arch not in gate.required_gpu_arch:
        reason = f"It needs {' or '.join(gate.required_gpu_arch)}, and this GPU is {arch}."
        return checks_not_run(suite.name, gate, reason)
    with run_folder(folder, suite.name):
        rows = run_suite(suite, folder).rows
        write_reports(folder)
    return list(check_rows(suite.name, gate, rows))


def _amd_architecture() -> str | None:
    """Return the name of this machine's AMD GPU architecture, such as gfx942, if it has such a GPU."""
    if not Path("/dev/kfd").exists():
        return None
    import torch

    on_amd = torch.version.hip and torch.cuda.is_available()
    return torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0] if on_amd else None
