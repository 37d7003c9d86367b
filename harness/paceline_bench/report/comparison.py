"""What `bench compare` says: a conclusion, and tables."""

from paceline_bench.compare.runs import Comparison
from paceline_bench.table import Table, escape


def conclusion(found: Comparison) -> str:
    headline = [change for change in found.changes if change.headline]
    count, untested = sum(map(found.regressed, headline)), sum(c.p_value is None for c in headline)
    beyond = f"regressed by more than {100 * found.threshold:g}%"
    said = f"{count or 'None'} of {len(headline)} headline metrics {beyond}."
    if found.uncompared:
        said += f" Rows that were not compared: {len(found.uncompared)}."
    if found.newly_invalid:
        said += f" Rows that are no longer valid: {len(found.newly_invalid)}."
    if not found.has_valid_rows:
        said += " The new run has no valid row to compare."
    if untested:
        said += f" Cannot tell for {untested}: that takes two repeats or more of the same work in both runs."
    return said


def comparison_tables(found: Comparison) -> list[Table]:
    changes = (
        {
            "Row": change.row.id,
            "Metric": change.metric + ("" if change.headline else " *"),
            "Old": change.before,
            "New": change.after,
            "Change": change.size,
            "Verdict": change.verdict + (": REGRESSION" if found.regressed(change) else ""),
            "Notes": " ".join(dict.fromkeys(change.notes)),
        }
        for change in found.changes
    )
    caption = "Brackets hold 95% intervals."
    if not all(change.headline for change in found.changes):
        caption += " * Not a headline metric: it does not set the exit status."
    differences = [[key, str(old), str(new)] for key, (old, new) in found.differences.items()]
    return [
        Table("What differs between the runs", ["Setting", "Old", "New"], differences),
        Table.of("Changes", changes, caption),
        Table("Not compared", ["Row", "Why"], [list(pair) for pair in found.uncompared.items()]),
    ]


def comparison_markdown(found: Comparison) -> str:
    tables = "".join(table.markdown(18_000) for table in comparison_tables(found))
    return f"**{escape(conclusion(found))}**\n\n{tables}"
