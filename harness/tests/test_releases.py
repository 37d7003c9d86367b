"""What earlier releases promised and stored. When a test here fails, mend the code and not releases/."""

import json
import re
import shutil
from pathlib import Path

import pytest
from answering_server import invoke
from public_names import public_names

import paceline_bench
from paceline_bench.accuracy.stored import Generations, read_samples
from paceline_bench.errors import BadInput
from paceline_bench.gates.file import read_gate
from paceline_bench.goal.summary import with_recommendations
from paceline_bench.report.markdown import report_markdown
from paceline_bench.results.rows import Hardware
from paceline_bench.results.summary import summarize

RELEASES = Path(__file__).with_name("releases")
FIRST = RELEASES / "0.1.0"
CHAT = "plain/chat/concurrency=2"
every_release = pytest.mark.parametrize("release", sorted(RELEASES.iterdir()), ids=lambda path: path.name)


def leaves(value, path=()):
    if isinstance(value, dict | list):
        for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(inner, (*path, key))
    else:
        yield path, value


def assert_holds_all_of(now, stored):
    """Keys may be added, and notes reworded. A row's rates were once a mean of its repeats' rates."""
    found = dict(leaves(now))
    for path, value in leaves(stored):
        was_mean_rate = len(path) == 3 and path[0] == "rows" and path[2].endswith(("_throughput", "_goodput"))
        if "notes" not in path and not was_mean_rate:
            assert found[path] == (pytest.approx(value) if isinstance(value, float) else value), path


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FIRST / "run", tmp_path / "copy")


@every_release
def test_no_public_name_has_gone_or_changed(release):
    promised, now = set((release / "names.txt").read_text().splitlines()), set(public_names())
    assert promised - now == set()
    # A new required option or parameter would break a caller too.
    owners = {line: re.split(r"\(| --|:", line)[0] for line in promised | now}
    older = {owners[line] for line in promised}
    assert [line for line in now - promised if line.endswith("required") and owners[line] in older] == []


@every_release
def test_the_records_still_give_every_figure_of_the_summary(release):
    summary = with_recommendations(summarize(release / "run"), release / "run")
    assert_holds_all_of(summary.model_dump(mode="json"), summary_in(release / "run"))


def test_the_suite_has_the_cells_that_it_had():
    said = invoke("check", FIRST / "suite.json").output
    assert "Cells: 6. Servers: 2. Repeats: 3." in said and "--max-model-len 512 --quantization int8" in said
    assert all(f"  {row['id']} ({row['type']})" in said for row in summary_in(FIRST / "run")["rows"])


def test_the_gate_asks_what_it_asked():
    gate = read_gate(FIRST / "gate.yaml")
    assert [(task.name, each.name, each.value) for task in gate.tasks for each in task.metrics] == [
        ("paceline_recall", "exact_match,number", 0.775),
        ("paceline_perplexity", "word_perplexity,none", 20.36),
    ]
    test = gate.test(gate.tasks[0])
    assert (test.limit, test.max_length, test.endpoint) == (40, 2048, "completions")
    assert (gate.rtol, gate.dtype, gate.model_extra) == (0.04, "float32", {})


def test_the_frames_have_their_columns_and_values():
    run, keys = paceline_bench.load(FIRST / "run"), "id case engine test_name valid"
    for frame, count, columns in (
        (run.rows, 6, f"{keys} type model status qps concurrency roofline_share problems notes"),
        (run.requests, 24, f"{keys} repeat due_s sent_s end_s wait_ms ttft_ms tpot_ms max_itl_ms e2el_ms"),
        (run.requests, 24, "input_tokens output_tokens error"),
        (run.samples, 32, f"{keys} task doc_id doc_hash prompt target reply answer score cut prompt_tokens"),
        (run.ratios, 2, "id case metric engine against ratio low high verdict"),
    ):
        assert len(frame) == count and set(columns.split()) <= set(frame)
    rows = run.rows.set_index("id")
    assert rows.loc[CHAT, ["output_throughput", "roofline_share"]].tolist() == pytest.approx(
        [17.5, 0.281], 3e-3
    )
    assert rows.mean_error["int8/fidelity"] == pytest.approx(0.0215, 3e-3)
    assert run.requests.groupby("engine").tpot_ms.median().round(1).to_dict() == {"plain": 73.6, "int8": 38.1}
    assert run.samples.groupby("engine").score.sum().to_dict() == {"plain": 13, "int8": 14}
    # Its three repeats shared one start of each server, which gives no interval.
    assert run.ratios.ratio.round(2).tolist() == [1.79, 1.93] and run.ratios.low.isna().all()
    said = "| recall | plain (float32) | int8 (float32 with int8) | 0 | 1 | 16 | 1 | no clear difference |"
    assert said in report_markdown(run)


