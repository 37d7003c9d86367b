"""Reads vLLM's lm-eval gate files, and its lists of them. A gate may also have a few keys of our own."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

import yaml
from pydantic import ConfigDict, Field, NonNegativeInt, model_validator

from paceline_bench.errors import BadInput, check_version, nearest, refuse_typos, repeated
from paceline_bench.suite.accuracy import (
    DEFAULT_MAX_TOKENS,
    AccuracyTest,
    AtOnce,
    GenKwargs,
    Limit,
    ToolCallMetric,
    ToolCallsTest,
)
from paceline_bench.suite.fields import Environment, Name, Several, Strict
from paceline_bench.suite.paths import resolve_paths
from paceline_bench.suite.validation import check_tree, validate
from paceline_bench.userfiles import read_text

MAX_GATE_BYTES = 1 << 20
TOOL_CALLS_TASK = "paceline_tool_calls"
"""The task that stands for the `tool_calls` test. Every other task is lm-eval's."""
Tolerance = Annotated[float, Field(ge=0, lt=1)]


class ExpectedScore(Strict):
    name: str
    """As `metric,filter`."""
    value: float
    rtol: Tolerance | None = None
    """Replaces the gate's `rtol` for this metric."""


class GateTask(Strict):
    name: Name
    metrics: Several[ExpectedScore]
    data_files: dict[str, Path] | None = None

    @model_validator(mode="after")
    def _tool_call_metrics_exist(self) -> Self:
        known = get_args(ToolCallMetric)
        for metric in self.metrics if self.name == TOOL_CALLS_TASK else ():
            if metric.name not in known:
                raise ValueError(f"{self.name} has no metric {metric.name!r}{nearest(metric.name, known)}")
        return self


