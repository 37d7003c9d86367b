"""`bench convert`: vLLM's result files, read and written."""

import json

import pytest
from answering_server import invoke
from made_runs import MadeRun

from paceline_bench.comparisons.regression import check_regression
from paceline_bench.errors import BadInput
from paceline_bench.report.findings import timings_table
from paceline_bench.report.markdown import report_markdown
from paceline_bench.report.run import Run
from paceline_bench.results.rows import read_summary
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import read_suite
from paceline_bench.vllm_compat.result_files import export, read_results


def test_vllms_results_are_read_and_written_back(public_data, tmp_path):
    folder = public_data / "vllm-results"
    assert invoke("convert", folder, "--out", tmp_path / "run").exit_code == 0
    rows = read_summary(tmp_path / "run").rows
    assert [row.timed for row in rows] == ["in_process", "http", "http", "in_process"]
    assert invoke("convert", tmp_path / "run", "--out", tmp_path / "again").exit_code == 0
    for path in folder.iterdir():
        theirs = json.loads(path.read_text())
        ours = json.loads(next((tmp_path / "again").glob(f"{path.stem}*.json")).read_text())
        kept = theirs.keys() - {"date", "timestamp", "burstiness", "request_goodput:"}
        assert {key: ours[key] for key in kept} == {key: theirs[key] for key in kept}


def test_a_trace_and_a_ramp_come_back_from_vllms_files_as_the_same_rows(wire, write_suite, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(
        '{"timestamp": 0, "input_length": 16, "output_length": 4, "hash_ids": [1]}'
    )
    ramp = {"name": "up", "ramp": {"start_qps": 50, "end_qps": 90}}
    replay = {"name": "day", "workload": {"dataset": "mooncake", "path": str(trace)}}
    summary = run_suite(read_suite(write_suite({"vllm": wire()}, ramp, replay)), tmp_path / "run")
    for row in summary.rows:
        row.valid = True  # On a busy machine the client may be late.
    files = export(summary, tmp_path / "files")
    assert [path.name.split("_")[2] for path in files] == ["ramp", "trace"]
    assert json.loads(files[0].read_text())["ramp_up_end_rps"] == 90
    back = read_results(files, "vllm", "m")
    assert [(row.id, row.headline) for row in back.rows] == [(row.id, row.headline) for row in summary.rows]


RESULT = {
    "date": "20260701-120000",
    "model_id": "m",
    "num_prompts": 10,
    "request_rate": 4.0,
    "burstiness": 0.5,
    "duration": 2.5,
    "completed": 10,
    "request_throughput": 4.0,
    "output_throughput": 400.0,
    "median_ttft_ms": 20.0,
    "median_tpot_ms": 5.0,
    "spec_decode_acceptance_rate": 61.5,
}
THROUGHPUT_RESULT = {
    "elapsed_time": 2.5,
    "num_requests": 10,
    "total_num_tokens": 6500,
    "requests_per_second": 4.0,
    "tokens_per_second": 2600.0,
}


def converted(tmp_path, *results):
    """Return the rows of a file of these results, and the results that they convert back to."""
    (tmp_path / "serving.json").write_text("\n".join(map(json.dumps, results)))
    assert invoke("convert", tmp_path / "serving.json", "--out", tmp_path / "run").exit_code == 0
    assert invoke("convert", tmp_path / "run", "--out", tmp_path / "back").exit_code == 0
    back = [json.loads(path.read_text()) for path in (tmp_path / "back").glob("*.json")]
    return read_summary(tmp_path / "run").rows, back


def test_appended_results_with_a_repeated_rate_all_load(tmp_path):
    results = [
        RESULT,
        RESULT | {"median_ttft_ms": 21.0},
        RESULT | {"request_rate": 8.0, "median_ttft_ms": 22.0},
    ]
    rows, back = converted(tmp_path, *results)
    assert [row.case for row in rows] == ["serving/qps=4", "serving/qps=4,result=2", "serving/qps=8"]
    back.sort(key=lambda result: result["median_ttft_ms"])
    assert [{key: each[key] for key in RESULT} for each in back] == results


@pytest.mark.parametrize(
    ("changes", "completed", "valid"),
    [
        ({}, 10, True),
        ({"request_throughput": 3.2}, 8, False),
        ({"failed": 3}, 7, False),
        ({"request_throughput": None}, None, True),
    ],
)
def test_a_result_without_completed_loads(tmp_path, changes, completed, valid):
    result = {key: value for key, value in (RESULT | changes).items() if key != "completed" and value}
    (row,), _ = converted(tmp_path, result)
    assert (row.metrics.get("completed"), row.valid, row.metrics["median_ttft_ms"]) == (completed, valid, 20)


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        (RESULT | {"total_input_tokens": 5500, "total_output_tokens": 1000}, "550 / 100"),
        (THROUGHPUT_RESULT, None),
    ],
)
def test_a_report_gives_mean_lengths_only_if_the_result_does(tmp_path, result, shown):
    converted(tmp_path, result)
    table = timings_table(Run.open(tmp_path / "run"))
    assert dict(zip(table.headers, table.lines[0], strict=True)).get("Tokens in / out") == shown


