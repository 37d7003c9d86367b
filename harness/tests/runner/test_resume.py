"""What `--resume` refuses, and what it keeps."""

import pytest
from wire_server import at_once

from paceline_bench.errors import BadInput
from paceline_bench.results.records import Record, read_records, record_path
from paceline_bench.results.remarks import Remark
from paceline_bench.runner.cells import expand
from paceline_bench.runner.measure import empty_pass, failed
from paceline_bench.runner.resume import CaseReruns, PassResult
from paceline_bench.runner.run import run_suite
from paceline_bench.suite_reader import read_suite


@pytest.fixture
def prompts(tmp_path):
    (path := tmp_path / "prompts.csv").write_text("prompt,max_tokens\nfirst words,4\n")
    return path


def reading(path):
    return {"workload": {"dataset": "file", "path": str(path)}}


def test_another_suite_is_refused(wire, write_suite, tmp_path):
    suite = read_suite(write_suite({"a": wire()}))
    run_suite(suite, tmp_path)
    with pytest.raises(BadInput, match="differs in seed"):
        run_suite(suite.model_copy(update={"seed": 1}), tmp_path, resume=True)


def test_an_edited_prompt_file_is_refused_until_it_is_restored(wire, write_suite, prompts, tmp_path):
    second, out, original = wire(), tmp_path / "out", prompts.read_text()
    suite = read_suite(write_suite({"a": wire(), "b": second}, reading(prompts)))
    run_suite(suite, out)
    record_path(out, "b/test", 0).unlink()
    prompts.write_text(original.replace("first", "other"))
    with pytest.raises(BadInput, match=r"prompts\.csv has changed since the run began"):
        run_suite(suite, out, resume=True)
    assert len(second.timed) == 1
    prompts.write_text(original)
    assert [row.valid for row in run_suite(suite, out, resume=True).rows] == [True, True]


def test_a_prompt_file_that_is_edited_during_a_run_ends_it(wire, write_suite, prompts, tmp_path):
    async def edits_the_file(asked):
        prompts.write_text("prompt,max_tokens\nother words,4\n")
        await at_once(asked)

    suite = read_suite(write_suite({"a": wire(), "b": wire(probes=edits_the_file)}, reading(prompts)))
    with pytest.raises(BadInput, match=r"prompts\.csv has changed since the run began"):
        run_suite(suite, tmp_path / "out")
    assert [record.info.cell.id for record in read_records(tmp_path / "out")] == ["a/test"]


def test_a_replayed_trace_is_not_resumed_at_another_rate(wire, write_suite, tmp_path):
    (trace := tmp_path / "trace.jsonl").write_text(
        '{"timestamp": 0, "input_length": 16, "output_length": 4, "hash_ids": [1]}'
    )
    engines, test = {"a": wire()}, {"workload": {"dataset": "mooncake", "path": str(trace)}}
    summary = run_suite(read_suite(write_suite(engines, test, name="same")), tmp_path / "out")
    assert summary.run.suite["tests"][0]["qps"] == "trace"
    with pytest.raises(BadInput, match='qps "trace" needs a dataset with times'):
        read_suite(write_suite(engines, {"qps": "trace"}))
    with pytest.raises(BadInput, match="burstiness needs a rate"):
        read_suite(write_suite(engines, test | {"burstiness": 0.5}))
    with pytest.raises(BadInput, match='speedup needs qps "trace"'):
        read_suite(write_suite(engines, {"qps": 2, "workload": test["workload"] | {"speedup": 2}}))
    all_at_once = read_suite(write_suite(engines, test | {"qps": "inf"}, name="same"))
    with pytest.raises(BadInput, match="differs in tests"):
        run_suite(all_at_once, tmp_path / "out", resume=True)


def test_a_pass_that_resumed_with_other_code_says_so(wire, write_suite, tmp_path, monkeypatch):
    suite, out = read_suite(write_suite({"a": wire()}, {"name": "x"}, {"name": "y"})), tmp_path / "out"
    monkeypatch.setenv("BENCH_COMMIT", "first")
    run_suite(suite, out)
    record_path(out, "a/y", 0).unlink()
    monkeypatch.setenv("BENCH_COMMIT", "second")
    note = "Measured with other code than run.json names: commit second."
    assert [row.notes for row in run_suite(suite, out, resume=True).rows] == [[], [note]]


@pytest.mark.parametrize(
    ("finished", "failing", "stored"),
    [
        ("", "", ["a", "b", "c"]),
        ("b", "", ["", "", "bac"]),
        ("b", "c", ["", "", "bac"]),
        ("b", "bc", ["", "", "c"]),
    ],
    ids=["nothing to lose", "all finish", "the finished one finishes again", "the node is lost"],
)
def test_a_case_replaces_its_finished_passes_only_when_whole(write_suite, finished, failing, stored):
    cells = expand(read_suite(write_suite({name: {"kind": "paceline"} for name in "abc"})))
    reruns = CaseReruns([[(cell, 0)] for cell in cells], {(f"{name}/test", 0) for name in finished})

    def engines_stored_after(cell):
        lost = Remark.of("node_lost", "Lost.")
        record = failed(cell, 0, lost) if cell.info.engine in failing else Record(empty_pass(cell, 0))
        return "".join(result.record.info.cell.engine for result in reruns.add(PassResult(record, {})))

    assert [engines_stored_after(cell) for ((cell, _),) in reruns.starts] == stored
