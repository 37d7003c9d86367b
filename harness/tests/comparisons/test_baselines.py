"""The nightly's page: each series against its baselines, and where a regression arose."""

import numpy as np
import pytest
from answering_server import invoke
from made_runs import MadeRun

from paceline_bench.comparisons.baselines import series_statuses
from paceline_bench.comparisons.history import read_history

STEADY = np.array([0.02, 0.0201, 0.0199])
BUSY = "The machine was busy."


def write_nights(folder, factors, accepted=0, passed=None, busy=()):
    """`factors` is each night's TPOT of engine a over the usual one. None leaves its row out."""
    for night, factor in enumerate(factors):
        about = {"started": f"2026-03-{10 + night}T02:00:00+00:00", "commit": f"c{night}"}
        made = MadeRun(folder / f"n{night}", **about).timed("steady", count=1)
        if factor:
            made.timed("a", tpots=factor * STEADY, count=1, notes=[BUSY] * (night in busy))
        made.write()
    (folder / "accepted").write_text(f"n{accepted}\n")
    (folder / "passed").write_text(f"n{accepted if passed is None else passed}\n")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factors", "options", "status", "arose"),
    [
        ([1, 1, 1.3, 1.3, 1.3], {}, "regressed", (1, 2)),
        ([1, 1.3, 1, 1.3], {}, "regressed", (2, 3)),  # Mended once, and broken again.
        ([1, 1.05, 1.3], {}, "regressed", (1, 2)),  # A noisy night is not where it arose.
        ([1, 1, 1.3, 1.3], {"busy": [2]}, "regressed", (1, 3)),
        ([1, 0.7, 0.7, 1], {"passed": 2}, "regressed", (2, 3)),  # A gain was lost.
        ([1, 1, None, None], {}, "vanished", (1, 2)),
        ([1, 1.3, 1], {}, "ok", None),
        ([1, 1.3, 1.3], {"accepted": 1}, "ok", None),
        ([1, 1.3], {"busy": [1]}, "cannot tell", None),
        ([None, 1], {}, "no baseline", None),
        ([1, None, None], {"accepted": 1}, "ended", None),
    ],
)
def test_a_series_status_and_the_runs_between_which_it_failed(tmp_path, factors, options, status, arose):
    write_nights(tmp_path, factors, **options)
    found = series_statuses(read_history(tmp_path, 0.03), 0.03)
    assert {each.series.row.engine: (each.status, each.arose) for each in found} == {
        "a": (status, arose),
        "steady": ("ok", None),
    }


def test_the_page_names_the_baseline_and_the_commits_and_may_end_with_the_report(tmp_path):
    write_nights(tmp_path, [1, 1, 1.3, 1.3])
    invoke("history", tmp_path, "--with-report")
    page = (tmp_path / "history.html").read_text()
    for said in ("1 of 2 series regressed", "26.0 ms, against 20.0 ms", "commits c1..c2", "commit c0 (n0)"):
        assert page.index(said) < page.index("Who is fastest")
    invoke("history", tmp_path, "--engine", "steady")
    assert "No series regressed" in (tmp_path / "history.html").read_text()
