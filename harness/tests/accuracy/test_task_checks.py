"""A user's own task and questions, starting from those in the manual."""

import json
import re
from pathlib import Path

import pytest
import yaml

from paceline_bench.errors import BadInput
from paceline_bench.suite.accuracy import AccuracyTest

pytestmark = pytest.mark.slow

MANUAL = (Path(__file__).parents[3] / "docs/accuracy.md").read_text()
TASK = yaml.safe_load(re.search(r"```yaml\n(task: capitals.*?)```", MANUAL, re.DOTALL)[1])
ROWS = [{"question": f"{n} + {n}?", "answer": str(2 * n)} for n in range(3)]


@pytest.fixture
def load(tmp_path):
    from paceline_bench.accuracy.task_loading import load_task

    def load(changes, rows, num_fewshot=2):
        (tmp_path / "capitals.yaml").write_text(yaml.safe_dump(TASK | changes))
        (data := tmp_path / "capitals.jsonl").write_text("\n".join(map(json.dumps, rows)))
        keys = {"include_path": tmp_path, "data_files": {"test": data}, "num_fewshot": num_fewshot}
        return load_task(AccuracyTest(name="a", type="accuracy", task="capitals", **keys))["tasks"][
            "capitals"
        ]

    return load


def test_the_manuals_task_shows_a_question_only_the_other_answers(load):
    prompt = load({}, ROWS).fewshot_context(ROWS[1], 2)
    assert sorted(prompt.split("\n\n")) == ["Q: 0 + 0?\nA: 0", "Q: 1 + 1?\nA:", "Q: 2 + 2?\nA: 4"]


def test_a_value_that_the_template_treats_as_optional_may_be_missing(load):
    template = "{% if hint %}{{hint}} {% endif %}{{question}}"
    task = load({"doc_to_text": template}, [*ROWS, {"question": "None?", "answer": "None", "hint": "x"}])
    assert [task.doc_to_text(doc) for doc in task.eval_docs][2:] == ["2 + 2?", "x None?"]


@pytest.mark.parametrize(
    ("changes", "rows", "cause"),
    [
        ({"doc_to_target": "solution"}, ROWS, "column solution, but its data has only question, answer"),
        ({"doc_to_text": "query"}, ROWS, "takes its prompt from the column query"),
        ({}, [*ROWS, {"answer": "8"}], "question 4 has no prompt, since it lacks question"),
        ({}, [*ROWS, {"question": "4 + 4?"}], "question 4 has no target, since it lacks answer"),
        ({}, [*ROWS, {"question": "4 + 4?", "answer": 8}], "answer mixes text and numbers"),
        ({"fewshot_split": None}, ROWS, "its own answer as an example"),
        ({}, ROWS[:2], "num_fewshot is 2, but task capitals has only 1"),
    ],
)
def test_what_would_get_a_wrong_score_is_refused(load, changes, rows, cause):
    with pytest.raises(BadInput, match=cause):
        load(changes, rows)


def test_a_function_that_writes_a_missing_target_as_text_is_refused(load):
    from paceline_bench.accuracy.task_checks import check_questions

    task = load({"doc_to_target": "{{question}}"}, [*ROWS, {"question": "4 + 4?"}])
    task.set_config("doc_to_target", lambda doc: str(doc["answer"]))
    with pytest.raises(BadInput, match="question 4 has no target"):
        check_questions(task)
