"""When a ratio and a verdict may be given, through `bench compare`, `bench history` and the frames."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from answering_server import invoke
from made_runs import MadeRun

import paceline_bench
from paceline_bench.errors import BadInput
from paceline_bench.results.records import read_record, write_record
from paceline_bench.results.rows import Hardware

RESULTS = Path(__file__).parents[3] / "results"
STEADY = np.array([0.02, 0.0201, 0.0199])
BUSY = "The machine was busy: other programs used about 1 of its cores."


def with_servers(made, **facts_by_engine):
    """Write the run, with these `ServerFacts` for each engine. `{repeat}` in a log's name is filled in."""
    for path in made.folder.glob("records/*"):
        record = read_record(path)
        facts = dict(facts_by_engine.get(record.info.cell.engine, {}))
        facts["log"] = facts.get("log", "{repeat}.log").format(repeat=record.info.repeat)
        record.info.server = record.info.server.model_copy(update=facts)
        write_record(made.folder, record)
    return made.write()


def compare(old, new, *options):
    """Return the exit status of `bench compare`, and its Markdown."""
    page = new.parent / "compared.md"
    return invoke("compare", old, new, *options, "--markdown", page).exit_code, page.read_text()


def edit_rows(folder, change):
    summary = json.loads((folder / "summary.json").read_text())
    for row in summary["rows"]:
        change(row)
    (folder / "summary.json").write_text(json.dumps(summary))


def test_one_start_of_each_engine_gives_no_interval_in_a_stored_run():
    ratios = paceline_bench.load(RESULTS / "cpu-peers").ratios
    assert ratios.low.isna().all() and set(ratios.query("ratio < 2").verdict) == {"cannot tell"}


@pytest.mark.parametrize(("log", "status", "verdict"), [("one", 0, "cannot tell"), ("{repeat}", 1, "slower")])
def test_only_separate_starts_are_separate_samples(tmp_path, log, status, verdict):
    old, new = (
        with_servers(MadeRun(tmp_path / str(factor)).timed("a", tpots=factor * STEADY), a={"log": log})
        for factor in (1, 1.2)
    )
    found, said = compare(old, new)
    assert found == status and f"| {verdict}" in said


@pytest.mark.slow
def test_repeats_restart_their_server_by_default(unruly, run_rows):
    (row,) = run_rows({"a": unruly()}, repeats=2)
    assert unruly.starts() == 2 and [repeat["start"] for repeat in row.repeats] == [0, 1]


@pytest.mark.parametrize(
    ("busy", "factor", "status", "verdict"),
    [
        ("new", 1.5, 0, "cannot tell"),
        ("new", 10, 0, "cannot tell"),
        ("old", 0.7, 0, "cannot tell"),
        ("old", 10, 1, "slower: REGRESSION"),
    ],
)
def test_a_disturbed_run_cannot_tell_unless_the_other_is_far_slower(tmp_path, busy, factor, status, verdict):
    old, new = (
        MadeRun(tmp_path / name).timed("a", tpots=tpots, notes=[BUSY] * (name == busy)).write()
        for name, tpots in (("old", STEADY), ("new", factor * STEADY))
    )
    found, said = compare(old, new)
    assert found == status and f"| {verdict} |" in said and "run was disturbed" in said


@pytest.mark.parametrize("tpots", [[0.2], [0.1, 0.4]], ids=["one repeat", "too scattered for a test"])
def test_a_change_far_past_any_noise_fails_without_an_interval(tmp_path, tpots):
    old = MadeRun(tmp_path / "old", len(tpots)).timed("a").write()
    new = MadeRun(tmp_path / "new", len(tpots)).timed("a", tpots=tpots).write()
    assert compare(old, new)[0] == 1
    assert compare(new, old)[0] == 0


@pytest.mark.parametrize("how", ["missing", "skipped", "without its headline"])
def test_a_row_that_vanished_fails(tmp_path, how):
    old = MadeRun(tmp_path / "old").timed("a").timed("b", "other").write()
    made = MadeRun(tmp_path / "new").timed("a")
    new = (made if how == "missing" else made.timed("b", "other")).write()
    change = {"status": "skipped", "valid": False} if how == "skipped" else {"median_tpot_ms": None}
    edit_rows(new, lambda row: row.update(change if row["engine"] == "b" else {}))
    status, said = compare(old, new)
    assert status == 1 and "vanished: 1, such as b/other" in said
    assert compare(old, new, "--engine", "b")[0] == 1
    assert [compare(old, new, *only)[0] for only in (["--engine", "a"], ["--select", "^chat$"])] == [0, 0]
    assert compare(new, old)[0] == 0


