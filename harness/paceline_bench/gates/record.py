"""`bench gate --record`: writes a gate whose expected scores are those of transformers in float32."""

import math
import os
from pathlib import Path

import torch
import yaml
from lm_eval.api.registry import get_model

from paceline_bench.accuracy.scores import task_scores
from paceline_bench.accuracy.task_loading import evaluate_task, load_task
from paceline_bench.checkpoints.locate import tokenizer_folder
from paceline_bench.errors import BadInput
from paceline_bench.gates.file import TOOL_CALLS_TASK, ExpectedScore, Gate, parse_gate, read_gate
from paceline_bench.outputs.files import refuse_existing, write_new
from paceline_bench.suite.overrides import map_values

NEEDS_A_SERVER = (
    f"--record cannot measure {TOOL_CALLS_TASK}, which tests a server: "
    "run the gate on one that you trust, and copy its scores"
)


def gate_to_record(file: Path, model: str | None, tasks: list[str]) -> tuple[Gate, Path]:
    """Return the gate to measure, and the path of the new file for it."""
    if TOOL_CALLS_TASK in tasks:
        raise BadInput(NEEDS_A_SERVER)
    if file.exists() and not tasks:
        gate, file = read_gate(file, default_model=model), file.with_suffix(".recorded.yaml")
        gate.model_name = model or gate.model_name
    elif model and tasks:
        unmeasured = [{"name": name, "metrics": [{"name": "", "value": 0}]} for name in tasks]
        gate = parse_gate({"model_name": model, "tasks": unmeasured}, file)
    else:
        raise BadInput("--record needs --model and --task, or a gate to measure again")
    if any(task.name == TOOL_CALLS_TASK for task in gate.tasks):
        raise BadInput(NEEDS_A_SERVER)
    refuse_existing(file)
    return gate, file


def record_gate(gate: Gate, path: Path, trust_remote_code: bool) -> Path:
    """Measure a gate with lm-eval's own `hf` model, write it to a new file, and return the file's path."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tests = list(map(gate.lm_eval_test, gate.tasks))
    loaded = list(map(load_task, tests))
    has_images = gate.backend == "vllm-vlm"
    try:
        model = get_model("hf-multimodal" if has_images else "hf")(
            pretrained=gate.model_name,
            # A processor, or a tokenizer with code of its own, needs files whose names we do not know.
            tokenizer=None if has_images or trust_remote_code else tokenizer_folder(gate.model_name),
            dtype="float32",
            device="cuda" if torch.cuda.is_available() else "cpu",
            batch_size=8 if gate.batch_size == "auto" else gate.batch_size,
            max_length=gate.max_model_len - 2,
            trust_remote_code=trust_remote_code,
        )
    except (OSError, ValueError) as error:
        raise BadInput(f"transformers could not load {gate.model_name}: {error}") from None
    # The server will be asked for plain greedy decoding, whatever the model's own defaults are.
    model.model.generation_config.repetition_penalty = 1.0
    for task, test, loaded_task in zip(gate.tasks, tests, loaded, strict=True):
        results = evaluate_task(test, loaded_task, model, templated=gate.apply_chat_template or has_images)
        scores = task_scores(test.task, loaded_task, results)
        wanted = [metric.name for metric in task.metrics if metric.name in scores] or scores
        if not_finite := [name for name in wanted if not math.isfinite(scores[name]["value"])]:
            raise BadInput(
                f"{test.task} scored {scores[not_finite[0]]['value']} in {not_finite[0]}; no gate is written"
            )
        tolerances = {metric.name: metric.rtol for metric in task.metrics}
        task.metrics = [
            ExpectedScore(name=name, value=float(f"{scores[name]['value']:.4g}"), rtol=tolerances.get(name))
            for name in wanted
        ]
    header = "# Recorded by `bench gate --record` from transformers in float32.\n"
    required_by_vllm = gate.model_dump(include={"limit", "num_fewshot"})
    document = {"version": 1} | gate.model_dump(exclude_defaults=True) | required_by_vllm
    document = map_values(document, Path, lambda file: os.path.relpath(file, path.parent))
    if Path(gate.model_name).is_dir():
        document["model_name"] = os.path.relpath(gate.model_name, path.parent)
    return write_new(path, (header + yaml.safe_dump(document, sort_keys=False, allow_unicode=True)).encode())
