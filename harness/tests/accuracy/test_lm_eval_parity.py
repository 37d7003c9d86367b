"""SmolLM2 in float32 on a paceline server, against lm-eval's own `hf` model run by lm-eval itself."""

import os
from pathlib import Path

import lm_eval
import pytest

import paceline_bench
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.schema import Suite

pytestmark = pytest.mark.nightly
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
DATA = os.environ.get("PACELINE_TEST_DATA")
GSM8K = {split: str(Path(DATA or "", "gsm8k", f"{split}.jsonl")) for split in ("train", "test")}
STOCK_GSM8K = Path(lm_eval.__file__).parent / "tasks" / "gsm8k"
QUESTIONS = int(os.environ.get("PACELINE_TEST_QUESTIONS", 4))  # each takes 8 s of CPU
WINDOW = 200  # shorter than the texts, so that they roll


@pytest.fixture(scope="module")
def ours(smollm2, tmp_path_factory):
    tests = [
        {"task": "paceline_recall_choice", "limit": 3},
        {"task": "paceline_perplexity", "limit": 2, "max_length": WINDOW + 2},
        {
            "task": "gsm8k",
            "include_path": STOCK_GSM8K,  # spares indexing every other task
            "limit": QUESTIONS,
            "num_fewshot": 2,
            "gen_kwargs": "max_gen_toks=64",
            "data_files": GSM8K,
        },
    ]
    suite = {
        "model": SMOLLM2,
        "engines": {"paceline": {"kind": "paceline", "url": smollm2["sound"]}},
        "tests": [{"name": test["task"], "type": "accuracy", **test} for test in tests[: 3 if DATA else 2]],
    }
    rows = run_suite(Suite.model_validate(suite), folder := tmp_path_factory.mktemp("run")).rows
    assert not [problem for row in rows for problem in row.problems]
    return paceline_bench.load(folder)


def theirs(task, max_length=None, batch_size=1, **settings):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    from paceline_bench.accuracy.task_loading import BUILT_IN

    manager = TaskManager(include_path=BUILT_IN, include_defaults=False)
    model = {"pretrained": SMOLLM2, "dtype": "float32", "max_length": max_length}
    results = simple_evaluate(
        "hf",
        model,
        [task],
        device="cpu",
        batch_size=batch_size,
        task_manager=manager,
        bootstrap_iters=0,
        **settings,
    )
    (samples,), (scores,) = results["samples"].values(), results["results"].values()
    return samples, scores


@pytest.mark.skipif(not DATA, reason="PACELINE_TEST_DATA names no folder of sample files")
def test_gsm8k_gives_the_same_text(ours):
    import yaml

    stock = yaml.safe_load((STOCK_GSM8K / "gsm8k.yaml").read_text())
    task = stock | {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": GSM8K}}
    samples, _ = theirs(task, batch_size=4, limit=QUESTIONS, num_fewshot=2, gen_kwargs="max_gen_toks=64")
    mine = ours.samples.query("task == 'gsm8k'")
    assert mine.prompt.tolist() == [sample["arguments"][0][0] for sample in samples[:QUESTIONS]]
    assert mine.reply.tolist() == [sample["resps"][0][0] for sample in samples[:QUESTIONS]]


def test_multiple_choice_gives_the_same_log_likelihoods(ours):
    samples, _ = theirs("paceline_recall_choice", limit=3)
    mine = [
        line.strip("()").split(", ")
        for reply in ours.samples.query("task == 'paceline_recall_choice'").reply
        for line in reply.splitlines()
    ]
    expected = [reply for sample in samples for (reply,) in sample["resps"]]
    assert [float(value) for value, _ in mine] == pytest.approx([value for value, _ in expected], abs=1e-3)
    assert [greedy for _, greedy in mine] == [str(greedy) for _, greedy in expected]


def test_perplexity_is_the_same(ours):
    samples, scores = theirs("paceline_perplexity", WINDOW, limit=2)
    mine = ours.samples.query("task == 'paceline_perplexity'").reply.astype(float)
    assert mine.tolist() == pytest.approx([sample["resps"][0][0] for sample in samples], rel=1e-5)
    assert ours.rows.score[1] == pytest.approx(scores["word_perplexity,none"], rel=1e-4)
