"""Refuses a user's own task or data where lm-eval would give it a wrong score in silence."""

from typing import Any

from jinja2 import TemplateError

from paceline_bench.errors import BadInput

PARTS = {"doc_to_text": "prompt", "doc_to_target": "target"}


def check_questions(task: Any) -> None:
    """A template writes a missing value as "None", and lm-eval takes an unknown column's name as text."""
    for number, doc in enumerate(task.eval_docs, 1):
        missing = [name for name, value in doc.items() if value is None]
        for key, part in PARTS.items():
            if number == 1 and _names_absent_column(task, key, doc):
                name = task.get_config(key)
                raise BadInput(
                    f"Task {task.task_name} takes its {part} from the column {name}, but its data has only "
                    f"{', '.join(doc)}. For the word itself, write {{{{'{name}'}}}}"
                )
            if missing and _writes_none(task, key, doc, missing):
                raise BadInput(
                    f"data_files: question {number} has no {part}, since it lacks {', '.join(missing)}"
                )


def check_examples(task: Any) -> None:
    if not (wanted := task.get_config("num_fewshot")):
        return
    sources = (task.fewshot_cfg.split, task.fewshot_cfg.samples)
    if not (any(sources) or task.has_training_docs() or task.has_validation_docs()):
        raise BadInput(
            f"Task {task.task_name} could show a question its own answer as an example. "
            f"Give it a fewshot_split: with {task.get_config('test_split')}, lm-eval leaves that one out"
        )
    own_split = task.fewshot_cfg.split == task.get_config("test_split")
    if wanted > (found := len(task.fewshot_docs()) - own_split):
        raise BadInput(f"num_fewshot is {wanted}, but task {task.task_name} has only {found} examples")


def _names_absent_column(task: Any, key: str, doc: dict[str, Any]) -> bool:
    name, choices = task.get_config(key), task.get_config("doc_to_choice")
    if not (isinstance(name, str) and name.isidentifier()) or name in doc:
        return False
    is_constant = isinstance(choices, list) and name in choices
    return not (is_constant or (key == "doc_to_target" and task.get_config("process_results")))


def _writes_none(task: Any, key: str, doc: dict[str, Any], missing: list[str]) -> bool:
    if not isinstance(task.get_config(key), str):  # A task's own function may expect the gap.
        return (
            key == "doc_to_target" and "None" not in doc.values() and str(task.doc_to_target(doc)) == "None"
        )
    render, blank = getattr(task, key), doc | dict.fromkeys(missing, "")
    try:
        count = str(render(doc)).count("None")
        return count > 0 and count > str(render(blank)).count("None")
    except (TemplateError, TypeError):
        return True
