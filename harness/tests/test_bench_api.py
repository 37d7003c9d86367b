import json
from pathlib import Path

import numpy as np
import pytest
from made_runs import MadeRun

import paceline_bench
from paceline_bench.calibration.rig import rig
from paceline_bench.client.pool import ClientPool

SLOW = (0.04, 0.0402, 0.0398)


@pytest.fixture
def folders(tmp_path):
    old = MadeRun(tmp_path / "old", commit="c1").timed("a").timed("b").timed("gone").scored("a", [1, 0])
    new = MadeRun(tmp_path / "new", commit="c2").timed("a", tpots=SLOW).timed("b").timed("added")
    return old.write(), new.scored("a", [1, 0]).write()


@pytest.mark.slow
def test_run_takes_a_dict_or_a_file_and_returns_what_load_does(tmp_path, monkeypatch, patience):
    monkeypatch.chdir(tmp_path)
    Path("prompts.jsonl").write_text('{"prompt": "a b"}\n')
    workload = {"dataset": "file", "path": Path("prompts.jsonl"), "output_len": 4}
    with rig(ClientPool(), ttft_ms=5, itl_ms=1) as mock:
        suite = {
            "model": "random:tiny",
            "engines": {"mock": {"kind": "openai", "url": mock.running.server.url}},
            "tests": [
                {"name": "t", "type": "serving", "concurrency": np.array([1, 2]), "workload": workload}
            ],
            "goal": {"maximize": "output_throughput"},
        }
        run = paceline_bench.run(suite, out="first")
        Path("my suite.json").write_text(json.dumps(run.summary.run.suite))
        again = paceline_bench.run("my suite.json", settings={"concurrency": 3}, engines="mock")
    assert run.rows.equals(paceline_bench.load("first").rows) and run.rows.completed.tolist() == [1, 1]
    assert run.recommendations.engine.tolist() == ["mock"] and (run.folder / "report.html").exists()
    assert "name" not in suite, "the caller's dict is left as it was"
    assert again.rows.concurrency.tolist() == [3] and again.folder.parent == Path("runs")
    assert again.summary.run.command == "bench run 'my suite.json' --engine mock --set concurrency=3"


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (
            lambda: paceline_bench.run({"engines": {"a": {"kind": "vllm"}}, "tets": []}),
            "did you mean 'tests'",
        ),
        (lambda: paceline_bench.run({"tests": {1}}), "plain JSON values: it holds a set"),
        (lambda: paceline_bench.load([]), "no folder"),
        (lambda: paceline_bench.load(["nowhere"]), "nowhere is not a run's folder"),
        (lambda: paceline_bench.compare("a", "b", threshold=3), "such as 0.03 for 3%"),
    ],
)
def test_bad_input_is_a_value_error_that_names_its_cause(call, said):
    with pytest.raises(ValueError, match=said):
        call()


def test_load_joins_several_runs(folders, tmp_path):
    runs = paceline_bench.load(iter(folders))
    tpots = runs.rows.query("id == 'a/chat'").set_index(["run", "commit"]).median_tpot_ms
    assert tpots.to_dict() == pytest.approx({("old", "c1"): 20, ("new", "c2"): 40})
    assert runs.requests.groupby("run").size().to_dict() == {"old": 72, "new": 72} and len(runs.samples) == 4
    assert runs[0] is runs["old"] and "c2" in runs._repr_html_() and runs.recommendations.empty
    namesake = MadeRun(tmp_path / "elsewhere" / "old").timed("a").write()
    assert paceline_bench.load([folders[0], namesake]).rows.run.nunique() == 2
    with pytest.raises(ValueError, match="given twice"):
        paceline_bench.load([folders[0], runs[0]])


def test_compare_gives_the_verdicts_of_the_command(folders):
    changes = paceline_bench.compare(paceline_bench.load(folders[0]), str(folders[1])).set_index("id")
    assert changes[["verdict", "regression"]].apply(tuple, axis=1).to_dict() == {
        "a/chat": ("slower", True),
        "b/chat": ("no clear difference", False),
        "a/quiz": ("no clear difference", False),
        "gone/chat": ("vanished", True),
        "added/chat": ("not compared", False),
    }
    slower = changes.loc["a/chat"]
    assert slower[["old", "new", "change", "ratio"]].tolist() == pytest.approx([20, 40, 1, 0.5])
    assert slower.low < 0.5 < slower.high
    assert not paceline_bench.compare(*folders, engine="b").regression.any()


def test_a_run_may_be_named_by_its_summary_but_by_no_other_file(folders):
    assert paceline_bench.load(folders[0] / "summary.json").folder == folders[0]
    with pytest.raises(ValueError, match="is a file, not a run's folder"):
        paceline_bench.load(folders[0] / "run.json")
