"""Writes a gate from the scores of the transformers reference."""

import math
import os
from pathlib import Path
from typing import Any

import torch
import yaml
from lm_eval.api.registry import get_model

from paceline_bench.accuracy.scores import task_scores
from paceline_bench.accuracy.task_loading import load_task, run_loaded
from paceline_bench.errors import BadInput
from paceline_bench.gates.file import Expected, Gate, parse_gate, read_gate


def gate_to_record(file: Path, model: str | None, tasks: list[str]) -> tuple[Gate, Path]:
    """The gate to measure, and the new file for it."""
    if file.exists() and not tasks:
        gate, file = read_gate(file), file.with_suffix(".recorded.yaml")
        gate.model_name = model or gate.model_name
    elif model and tasks:
        unmeasured = [{"name": name, "metrics": [{"name": "", "value": 0}]} for name in tasks]
        gate = parse_gate(
            {"model_name": model, "tasks": unmeasured, "limit": None, "num_fewshot": None}, file
        )
    else:
        raise BadInput("--record needs --model and --task, or a gate to measure again")
    if file.exists():
        raise BadInput(f"{file} exists; --record writes only a new file")
    return gate, file


def record_gate(gate: Gate, path: Path) -> None:
    """Writes `gate` to a new file, with the scores of lm-eval's own `hf` model in float32."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tests = list(map(gate.test, gate.tasks))
    loaded = list(map(load_task, tests))
    pictures = gate.backend == "vllm-vlm"
    try:
        model = get_model("hf-multimodal" if pictures else "hf")(
            pretrained=gate.model_name,
            dtype="float32",
            device="cuda" if torch.cuda.is_available() else "cpu",
            batch_size=8 if gate.batch_size == "auto" else gate.batch_size,
            max_length=gate.max_model_len - 2,
            trust_remote_code=gate.trust_remote_code,
        )
    except (OSError, ValueError) as error:
        raise BadInput(f"transformers could not load {gate.model_name}: {error}") from None
    model.model.generation_config.repetition_penalty = 1.0
    for task, test, one in zip(gate.tasks, tests, loaded, strict=True):
        scores = task_scores(
            test.task, one, run_loaded(test, one, model, gate.apply_chat_template or pictures)
        )
        wanted = [metric.name for metric in task.metrics if metric.name in scores] or scores
        if odd := [name for name in wanted if not math.isfinite(scores[name]["value"])]:
            raise BadInput(
                f"{test.task} scored {scores[odd[0]]['value']} in {odd[0]}, which no gate can hold"
            )
        task.metrics = [Expected(name=name, value=float(f"{scores[name]['value']:.4g}")) for name in wanted]
    header = "# Recorded by `bench gate --record` from transformers in float32.\n"
    document = _relative({"version": 1} | gate.model_dump(exclude_defaults=True), path.parent)
    if Path(gate.model_name).is_dir():
        document["model_name"] = os.path.relpath(gate.model_name, path.parent)
    path.write_text(header + yaml.safe_dump(document, sort_keys=False, allow_unicode=True), encoding="utf-8")


def _relative(node: Any, folder: Path) -> Any:
    if isinstance(node, dict):
        return {key: _relative(value, folder) for key, value in node.items()}
    if isinstance(node, list):
        return [_relative(value, folder) for value in node]
    return os.path.relpath(node, folder) if isinstance(node, Path) else node
