"""What `bench compare` prints: a conclusion, and tables."""

from collections import defaultdict
from collections.abc import Iterator

from paceline_bench.comparisons.comparison import Comparison, engine_name
from paceline_bench.comparisons.regression import RegressionCheck, is_headline
from paceline_bench.results.headlines import value_of
from paceline_bench.table import NOTHING, Table, escape


def conclusion(check: RegressionCheck) -> Iterator[str]:
    """Yield the sentences that sum up a comparison."""
    headlines = check.headlines
    count, threshold = sum(map(check.regressed, headlines)), f"{100 * check.threshold:g}%"
    obstacles = [each.obstacle for each in headlines if each.obstacle and not each.significant]
    if judged := len(headlines) - len(obstacles):
        which = "headline metrics that could be judged" if obstacles else "headline metrics"
        yield f"{count or 'None'} of {judged} {which} regressed by more than {threshold}."
    if obstacles:
        reasons = ", ".join(dict.fromkeys(obstacle.short_text.lower() for obstacle in obstacles))
        yield f"Cannot tell for {len(obstacles)} of {len(headlines)} headline metrics: {reasons}."
    if check.uncompared:
        yield f"Rows that were not compared: {len(check.uncompared)}."
    if check.newly_invalid:
        yield f"Rows that are no longer valid: {len(check.newly_invalid)}."
    if check.vanished:
        yield f"Rows that vanished: {len(check.vanished)}, such as {check.vanished[0]}."
    if not check.has_valid_rows:
        yield "The new run has no valid row to compare."


def regression_tables(check: RegressionCheck, with_notes: bool = True) -> list[Table]:
    """A terminal has no room for a column of notes, and lists `rows_by_note` below the tables."""
    changes = (
        {
            "Row": engine_name(each.row, each.row.id),
            "Metric": each.described.axis + ("" if is_headline(each) else " *"),
            "Old": each.value_text(each.baseline),
            "New": each.value_text(each.row),
            "Change": _change_text(each),
            "Verdict": each.verdict + (": REGRESSION" if check.regressed(each) else ""),
            "Notes": " ".join(_notes(each)) if with_notes else "",
        }
        for each in check.comparisons
    )
    has_intervals = any("(" in _change_text(each) for each in check.comparisons)
    caption = "Brackets hold 95% intervals." if has_intervals else ""
    if len(check.headlines) < len(check.comparisons):
        caption += " * Not a headline metric: it does not set the exit status."
    differences = [[key, str(old), str(new)] for key, (old, new) in check.differences.items()]
    return [
        Table("What differs between the runs", ["Setting", "Old", "New"], differences),
        Table.of("Changes", changes, caption.strip()),
        Table("Not compared", ["Row", "Why"], [list(pair) for pair in check.uncompared.items()]),
    ]


def rows_by_note(check: RegressionCheck) -> dict[str, list[str]]:
    """Return the ids of the compared rows that have each note."""
    found: dict[str, dict[str, None]] = defaultdict(dict)
    for comparison in check.comparisons:
        for note in _notes(comparison):
            found[note][comparison.row.id] = None
    return {note: list(ids) for note, ids in found.items()}


def regression_markdown(check: RegressionCheck) -> str:
    tables = "".join(table.markdown(18_000) for table in regression_tables(check))
    return f"**{escape(' '.join(conclusion(check)))}**\n\n{tables}"


def _change_text(comparison: Comparison) -> str:
    answers = comparison.answers
    old, new = (value_of(row.metrics, comparison.metric) for row in (comparison.baseline, comparison.row))
    if not comparison.comparable or old is None or new is None:
        return NOTHING
    if not answers and not (old and new):
        text = "down to zero" if old else "up from zero" if new else "zero in both"
    elif not answers:
        text = f"{comparison.ratio_text} as fast"
    elif answers.scored:
        text = f"{len(answers.gained)} gained, {len(answers.lost)} lost"
    else:
        text = f"{abs(comparison.worse_by):.1%} {'worse' if comparison.worse_by > 0 else 'better'}"
    label, baseline_label = comparison.labels
    return text if label == baseline_label else f"{text}: {label} against {baseline_label}"


def _notes(comparison: Comparison) -> list[str]:
    notes = comparison.baseline.notes + comparison.row.notes if is_headline(comparison) else []
    if obstacle := comparison.obstacle:
        notes.insert(0, obstacle.as_sentence)
    return list(dict.fromkeys(notes))
