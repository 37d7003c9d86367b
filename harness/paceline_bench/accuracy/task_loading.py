"""Loads an lm-eval task with a test's data and settings, and evaluates it on any lm-eval model."""

import difflib
import functools
import glob
import io
import logging
import random
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import datasets
import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

from paceline_bench.accuracy.task_checks import check_examples, check_questions
from paceline_bench.errors import BadInput, repeated
from paceline_bench.suite.accuracy import AccuracyTest
from paceline_bench.userfiles import checked_size, read_objects, read_text

BUILT_IN = Path(__file__).with_name("tasks")


def load_task(test: AccuracyTest) -> dict[str, Any]:
    """Load the test's task, group or tag. The result is lm-eval's `{"tasks": ..., "groups": ...}`."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    manager = _manager_with_task(test)
    index, data = manager.task_index, _local_data(test.data_files or {})
    try:
        # The public `load` cannot override the data of every task in a group or a tag; the factory can.
        loaded = manager.load(manager._factory.build(index[test.task], overrides=data, registry=index))
    except Exception as error:  # A task runs its own code and that of `datasets`, which may raise anything.
        cause = error.__cause__ or error
        hint = "" if test.data_files else " Where the hub is out of reach, give data_files."
        if isinstance(error, KeyError):
            hint = " Its data lacks a split or a column of that name."
        elif isinstance(error, ImportError):
            hint = " lm-eval has an extra for each task's packages, as in: pip install 'lm-eval[ifeval]'."
        raise BadInput(f"Task {test.task} did not load: {type(cause).__name__}: {cause}.{hint}") from None
    gen_kwargs = (
        simple_parse_args_string(test.gen_kwargs) if isinstance(test.gen_kwargs, str) else test.gen_kwargs
    )
    for task in loaded["tasks"].values():
        if gen_kwargs and task.get_config("output_type") == "generate_until":
            task.set_config(key="generation_kwargs", value=gen_kwargs, update=True)
        # As in lm-eval, a task that is defined with zero examples keeps zero.
        task_default = task.get_config("num_fewshot")
        keeps_default = test.num_fewshot is None or task_default == 0
        task.set_config(key="num_fewshot", value=(task_default or 0) if keeps_default else test.num_fewshot)
        task.set_fewshot_seed(test.seed)
        if test.data_files or test.include_path:
            check_questions(task)
            check_examples(task)
    return loaded


def evaluate_task(test: AccuracyTest, loaded: dict[str, Any], model: Any, templated: bool) -> dict[str, Any]:
    """Run what `load_task` returned on a model, and return lm-eval's results with their samples."""
    random.seed(0)
    np.random.seed(test.seed)
    # lm-eval's progress bar cannot be turned off, and would be drawn over the run's own.
    with redirect_stderr(io.StringIO()):
        return evaluate(
            model,
            loaded,
            limit=test.limit,
            bootstrap_iters=0,
            system_instruction=test.system_instruction,
            apply_chat_template=templated,
            fewshot_as_multiturn=templated and test.fewshot_as_multiturn,
        )


def _manager_with_task(test: AccuracyTest) -> TaskManager:
    if test.include_path and not test.include_path.is_dir():
        raise BadInput(f"include_path {test.include_path} is not a folder")
    # Indexing lm-eval's thousands of tasks is slow, so they are left out if the task is found without them.
    manager = _manager(test.include_path, test.seed, with_stock_tasks=False)
    if test.task not in manager.all_subtasks + manager.all_tags:
        manager = _manager(test.include_path, test.seed, with_stock_tasks=True)
    if test.task not in manager.all_tasks:
        near = difflib.get_close_matches(test.task, manager.all_tasks, n=1)
        hint = f"; did you mean {near[0]!r}?" if near else "."
        if test.include_path:
            hint += f" A task in {test.include_path} is found only if its file is valid YAML, named *.yaml."
        raise BadInput(f"lm-eval has no task {test.task!r}{hint}")
    return manager


@functools.cache
def _manager(include_path: Path | None, seed: int, with_stock_tasks: bool) -> TaskManager:
    folders = [BUILT_IN, *filter(None, [include_path])]
    return TaskManager(
        include_path=folders, include_defaults=with_stock_tasks, metadata={"paceline_seed": seed}
    )


def _local_data(files: dict[str, Path]) -> dict[str, Any]:
    """Return the task settings that replace its data set with local files, one for each split."""
    splits = datasets.DatasetDict({split: _read_split(path) for split, path in files.items()})
    return {"custom_dataset": lambda **_: splits} if splits else {}


def _read_split(path: Path) -> datasets.Dataset:
    """Read a data file ourselves: `load_dataset` turns text into dates, and its errors name no line."""
    checked_size(path)
    try:
        match path.suffix.lower():
            case ".parquet":
                split = datasets.Dataset.from_parquet(glob.escape(str(path)))
            case ".txt":
                lines = read_text(path).split("\n")
                split = datasets.Dataset.from_dict({"text": [line for line in lines if line.strip()]})
            case ".json" | ".jsonl":
                split = datasets.Dataset.from_dict(_columns([row for _, row in read_objects(path)]))
            case _:
                raise BadInput(f"{path} must be a .json, .jsonl, .parquet or .txt file")
    except BadInput:
        raise
    except Exception as error:  # `datasets` and Arrow raise many kinds.
        raise BadInput(f"{path}: {error.__cause__ or error}") from None
    if not len(split):
        raise BadInput(f"{path} has no rows")
    return split


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    """Turn rows into columns, and refuse those that Arrow would change or split."""
    names = dict.fromkeys(name for row in rows for name in row)
    if twice := repeated(map(str.casefold, names)):
        raise ValueError(f"the column {twice[0]} is spelled in two ways")
    columns = {name: [row.get(name) for row in rows] for name in names}
    for name, values in columns.items():
        types = set(map(type, values))
        if str in types and types & {int, float}:
            raise ValueError(f"{name} mixes text and numbers: quote the numbers")
        if {int, float} <= types:
            raise ValueError(f"{name} mixes whole numbers and fractions, so 7 would read as 7.0: quote them")
    return columns
