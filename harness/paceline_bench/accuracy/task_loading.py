"""Finds an lm-eval task, gives it its data and settings, and runs it on any lm-eval model."""

import difflib
import functools
import glob
import logging
import random
from pathlib import Path
from typing import Any
from unittest import mock

import datasets
import numpy as np
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager
from lm_eval.utils import simple_parse_args_string

from paceline_bench.errors import BadInput, repeated
from paceline_bench.suite.accuracy import AccuracyTest
from paceline_bench.userfiles import checked_size, read_objects, read_text

BUILT_IN = Path(__file__).with_name("tasks")


def load_task(test: AccuracyTest) -> dict[str, Any]:
    """lm-eval's `{"tasks": ..., "groups": ...}`."""
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    datasets.disable_progress_bars()
    manager = _manager_of(test)
    index, data = manager.task_index, _local_data(test.data_files or {})
    try:
        # Only the factory passes settings down to every task of a group or a tag under its own name.
        loaded = manager.load(manager._factory.build(index[test.task], overrides=data, registry=index))
    except Exception as error:  # a task runs its own code and that of `datasets`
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
        # As in lm-eval, a task that states zero examples keeps to it.
        own = task.get_config("num_fewshot")
        task.set_config(
            key="num_fewshot", value=(own or 0) if test.num_fewshot is None or own == 0 else test.num_fewshot
        )
        task.set_fewshot_seed(test.seed)
    return loaded


def run_loaded(test: AccuracyTest, loaded: dict[str, Any], model: Any, templated: bool) -> dict[str, Any]:
    random.seed(0)
    np.random.seed(test.seed)
    # Its progress bar has no switch, and would tear the run's own.
    with mock.patch("lm_eval.api.task.tqdm", lambda documents, **_: documents):
        return evaluate(
            model,
            loaded,
            limit=test.limit,
            bootstrap_iters=0,
            system_instruction=test.system_instruction,
            apply_chat_template=templated,
            fewshot_as_multiturn=templated and test.fewshot_as_multiturn,
        )


def _manager_of(test: AccuracyTest) -> TaskManager:
    if test.include_path and not test.include_path.is_dir():
        raise BadInput(f"include_path {test.include_path} is not a folder")
    # Indexing lm-eval's thousands of tasks is slow, so a task that stands alone goes without them.
    manager = _manager(test.include_path, test.seed, stock=False)
    if test.task not in manager.all_subtasks + manager.all_tags:
        manager = _manager(test.include_path, test.seed, stock=True)
    if test.task not in manager.all_tasks:
        near = difflib.get_close_matches(test.task, manager.all_tasks, n=1)
        raise BadInput(
            f"lm-eval has no task {test.task!r}" + (f"; did you mean {near[0]!r}?" if near else "")
        )
    return manager


@functools.cache
def _manager(include_path: Path | None, seed: int, stock: bool) -> TaskManager:
    folders = [BUILT_IN, *filter(None, [include_path])]
    return TaskManager(include_path=folders, include_defaults=stock, metadata={"paceline_seed": seed})


def _local_data(files: dict[str, Path]) -> dict[str, Any]:
    splits = datasets.DatasetDict({split: _read_split(path) for split, path in files.items()})
    return {"custom_dataset": lambda **_: splits} if splits else {}


def _read_split(path: Path) -> datasets.Dataset:
    """Not by `load_dataset`, which turns text into dates, keeps a byte-order mark, and names no line."""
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
    except Exception as error:  # `datasets` and Arrow raise many kinds
        raise BadInput(f"{path}: {error.__cause__ or error}") from None
    if not len(split):
        raise BadInput(f"{path} has no rows")
    return split


def _columns(rows: list[dict[str, Any]]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for row in rows for name in row)
    if twice := repeated(map(str.casefold, names)):
        raise ValueError(f"the column {twice[0]} is spelled in two ways")
    columns = {name: [row.get(name) for row in rows] for name in names}
    for name, values in columns.items():
        if {int, float} <= set(map(type, values)):
            raise ValueError(f"{name} mixes whole numbers and fractions, so 7 would read as 7.0: quote them")
    return columns
