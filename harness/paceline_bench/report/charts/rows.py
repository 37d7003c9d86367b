"""How a row appears in a chart: its colour, its marker and the text on hover."""

from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.goal.axes import axes_of, stated_load, values_text
from paceline_bench.goal.slo import attainment, share_text
from paceline_bench.report.answer import answers
from paceline_bench.report.charts.figure import INK, Json, Key, text
from paceline_bench.report.colours import GREY, family_colours
from paceline_bench.report.losers import outcome_label
from paceline_bench.results.headlines import describe, value_of
from paceline_bench.results.rows import Row, Summary, group_rows
from paceline_bench.suite.goal import Goal

USUAL_ATTAINMENT: float = Goal.model_fields["attainment"].default


class RowStyles:
    def __init__(self, summary: Summary) -> None:
        self.colours = family_colours(summary.rows)
        self.answers = {answer.recommendation.test_name: answer for answer in answers(summary)}
        self.settings = {id: each for answer in self.answers.values() for id, each in answer.by_row.items()}

    def colour(self, row: Row) -> str:
        return self.colours[axes_of(row).family]

    def required_attainment(self, row: Row) -> float:
        answer = self.answers.get(row.test_name)
        return (answer and answer.recommendation.required_attainment) or USUAL_ATTAINMENT

    def is_winner(self, row: Row) -> bool:
        return row.id in self.settings and self.settings[row.id].outcome.code == "best"

    def is_ruled_out(self, row: Row) -> bool:
        if setting := self.settings.get(row.id):
            return not setting.qualifies
        share = attainment(row)
        return not row.valid or (share is not None and share < USUAL_ATTAINMENT)

    def markers(self, rows: list[Row]) -> Json:
        """Return the markers of one engine's rows."""
        colour = self.colour(rows[0])
        return {
            "symbol": ["star" if self.is_winner(row) else "circle" for row in rows],
            "size": [20 if self.is_winner(row) else 9 for row in rows],
            "color": ["white" if self.is_ruled_out(row) else colour for row in rows],
            "line": {"color": [INK if self.is_winner(row) else colour for row in rows], "width": 1.5},
            "opacity": 1,
        }

    def legend(self, rows: list[Row]) -> list[Key]:
        names = {engine_name(row, axes_of(row).family): self.colour(row) for row in rows}
        keys = [Key(name, colour) for name, colour in names.items()]
        keys += [Key("recommended", self.colour(row), "★") for row in rows if self.is_winner(row)][:1]
        if any(map(self.is_ruled_out, rows)):
            keys.append(Key("does not qualify" if self.answers else "misses the SLO", GREY, "○"))
        return keys

    def hover(self, row: Row, *metrics: str) -> str:
        family, args, _, lengths = axes_of(row)
        lines = [values_text(args), values_text(stated_load(row) | lengths)]
        for name in dict.fromkeys(metrics):
            lines.append(f"{describe(name).label}: {describe(name).text(value_of(row.metrics, name))}")
        if (share := attainment(row)) is not None:
            lines.append(f"Met the SLO: {share_text(share)}")
        if setting := self.settings.get(row.id):
            lines.append(f"Outcome: {outcome_label(setting)}")
        elif not row.valid:
            lines.append(f"Status: {row.status}")
        return f"<b>{text(engine_name(row, family))}</b><br>{text(*lines)}"


def by_family(rows: list[Row]) -> dict[str, list[Row]]:
    return group_rows(rows, lambda row: axes_of(row).family)


def spaced_name(row: Row) -> str:
    """Return an engine's name with its sweep's values, in words that a narrow page can wrap."""
    family, args, _, _ = axes_of(row)
    return engine_name(row, f"{family} ({values_text(args)})" if args else family)