@pytest.mark.parametrize(
    ("result", "key", "said"),
    [
        (
            RESULT | {"total_input_tokens": 5500},
            "total_input_tokens",
            "55 prompt tokens a request against 550",
        ),
        (
            RESULT | {"total_output_tokens": 1000},
            "total_output_tokens",
            "10 output tokens a request against 100",
        ),
        (THROUGHPUT_RESULT, "total_num_tokens", "65 prompt and output tokens a request against 650"),
    ],
)
def test_results_with_other_lengths_get_no_ratio(tmp_path, result, key, said):
    for name, each in (("old", result), ("new", result | {key: result[key] // 10})):
        (tmp_path / name).mkdir()
        converted(tmp_path / name, each)
    found = check_regression(tmp_path / "old" / "run", tmp_path / "new" / "run", 0.03).comparisons[0]
    assert found.ratio is None and said in found.obstacle.text


def test_a_result_with_no_output_is_ranked_by_its_requests(tmp_path):
    (row,), _ = converted(tmp_path, RESULT | {"backend": "openai-embeddings", "request_rate": "inf"})
    assert row.headline == ["request_throughput"]


def test_a_converted_run_keeps_its_notes_and_claims_no_machine(tmp_path):
    (row,), (back,) = converted(tmp_path, RESULT | {"notes": ["The machine was busy with other programs."]})
    assert row.remarks[0].code == "machine_busy" and back["notes"] == row.notes
    assert json.loads(next((tmp_path / "back").glob("*.commands")).read_text())["row"] == row.id
    said = report_markdown(Run.open(tmp_path / "run"))
    assert "0 cores" not in said and "To repeat" not in said


@pytest.mark.parametrize(
    ("result", "why"),
    [
        ({"request_rate": 4}, "'duration' is missing"),
        ([RESULT], "it should be one JSON object"),
        (RESULT | {"median_ttft_ms": "20,5"}, "median_ttft_ms should be a number"),
    ],
)
def test_other_json_is_no_result(tmp_path, result, why):
    with pytest.raises(BadInput, match=f"is not a result of `vllm bench`: {why}"):
        converted(tmp_path, result)
    assert not (tmp_path / "run").exists()


def test_an_engine_that_failed_the_fidelity_test_is_not_exported(tmp_path):
    folder = MadeRun(tmp_path / "run").timed("sound").timed("wrong").failed_fidelity("wrong").write()
    assert invoke("convert", folder, "--out", tmp_path / "files").exit_code == 0
    (file,) = (tmp_path / "files").glob("*.json")
    assert json.loads(file.read_text())["label"] == "sound"


def test_convert_replaces_no_file(tmp_path):
    converted(tmp_path, RESULT, RESULT | {"request_rate": 8.0})
    *others, last = sorted((tmp_path / "back").iterdir())
    last.write_text("measured by vLLM itself")
    for path in others:
        path.unlink()
    with pytest.raises(BadInput, match="already exists"):
        invoke("convert", tmp_path / "run", "--out", tmp_path / "back")
    assert [path.read_text() for path in (tmp_path / "back").iterdir()] == ["measured by vLLM itself"]


def test_results_of_two_days_share_their_row(tmp_path):
    paths = [tmp_path / f"openai-infqps-m-2026070{day}-120000.json" for day in (1, 2)]
    for path in paths:
        path.write_text(json.dumps(RESULT))
    assert {read_results([path], "vllm", "m").rows[0].test_name for path in paths} == {"openai-infqps-m"}