def test_the_fidelity_samples_open():
    stored = read_samples(FIRST / "run", "int8/fidelity", Generations)
    assert [each.group for each in stored.generations] == [
        "alone",
        "batched",
        "batched",
        "batched",
        "text",
        "text",
    ]
    assert stored.limits.mean_error == 0.2 and len(stored.generations[0].logprobs) == 8


def test_compare_and_history(copy, tmp_path):
    compared = invoke("compare", FIRST / "run", copy, "--markdown", said := tmp_path / "said.md")
    assert compared.exit_code == 0 and "None of 2 headline metrics that could be judged" in compared.output
    assert "Cannot tell for 4 of 6 headline metrics: disturbed." in compared.output
    assert f"| {CHAT} | Median TPOT (ms) | 73.6 | 73.6 | 1.00×" in said.read_text()
    assert "| 87.5% | 87.5% | 0 gained, 0 lost |" in said.read_text()
    latest = [
        line.split()[-1] for line in invoke("history", tmp_path).output.splitlines() if "release: " in line
    ]
    assert latest == ["17.5", "73.6", "31.4", "38.1", "0.812", "0.875"]


@pytest.mark.slow
def test_resume_runs_only_the_missing_pass_and_reports(copy, monkeypatch):
    monkeypatch.setattr(Hardware, "is_like", lambda *_: True)
    monkeypatch.setattr("paceline_bench.runner.ceilings.record_ceilings", lambda folder: None)
    next(copy.glob("records/plain-chat-*.2.*")).unlink()
    invoke("run", FIRST / "suite.json", "--out", copy, "--resume")  # A busy machine may spoil the new pass.
    (chat, *rest), (was, *before) = summary_in(copy)["rows"], summary_in(FIRST / "run")["rows"]
    assert (chat["id"], chat["completed"], len(chat["repeats"])) == (CHAT, 12, 3)
    assert_holds_all_of(chat["repeats"], was["repeats"][:2])
    assert_holds_all_of([row["repeats"] for row in rest], [row["repeats"] for row in before])
    assert "87.5% (64.0%–96.5%)" in (copy / "report.html").read_text()


@pytest.mark.slow
def test_the_report_gives_the_figures_that_it_gave(copy):
    assert invoke("report", copy, "--csv").exit_code == 0
    for said in ("1.93×", "81.2% (57.0%–93.4%)", "0.0215", "46.327", "≤28.1%"):
        assert said in (copy / "report.md").read_text() and said in (copy / "report.html").read_text()
    assert len((copy / "csv/requests.csv").read_text().splitlines()) == 1 + 24


@pytest.mark.parametrize(
    ("command", "key", "value"),
    [("compare", "output_throughput", -1), ("convert", "completed", None), ("convert", "endpoint", "x")],
)
def test_a_damaged_row_is_named(copy, tmp_path, command, key, value):
    summary = summary_in(copy)
    next(row for row in summary["rows"] if row["id"] == CHAT)[key] = value
    (copy / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(BadInput, match=f"summary.json is damaged: {CHAT}"):
        invoke(command, copy, *([FIRST / "run"] if command == "compare" else ["--out", tmp_path / "out"]))


def test_the_goal_sessions_and_tool_gate_of_the_second_release_open():
    release = RELEASES / "0.2.0"
    said = invoke("check", release / "suite.json").output
    assert all(f"  {row['id']} ({row['type']})" in said for row in summary_in(release / "run")["rows"])
    run = paceline_bench.load(release / "run")
    assert run.rows.cache_hit_rate.dropna().round(3).tolist() == [0.462, 0.462]
    assert "paceline (quantization=null) has the highest output rate: 31.3 tokens/s" in report_markdown(run)
    assert [
        (task.name, each.name, each.value)
        for task in read_gate(release / "gate.yaml").tasks
        for each in task.metrics
    ] == [("paceline_recall", "exact_match,number", 0.775), ("paceline_tool_calls", "stream_match", 1)]
