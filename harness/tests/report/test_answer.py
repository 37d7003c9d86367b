"""What a recommendation says, for each of its verdicts."""

import pytest
from goal_runs import CHAT, FormulaRun, goal_suite

from paceline_bench.report import write_reports
from paceline_bench.report.answer import answers

LATE = {"tpot": 0.001, "ttft": 0.25}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("speeds", "top", "said"),
    [
        (
            {"a": [0.02, 0.03], "b": [0.04, LATE], "c": [LATE, LATE]},
            {},
            [
                "Deploy a (x=0)",
                "3 of the 6 settings meet the SLO. Of those,",
                "this one has the highest output rate: 147 tokens/s.",
                "Lead: 33% higher than the runner-up, a (x=1). The lead is clear",
                "Met by 100% of 60 requests, in 3 repeats: p95 TTFT 100 ms.",
                "b: Its best setting that qualifies (x=0) has 88.0 tokens/s, behind the winner. One",
                "c: It reaches 169 tokens/s, but all 2 settings missed the SLO on TTFT (at best 250 ms).",
            ],
        ),
        ({"a": [0.02], "b": [0.03]}, {"repeats": 1}, ["Probably deploy a", "was started only once"]),
        ({"a": [0.02], "b": [0.0201]}, {}, ["A tie: deploy a or b", "Too close to call: b (x=0), 146"]),
        ({"a": [0.02, 0.0201]}, {}, ["Deploy a: 2 of its settings tie"]),
        ({"a": [0.02, LATE]}, {}, ["only one of 2 settings", "Other a settings: One setting reaches 169"]),
        (
            {"a": [LATE], "b": [{"tpot": 0.01, "failed": 20}]},
            {},
            [
                "None of the settings qualifies",
                "1 setting missed the SLO on TTFT and 1 gave an invalid result.",
            ],
        ),
        ({"a": [LATE], "b": [{"tpot": 0.05, "ttft": 0.21}]}, {}, ["Closest: b (x=0). p95 TTFT is 210 ms"]),
        (
            {"a": [0.02, 0.03], "b": [0.04, LATE]},
            {"goal": {"minimize": "median_tpot_ms", "max_trials": 4}},
            ["lowest median TPOT: 20.0 ms", "33% lower than the runner-up", "It tried 4 of 4 settings."],
        ),
    ],
    ids=[
        "clear",
        "untested",
        "tie",
        "tie within an engine",
        "only",
        "none",
        "closest",
        "a search that minimises",
    ],
)
def test_the_answer_says(tmp_path, speeds, top, said):
    def speed(cell):
        timing = speeds[cell.engine[0]][cell.swept["x"]]
        return timing if isinstance(timing, dict) else {"tpot": timing}

    suite = goal_suite({name: {"x": list(range(len(own)))} for name, own in speeds.items()}, CHAT, **top)
    (answer,) = answers(FormulaRun(tmp_path, suite, speed, noise=1e-5).run())
    whole = "\n".join([answer.full_headline, answer.reason, *(": ".join(point) for point in answer.points)])
    assert [words for words in said if words not in whole] == [], whole
    assert answer.headline in write_reports(tmp_path).read_text()


def test_the_page_writes_the_winners_values_as_a_suite_does(tmp_path):
    suite = goal_suite({"a": {"quantization": [None]}}, CHAT, repeats=1)
    FormulaRun(tmp_path, suite, lambda cell: {"tpot": 0.01}).run()
    assert "quantization = <b>null</b>" in write_reports(tmp_path).read_text()