@pytest.mark.parametrize(
    ("test", "suite", "said"),
    [
        ({"workload": {"json_schema": {"type": "object"}}}, {}, "json_schema"),
        ({"sampling": {"top_p": 0.9}}, {}, "sampling"),
        ({"workload": {"fresh": False}}, {}, "fresh False against True"),
        ({}, {"seed": 1}, "seed 1 against 0"),
    ],
)
def test_an_added_setting_is_other_work_and_gets_no_ratio(tmp_path, test, suite, said):
    def made(name, test, suite, tpots):
        tests = [{"name": "chat", "type": "serving"} | test]
        return (
            MadeRun(tmp_path / name, suite={"seed": 0, "tests": tests} | suite)
            .timed("a", tpots=tpots)
            .write()
        )

    status, page = compare(made("old", {}, {}, STEADY), made("new", test, suite, 10 * STEADY))
    assert (
        status == 0 and "| cannot tell |" in page and f"Not like for like: {said}" in page and "×" not in page
    )


def test_a_setting_that_is_no_work_or_only_spells_out_a_default_is_still_judged(tmp_path):
    test = {"name": "chat", "type": "serving"}
    later = test | {"timeout_s": 5, "burstiness": 1.0, "workload": {"fresh": True, "range_ratio": 0}}
    old = MadeRun(tmp_path / "old", suite={"tests": [test]}).timed("a").write()
    new = MadeRun(tmp_path / "new", suite={"tests": [later]}).timed("a", tpots=1.2 * STEADY).write()
    assert compare(old, new)[0] == 1


def test_an_edited_data_file_is_other_work(tmp_path):
    old = MadeRun(tmp_path / "old", data_digests={"chat": "aa"}).timed("a").write()
    new = MadeRun(tmp_path / "new", data_digests={"chat": "bb"}).timed("a", tpots=2 * STEADY).write()
    status, said = compare(old, new)
    assert status == 0 and "Not like for like: data bb against aa" in said


def test_an_engine_that_did_less_work_is_left_out_of_the_ranking(tmp_path):
    made = MadeRun(tmp_path).timed("a").timed("b", tpots=2 * STEADY).timed("lazy", tpots=STEADY / 2, output=6)
    ratios = paceline_bench.load(made.write()).ratios
    assert list(zip(ratios.engine, ratios.against, strict=True)) == [("a", "b")]
    invoke("report", tmp_path)
    assert (
        "| lazy | chat | not like for like: 6 output tokens a request" in (tmp_path / "report.md").read_text()
    )


def test_a_server_that_had_the_fresh_prompts_cached_gets_no_ratio(tmp_path):
    cached = "The prompts were meant to be new, but the server had 99% of their tokens cached."
    made = MadeRun(tmp_path).timed("a", notes=[cached]).timed("b", tpots=2 * STEADY)
    assert paceline_bench.load(made.write()).ratios.empty


def test_a_small_difference_in_length_cannot_make_a_verdict(tmp_path):
    old = MadeRun(tmp_path / "old").timed("a", headline="median_e2el_ms", output=100).write()
    new = MadeRun(tmp_path / "new").timed("a", headline="median_e2el_ms", output=105).write()
    status, said = compare(old, new)
    assert status == 0 and "no clear difference" in said


@pytest.mark.parametrize("flags", [["--quantization", "fp8"], []], ids=["on purpose", "by accident"])
def test_another_precision_stands_in_the_label_or_gets_no_ratio(tmp_path, flags):
    folder = with_servers(
        MadeRun(tmp_path).timed("a").timed("b", tpots=2 * STEADY),
        a={"dtype": "bfloat16", "quantization": "fp8", "command": ["serve", *flags]},
        b={"dtype": "bf16"},
    )
    invoke("report", folder)
    said = (folder / "report.md").read_text()
    assert len(paceline_bench.load(folder).ratios) == bool(flags)
    if flags:
        assert "| a (bfloat16 with fp8): 20.0 | b (bfloat16): 40.0 | 2.00×" in said
        assert "a (bfloat16 with fp8) has 2.00× the speed of b (bfloat16)" in said
    else:
        assert "bfloat16 with fp8 against bfloat16, which the suite did not ask for" in said