class Gate(Strict):
    """A model, some tasks, and the scores that the model is expected to reach in them."""

    # vLLM keeps adding keys for its own internals, which must not stop a file from running here.
    model_config = ConfigDict(extra="allow", protected_namespaces=())

    version: Literal[1] = 1
    model_name: Name
    tasks: Several[GateTask]
    limit: Limit = None
    num_fewshot: NonNegativeInt | None = None
    rtol: Tolerance = 0.08
    backend: Literal["vllm", "vllm-vlm"] = "vllm"
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = False
    gen_kwargs: GenKwargs = None
    max_model_len: Annotated[int, Field(ge=8)] = 4096
    batch_size: AtOnce | Literal["auto"] = "auto"
    kv_cache_dtype: str = "auto"
    enforce_eager: bool = False
    """vLLM's default is true, which would leave untested the CUDA graphs that serve."""
    trust_remote_code: bool = False
    """Has no effect: only the user's `--trust-remote-code` may turn it on."""
    moe_backend: str | None = None
    env_vars: Environment | None = None
    required_gpu_arch: list[str] | None = None
    dtype: str | None = None
    include_path: Path | None = None

    def test(self, task: GateTask) -> AccuracyTest | ToolCallsTest:
        """Return the test that measures one of the gate's tasks."""
        return self._tool_calls_test(task) if task.name == TOOL_CALLS_TASK else self.lm_eval_test(task)

    def lm_eval_test(self, task: GateTask) -> AccuracyTest:
        return AccuracyTest(
            name=task.name,
            type="accuracy",
            task=task.name,
            limit=self.limit,
            num_fewshot=self.num_fewshot,
            endpoint="chat" if self.backend == "vllm-vlm" else "completions",
            apply_chat_template=self.apply_chat_template,
            fewshot_as_multiturn=self.fewshot_as_multiturn,
            gen_kwargs=self.gen_kwargs,
            max_length=self.max_model_len,
            include_path=self.include_path,
            data_files=task.data_files,
            concurrency=64 if self.batch_size == "auto" else self.batch_size,
        )

    def _tool_calls_test(self, task: GateTask) -> ToolCallsTest:
        files = task.data_files or {}
        if files.keys() - {"test"}:
            raise BadInput(f"task {task.name} takes one data file, as the split test")
        if isinstance(self.limit, float):
            raise BadInput(f"task {task.name} needs a limit that is a number of cases, and not a share")
        if isinstance(self.gen_kwargs, str):
            raise BadInput(f"task {task.name} needs gen_kwargs as an object, such as {{max_gen_toks: 256}}")
        sampling = dict(self.gen_kwargs or {})
        for lm_eval_key in ("until", "do_sample"):
            sampling.pop(lm_eval_key, None)
        max_tokens = sampling.pop("max_gen_toks", None) or sampling.pop("max_tokens", None)
        settings = {
            "name": task.name,
            "type": "tool_calls",
            "path": files.get("test"),
            "limit": self.limit,
            "max_tokens": max_tokens or min(self.max_model_len // 2, DEFAULT_MAX_TOKENS),
            "sampling": sampling,
            "concurrency": 1 if self.batch_size == "auto" else self.batch_size,
        }
        return validate(ToolCallsTest, settings, f"task {task.name}")


class _StrictLoader(yaml.SafeLoader):
    """Refuses duplicate keys and aliases (which can expand without bound), and reads no octal numbers."""

    def compose_node(self, parent: Any, index: Any) -> Any:
        event: Any = self.peek_event()
        if self.check_event(yaml.AliasEvent):
            raise yaml.MarkedYAMLError(None, None, "a gate takes no aliases", event.start_mark)
        node: Any = super().compose_node(parent, index)
        if node.tag.endswith(":int") and not re.fullmatch(r"[-+]?(0|[1-9][\d_]*)", str(node.value)):
            node.tag = self.DEFAULT_SCALAR_TAG  # YAML would read 0250 as octal, and 1:30 as ninety.
        if node.id == "mapping" and (twice := repeated(str(key.value) for key, _ in node.value)):
            raise yaml.MarkedYAMLError(None, None, f"the key {twice[0]!r} appears twice", node.start_mark)
        return node


def gate_paths(path: Path) -> list[Path]:
    """Return the gates that a `.txt` list names, or else the path itself."""
    if path.suffix.lower() != ".txt":
        return [path]
    paths = []
    for number, line in enumerate(map(str.strip, read_text(path, MAX_GATE_BYTES).splitlines()), 1):
        if line and not line.startswith("#"):
            if not os.path.isfile(path.parent / line):  # noqa: PTH113  # Path's raises for a long name.
                raise BadInput(f"{path}, line {number}: there is no file {line!r:.200} beside the list")
            paths.append(path.parent / line)
    if not paths:
        raise BadInput(f"{path} names no gate")
    return paths


def read_gate(path: Path, default_model: str | None = None) -> Gate:
    """Read a gate, whose paths start at its folder. `default_model` serves if the file names no model."""
    text = read_text(path, MAX_GATE_BYTES)
    try:
        document = yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise BadInput(f"{path}, line {line} is not valid YAML: {error.problem}") from None
    except Exception as error:  # PyYAML lets through what `int`, `date` and others raise.
        raise BadInput(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    borrows_model = default_model and isinstance(document, dict) and "model_name" not in document
    gate = parse_gate(document | {"model_name": default_model} if borrows_model else document, path)
    resolve_paths(gate, path.absolute().parent)
    return gate


def parse_gate(document: Any, where: Path) -> Gate:
    if not isinstance(document, dict):
        raise BadInput(f"{where} is not a gate: expected keys such as model_name and tasks")
    check_tree(document, where)
    check_version(document.get("version"), where)
    try:
        refuse_typos(map(str, document), Gate.model_fields)
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None
    gate = validate(Gate, document, where)
    if twice := repeated(task.name for task in gate.tasks):
        raise BadInput(f"{where}: task {twice[0]} appears twice; list its metrics together")
    return gate
