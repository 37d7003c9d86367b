"""Runs a gate on an engine, as a suite."""

from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput
from paceline_bench.gates.checks import Check, check_rows
from paceline_bench.gates.file import Gate
from paceline_bench.report import write_reports
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.placement import check_args
from paceline_bench.suite.reader import check_engines, new_engine
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.validation import validate
from paceline_bench.vllm_compat.suite_files import TAKES_VLLM_FLAGS


def gate_suite(name: str, gate: Gate, engine: str, model: str | None, flags: dict[str, Any]) -> Suite:
    tests = [gate.test(task).model_dump() for task in gate.tasks]
    # Other weights bring their own tokenizer, unless they are one file, as a GGUF is.
    lone_file = model if model and Path(model).is_file() else None
    named = gate.model_name if lone_file else model or gate.model_name
    document = {"name": name, "model": named, "engines": {"paceline": {"kind": "paceline"}}}
    suite = validate(Suite, document | {"tests": tests}, f"gate {name}")
    chosen = new_engine(engine, suite)
    if chosen.url and flags:
        raise BadInput("--set and --tp-size cannot change a server that is already running")
    if not chosen.url:
        own: dict[str, Any] = {"max_model_len": gate.max_model_len, "dtype": gate.dtype}
        if chosen.kind in TAKES_VLLM_FLAGS:
            own |= gate.model_dump(include={"enforce_eager", "trust_remote_code", "moe_backend"})
            own["kv_cache_dtype"] = gate.kv_cache_dtype != "auto" and gate.kv_cache_dtype
            # vLLM takes its gates' values in process, where a model's own sampling defaults do not apply.
            own["generation_config"] = "vllm"
        try:
            chosen.args = {key: value for key, value in own.items() if value} | check_args(flags)
        except ValueError as error:
            raise BadInput(f"--set: {error}") from None
        chosen.env, chosen.model = gate.env_vars or {}, lone_file
    suite.engines = {chosen.kind: chosen}
    check_engines(suite)
    return suite


def run_gate(gate: Gate, suite: Suite, folder: Path) -> list[Check]:
    if gate.required_gpu_arch and (arch := _amd_architecture()) and arch not in gate.required_gpu_arch:
        why = f"It needs {' or '.join(gate.required_gpu_arch)}, and this GPU is {arch}."
        return [Check(suite.name, t.name, metric, "skipped", why) for t in gate.tasks for metric in t.metrics]
    rows = run_suite(suite, folder).rows
    write_reports(folder)
    return list(check_rows(suite.name, gate, rows))


def _amd_architecture() -> str | None:
    if not Path("/dev/kfd").exists():
        return None
    import torch

    on_amd = torch.version.hip and torch.cuda.is_available()
    return torch.cuda.get_device_properties(0).gcnArchName.partition(":")[0] if on_amd else None
