"""Adds the recommendations to a run's summary."""

from pathlib import Path

from paceline_bench.goal.axes import setting_key
from paceline_bench.goal.candidates import figure_over_lengths
from paceline_bench.goal.recommend import recommend
from paceline_bench.results.headlines import value_of
from paceline_bench.results.metrics import cell_metrics
from paceline_bench.results.recommendation import Recommendation, SearchSummary
from paceline_bench.results.records import read_record, record_path
from paceline_bench.results.remarks import Remark
from paceline_bench.results.rows import Manifest, Summary, read_manifest
from paceline_bench.results.summary import trial_repeat
from paceline_bench.suite.goal import Goal
from paceline_bench.suite.validation import validate


def with_recommendations(summary: Summary, folder: Path) -> Summary:
    """Return the summary with the answer to its suite's goal, or as it is if there is no goal."""
    if not (stored := summary.run.suite.get("goal")):
        return summary
    goal = validate(Goal, stored, f"{folder / 'run.json'}: goal")
    answers = recommend(summary, goal)
    if goal.searches:
        manifest = read_manifest(folder)
        for answer in answers:
            answer.search = _search(answer, manifest, folder)
            _allow_for_untried_servers(answer, manifest, summary)
    return summary.model_copy(update={"recommendations": answers})


def _allow_for_untried_servers(answer: Recommendation, manifest: Manifest, summary: Summary) -> None:
    planned, tried = (
        {(cell.engine, cell.model) for cell in cells if cell.test_name == answer.test_name}
        for cells in (manifest.cells, summary.rows)
    )
    if answer.verdict == "only" and planned - tried:
        text = "The search found no rival, but left servers untried. Raise `budget_s` or `max_trials`."
        answer.verdict = "untested"
        answer.caveats.insert(0, Remark.of("servers_untried", text))


def _search(answer: Recommendation, manifest: Manifest, folder: Path) -> SearchSummary:
    suite = manifest.run.suite
    cells = [cell for cell in manifest.cells if cell.test_name == answer.test_name]
    trials = {cell.id: record_path(folder, cell.id, trial_repeat(suite["repeats"])) for cell in cells}
    search = SearchSummary(
        trials=len({setting_key(cell) for cell in cells if trials[cell.id].exists()}),
        settings=len(set(map(setting_key, cells))),
    )
    if answer.engine and all(trials[id].exists() for id in answer.settings[0].rows):
        passes = (read_record(trials[id]) for id in answer.settings[0].rows)
        values = [value_of(cell_metrics([each], suite["percentiles"]), answer.metric) or 0 for each in passes]
        search.trial_value = figure_over_lengths(values) or None
    return search