@pytest.mark.parametrize(
    ("other", "has_ratio"),
    [({"dtype": "q8_0"}, True), ({"dtype": "bfloat16", "quantization": "gguf"}, False)],
)
def test_one_gguf_file_is_one_precision_however_servers_name_it(tmp_path, other, has_ratio):
    notes = ["It loaded weights of its own: model.gguf."]
    made = MadeRun(tmp_path).timed("a", notes=notes).timed("b", notes=notes)
    folder = with_servers(made, a={"dtype": "float32", "quantization": "gguf"}, b=other)
    assert len(paceline_bench.load(folder).ratios) == has_ratio


def test_ratios_are_drawn_against_the_baseline_that_the_suite_names(tmp_path):
    made = MadeRun(tmp_path, suite={"baseline": "middle"})
    for engine, factor, right in (("fast", 1, 9), ("middle", 2, 8), ("slow", 4, 7)):
        made.timed(engine, tpots=factor * STEADY).scored(engine, [1] * right + [0] * (9 - right))
    run = paceline_bench.load(made.write())
    assert run.ratios[["engine", "against", "verdict"]].values.tolist() == [
        ["fast", "middle", "faster"],
        ["slow", "middle", "slower"],
    ]
    assert run.ratios.ratio.tolist() == pytest.approx([2, 0.5])
    assert paceline_bench.plots.speedups(run).get_suptitle() == "Speed over middle"
    invoke("report", tmp_path)
    said = (tmp_path / "report.md").read_text()
    assert "0.50× the speed of middle" in said and "| quiz | slow | middle | 0 | 1 |" in said


def test_a_baseline_must_be_an_engine_of_the_suite(write_suite):
    with pytest.raises(BadInput, match="baseline 'vlm' is no engine; did you mean 'vllm'"):
        invoke("check", write_suite({"vllm": {"kind": "vllm"}}, baseline="vlm"))


def steps_in(folder):
    return [
        line
        for line in invoke("history", folder).output.splitlines()
        if " worse" in line or " better" in line
    ]


def test_history_has_one_series_for_each_machine(tmp_path):
    for night in range(12):
        cores = (2, 8)[night % 2]
        about = {"started": f"2026-03-{night + 10}T02:00:00+00:00", "hardware": Hardware(cores=cores)}
        tpots = STEADY * 8 / cores * (1.3 if night >= 8 else 1)
        MadeRun(tmp_path / str(night), **about).timed("a", tpots=tpots, count=1).write()
    steps = steps_in(tmp_path)
    assert len(steps) == 2 and all("+30.0%" in step for step in steps)


@pytest.mark.parametrize("last", [{"notes": [BUSY]}, {"output": 50}], ids=["disturbed", "other work"])
def test_history_draws_no_step_to_a_run_that_cannot_be_compared(tmp_path, last):
    for night, (factor, shape) in enumerate([(1, {}), (1, {}), (2, last)]):
        made = MadeRun(tmp_path / str(night), started=f"2026-03-1{night}T02:00:00+00:00")
        made.timed("a", tpots=factor * STEADY, count=1, **shape).write()
    assert steps_in(tmp_path) == []


def test_history_counts_a_copied_run_once(tmp_path):
    shutil.copytree(MadeRun(tmp_path / "run").timed("a").write(), tmp_path / "run (1)")
    invoke("history", tmp_path)
    assert "1 runs" in (tmp_path / "history.html").read_text()


def test_a_summary_with_keys_missing_gives_a_report_or_a_message(tmp_path):
    folder = MadeRun(tmp_path / "run").scored("a", [1, 0]).failed_fidelity("a").write()
    (folder / "run.json").unlink()
    edit_rows(folder, lambda row: [row.pop(key, None) for key in ("task", "questions", "held_to")])
    assert invoke("report", folder).exit_code == 0
    whole = (folder / "summary.json").read_text()
    for change in ({"scores": None}, {"score": None}):
        (folder / "summary.json").write_text(whole)
        edit_rows(folder, lambda row, change=change: row.update(change if "score" in row else {}))
        for words in (["report", folder], ["compare", folder, folder], ["history", tmp_path]):
            with pytest.raises(BadInput, match=r"summary\.json is damaged: rows\.0: .*a score needs"):
                invoke(*words)
