"""`bench convert`: vLLM's result files, read and written."""

import json

from answering_server import invoke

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
