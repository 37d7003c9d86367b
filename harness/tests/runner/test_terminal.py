"""What `bench` prints fits 100 columns, and holds the figures that were asked about."""

import numpy as np
import pytest
from answering_server import invoke
from made_runs import MadeRun
from rich.cells import cell_len

import paceline_bench
from paceline_bench.results.validity import note_unequal_work
from paceline_bench.runner.terminal import print_rows


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["paceline", "e" * 150, "引擎" * 30], ids=["short", "long", "wide"])
def test_compare_and_history_fit_100_columns_and_cut_no_figure(tmp_path, engine):
    for night in range(7):
        tpots = np.array([20, 20.1, 19.9]) * (1.5 if night > 3 else 1)
        made = MadeRun(tmp_path / str(night), started=f"2026-03-0{night + 1}", commit=str(night) * 40)
        made.timed(engine, "chat/concurrency=32", tpots=tpots, notes=["A long note. " * 20]).write()
    compared = invoke("compare", tmp_path / "0", tmp_path / "6", "--all").output
    history = invoke("history", tmp_path).output
    assert max(map(cell_len, (compared + history).splitlines())) <= 100
    assert {"20,000", "30,000", "0.67×", "REGRESSION", "note."} <= set(compared.split())
    assert {"20,000", "30,000", "+50.0%", "worse"} <= set(history.split())


def test_the_table_has_the_goals_metric_and_those_of_sessions(tmp_path, capsys):
    measured = {"peak_memory_mib": 777, "median_session_ms": 4321, "cache_hit_rate": 0.5}
    run = paceline_bench.load(MadeRun(tmp_path).timed("a", measured=measured).write())
    print_rows(run.summary.rows, ["peak_memory_mib"])
    printed = capsys.readouterr().out
    assert {"777", "4,321", "50.0%"} <= set(printed.split()) and "Peak memory" in printed


def test_differing_precisions_take_one_note(tmp_path, capsys):
    rows = paceline_bench.load(MadeRun(tmp_path).timed("a").timed("b").timed("c").write()).summary.rows
    for row, dtype in zip(rows, ("float16", "float16", "q8_0"), strict=True):
        row.server.dtype = dtype
    note_unequal_work(rows)
    print_rows(rows)
    notes = [line for line in capsys.readouterr().out.splitlines() if line.startswith("note")]
    assert notes == ["note: The precisions differ: float16 on a, b; q8_0 on c."]


def test_compare_does_not_say_that_nothing_regressed_when_it_cannot_tell(tmp_path):
    for name, tpot in (("old", 0.02), ("new", 0.03)):
        MadeRun(tmp_path / name, repeats=1).timed("a", tpots=[tpot]).write()
    said = invoke("compare", tmp_path / "old", tmp_path / "new").output
    assert "Cannot tell for 1 of 1 headline metrics" in said and "None of" not in said
