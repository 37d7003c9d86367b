"""The accuracy test against scripted servers, through a whole run."""

import json
import shutil
import threading
from pathlib import Path

import pytest
from answering_server import TOKENIZER, answering, recall, write_tokenizer

import paceline_bench
from paceline_bench.accuracy.completions import complete
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput
from paceline_bench.report import findings
from paceline_bench.runner.run import run_suite
from paceline_bench.suite.schema import Suite

QUIZ = """task: quiz
dataset_path: json
test_split: test
output_type: generate_until
doc_to_text: "{{question}}"
doc_to_target: "{{answer}}"
generation_kwargs: {until: ["END"], max_gen_toks: 256}
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.fixture
def evaluate(tmp_path):
    def run(*servers, **test):
        engines = {f"e{n}": {"kind": "openai", "url": server.url} for n, server in enumerate(servers)}
        tests = [{"name": "quiz", "type": "accuracy", "limit": 12} | test]
        suite = {"model": write_tokenizer(tmp_path / "model"), "engines": engines, "tests": tests}
        run_suite(Suite.model_validate(suite), tmp_path / "run")
        return paceline_bench.load(tmp_path / "run")

    return run


@pytest.fixture
def quiz(tmp_path):
    def task(*pairs, yaml=QUIZ):
        (tmp_path / "tasks").mkdir()
        (tmp_path / "tasks" / "quiz.yaml").write_text(yaml)
        lines = (json.dumps({"question": question, "answer": answer}) for question, answer in pairs)
        (tmp_path / "quiz[1].jsonl").write_text("\n".join(lines))
        return {
            "task": "quiz",
            "include_path": tmp_path / "tasks",
            "data_files": {"test": tmp_path / "quiz[1].jsonl"},
        }

    return task


@pytest.mark.slow
def test_nothing_saved_is_reused(evaluate):
    with answering() as right, answering(lambda _: " 1.") as wrong:
        assert evaluate(right).rows.score.tolist() == [1]
        assert evaluate(wrong).rows.score.tolist() == [0]
        run = evaluate(wrong, gen_kwargs="temperature=0.7,do_sample=true")
    assert [body["temperature"] for body in wrong.asked] == [0] * 12 + [0.7] * 12
    assert len({body["seed"] for body in wrong.asked[12:]}) == 12
    assert run.samples.reply.tolist() == [" 1"] * 12


def test_a_long_question_arrives_whole_and_a_cut_answer_is_marked(evaluate, quiz):
    long = " a" * 3000
    replies = {long: "yes", "essay": {"text": "so far", "finish_reason": "length"}}
    replies["runs on"] = {"text": "yesEND and more", "finish_reason": "length"}
    with answering(replies.get) as server:
        run = evaluate(server, **quiz((long, "yes"), ("essay", "the end"), ("runs on", "yes")))
    assert max(len(body["prompt"]) for body in server.asked) == 3000
    assert run.samples.cut.tolist() == [False, True, False]
    assert run.samples.score.tolist() == [1, 0, 1]
    assert "1 at 256 tokens" in findings.accuracy_table(run).lines[0]


def test_a_server_that_shortens_questions_is_invalid(evaluate):
    with answering(count=lambda tokens: min(tokens, 64)) as server:
        (row,) = evaluate(server).summary.rows
    assert not row.valid and "shortened 12 questions" in row.problems[0]


@pytest.mark.slow
@pytest.mark.parametrize("added", [1, 30])
def test_servers_that_see_other_prompts_are_not_like_for_like(evaluate, added):
    with answering() as plain, answering(count=lambda tokens: tokens + added) as templating:
        run = evaluate(plain, templating)
    assert run.rows.prompt_tokens.diff()[1] == 12 * added
    assert set(run.rows.asked_through) == {"completions"} and set(run.rows.chat_template) == {"none"}
    assert ["adds a template or a BOS" in notes for notes in run.rows.notes] == [False, True]
    assert findings.discordant_pairs_table(run).lines[0][-1].startswith("not like for like")
    assert "not like for like" in findings.engine_summaries(run)["e1"]


@pytest.mark.slow
def test_reasoning_is_not_scored(evaluate):
    def answer(prompt):
        return {"message": {"reasoning_content": recall(prompt), "content": None}}

    with answering(answer) as thinker, answering() as plain:
        assert evaluate(thinker, plain, endpoint="chat").rows.score.tolist() == [0, 1]


def calling(name, arguments, content=None):
    call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"message": {"content": content, "tool_calls": [call]}, "finish_reason": "tool_calls"}


def test_a_tool_call_is_kept_and_scored(evaluate, quiz):
    call = {"name": "weather", "arguments": {"city": "END", "days": 2}}
    targets = {
        json.dumps(call): 1,
        json.dumps([call], indent=1, sort_keys=True): 1,
        f"<tool_call>\n{json.dumps(call, separators=',:')}\n</tool_call>": 1,
        "weather(days=2, city='END')": 1,
        json.dumps(call).replace("2", "3"): 0,
        json.dumps(call).replace("weather", "time"): 0,
        json.dumps([call, call]): 0,
        "": 0,
    }
    with answering(lambda _: calling("weather", '{"city":"END","days":2}')) as server:
        run = evaluate(server, endpoint="chat", **quiz(*(("?", target) for target in targets)))
    assert run.samples.reply.tolist() == [json.dumps(call)] * len(targets)
    assert run.samples.score.tolist() == list(targets.values())


def test_text_before_a_broken_tool_call_is_kept_too(evaluate, quiz):
    with answering(lambda _: calling("weather", '{"ci', content="Looking.")) as server:
        run = evaluate(server, endpoint="chat", **quiz(("?", "weather()")))
    assert run.samples.reply[0] == "Looking.\n" + json.dumps({"name": "weather", "arguments": '{"ci'})
    assert run.samples.score[0] == 0


def test_examples_and_the_template_reach_the_server(evaluate):
    settings = {"num_fewshot": 2, "fewshot_as_multiturn": True, "system_instruction": "Be brief"}
    with answering() as server:
        samples = evaluate(server, apply_chat_template=True, limit=1, **settings).samples
        evaluate(server, endpoint="chat", limit=1, **settings)
    templated, chat = server.asked
    assert templated["text"].startswith("[system]Be brief[user]") and templated["text"].count("[user]") == 3
    assert templated["prompt"] == TOKENIZER.encode(samples.prompt[0]).ids
    assert [m["role"] for m in chat["messages"]] == ["system", *["user", "assistant"] * 2, "user"]


def test_each_route_is_asked_by_the_models_name_there():
    """A launched Ollama has the model twice, and only the one for chat has the template."""
    with answering(lambda _: "yes") as listener:
        server = Server("ollama", listener.url, "m", served_name="raw", names_by_endpoint={"chat": "chat"})
        complete(server, {"prompt": "a"}, timeout_s=60)
        complete(server, {"messages": [{"role": "user", "content": "a"}]}, timeout_s=60)
    assert [body["model"] for body in listener.asked] == ["raw", "chat"]


def test_requests_go_in_parallel(evaluate):
    together = threading.Barrier(6, timeout=60)

    def answer(prompt):
        together.wait()
        return recall(prompt)

    with answering(answer) as server:
        assert evaluate(server, concurrency=6).rows.score.tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "test",
    [
        {"task": "paceline_perplexity"},
        {"task": "paceline_recall_choice"},
        {"task": "paceline_recall_choice", "endpoint": "chat"},
    ],
)
def test_a_server_without_logprobs_is_skipped_and_gets_no_score(evaluate, test):
    with answering() as server:
        (row,) = evaluate(server, **test).summary.rows
    assert row.status == "skipped" and "no log-probabilities" in row.notes[0] and "score" not in row.metrics


def test_a_failed_request_gives_no_score(evaluate):
    with answering(lambda prompt: 500 if "tiger is" in prompt[-10:] else recall(prompt)) as server:
        (row,) = evaluate(server, limit=60).summary.rows
    assert row.status == "invalid" and "500" in row.problems[0] and "score" not in row.metrics


def test_a_tag_is_scored_over_all_its_questions(evaluate, quiz, tmp_path):
    test = quiz(("a", "yes"), ("b", "no"), yaml=QUIZ + "tag: both\n")
    other = QUIZ.replace("task: quiz", "task: other\ntag: both").replace("answer}}", "'yes'}}")
    (tmp_path / "tasks" / "other.yaml").write_text(other)
    with answering(lambda _: "yes") as server:
        run = evaluate(server, **test | {"task": "both"})
    assert (run.rows.score[0], run.rows.questions[0]) == (0.75, 4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"metric": "acc,none"}, "has no metric 'acc,none'; it has 'exact_match,none'"),
        ({"data_files": {"test": "absent.jsonl"}}, "absent.jsonl: No such file"),
        ({"data_files": {"test": __file__}}, "must be a .json, .jsonl, .parquet or .txt file"),
        ({"include_path": "absent"}, "absent is not a folder"),
    ],
)
def test_a_wrong_setting_is_named(evaluate, quiz, change, message):
    with answering(lambda _: "yes") as server:
        (row,) = evaluate(server, **quiz(("a", "yes")) | change).summary.rows
    assert message in row.problems[0]


@pytest.fixture
def few_stock_tasks(tmp_path, monkeypatch):
    """lm-eval indexes the folder of its own module, which holds thousands of tasks."""
    from lm_eval.tasks import manager

    from paceline_bench.accuracy.task_loading import _manager

    for name in ("chartqa", "gsm8k", "mmlu_pro"):
        shutil.copytree(Path(manager.__file__).with_name(name), tmp_path / "stock" / name)
    monkeypatch.setattr(manager, "__file__", str(tmp_path / "stock" / "manager.py"))
    yield
    _manager.cache_clear()


@pytest.mark.slow
def test_stock_tasks_run_on_local_data(evaluate, few_stock_tasks, tmp_path):
    """lm-eval's own chartqa, with images through the chat route, and its mmlu_pro group."""
    import datasets
    from PIL import Image

    charts = {"image": [Image.new("RGB", (8, 8), "red")], "query": ["How many?"], "label": [["100"]]}
    datasets.Dataset.from_dict(charts).to_parquet(tmp_path / "charts.parquet")
    chartqa = {
        "task": "chartqa",
        "metric": "relaxed_accuracy,none",
        "data_files": {"test": tmp_path / "charts.parquet"},
    }
    with answering(lambda _: "Final Answer: 102") as seeing, answering(lambda _: 400) as blind:
        rows = evaluate(seeing, blind, **chartqa).rows
    picture, text = seeing.asked[0]["messages"][0]["content"]
    assert picture["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert text["text"].startswith("How many?")
    assert rows.score[0] == 1 and rows.status.tolist() == ["ok", "skipped"]

    subjects = "biology,business,chemistry,computer science,economics,engineering,health,history,law,math"
    same = {"question": "?", "options": ["x", "y"], "cot_content": "A: Let's think step by step. So (A)."}
    questions = [
        same | {"category": subject, "answer": "B" if subject == "law" else "A"}
        for subject in [*subjects.split(","), "other", "philosophy", "physics", "psychology"]
    ]
    (path := tmp_path / "mmlu.jsonl").write_text("\n".join(map(json.dumps, questions)))
    with answering(lambda _: "the answer is (A)") as server:
        rows = evaluate(
            server, task="mmlu_pro", num_fewshot=1, data_files={"test": path, "validation": path}
        ).rows
        (mistyped,) = evaluate(server, task="gsm8").summary.rows
    assert (rows.score_metric[0], rows.score[0]) == ("exact_match,custom-extract", pytest.approx(13 / 14))
    assert "did you mean 'gsm8k'" in mistyped.problems[0]


def test_a_question_without_its_answer_is_refused(tmp_path):
    from paceline_bench.accuracy.task_loading import load_task
    from paceline_bench.suite.accuracy import AccuracyTest

    task = {"task": "own", "test_split": "test", "output_type": "generate_until"}
    task |= {"doc_to_text": "{{q}}", "doc_to_target": "{{a}}", "metric_list": [{"metric": "exact_match"}]}
    (tmp_path / "own.yaml").write_text(json.dumps(task))
    files = {"include_path": tmp_path, "data_files": {"test": tmp_path / "own.jsonl"}}
    test = AccuracyTest(name="t", type="accuracy", task="own", **files)
    whole = '{"q": "x", "a": "1", "source": "s"}\n{"q": "y", "a": "None"}\n'
    (tmp_path / "own.jsonl").write_text(whole)
    assert len(load_task(test)["tasks"]["own"].eval_docs) == 2
    (tmp_path / "own.jsonl").write_text(whole + '{"q": "z", "source": "s"}')
    with pytest.raises(BadInput, match=r"question 3 has no target, since it lacks a$"):
        load_task(test)


def test_a_tasks_data_is_read_as_it_was_written(tmp_path):
    from paceline_bench.accuracy.task_loading import _read_split

    def rows(name, text):
        (tmp_path / name).write_bytes(text.encode())
        return list(_read_split(tmp_path / name))

    assert rows("a.jsonl", '\ufeff{"answer": "2024-01-02"}\r\n\r\n') == [{"answer": "2024-01-02"}]
    assert rows("a.txt", "\ufeffone\r\n\r\nž\r\n") == [{"text": "one"}, {"text": "ž"}]
    for text, cause in (
        ('[{"a": "1", "a": "2"}]', "appears twice"),
        ('{"a": 7}\n{"a": 7.5}', "7 would read as 7.0"),
        ('{"a": 7}\n{"A": 8}', "spelled in two ways"),
        ('{"a": 7}\n{"a": "x"}', "mixes text and numbers"),
        ("\n", "has no rows"),
    ):
        with pytest.raises(BadInput, match=f"a.json.*{cause}"):
            rows("a.json", text)
