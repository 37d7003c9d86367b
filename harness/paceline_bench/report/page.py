"""The HTML pages. Each is one file, with its data and its scripts inside, so it works with no network."""

import base64
import hashlib
import json
from importlib import resources
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from paceline_bench.comparisons.comparison import engine_name
from paceline_bench.goal.axes import axes_of
from paceline_bench.report import circumstances, findings
from paceline_bench.report.charts.distributions import distribution_section
from paceline_bench.report.charts.over_time import over_time_section
from paceline_bench.report.charts.rankings import accuracy_section, fastest_section
from paceline_bench.report.charts.rows import RowStyles
from paceline_bench.report.charts.sessions import sessions_section
from paceline_bench.report.charts.sweeps import sweep_sections
from paceline_bench.report.charts.tradeoff import answer_chart, tradeoff_section
from paceline_bench.report.run import Run
from paceline_bench.report.templating import render

MAX_DISCORDANT_PAIRS = 20


def render_page(template: str, **values: Any) -> str:
    """Render a whole page. Its policy lets it fetch nothing, and run no script but these."""
    plotly = plotly_script()
    scripts = [
        *filter(None, [plotly]),
        (resources.files(__package__) / "templates/page.js").read_text("utf-8"),
    ]
    digests = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    return render(template, scripts=scripts, script_digests=digests, has_charts=bool(plotly), **values)


def plotly_script() -> str | None:
    """Return plotly.js from plotly's wheel, or None on a machine that only measures and has no plotly."""
    spec = find_spec("plotly")
    if not spec or not spec.origin:
        return None
    return (Path(spec.origin).parent / "package_data" / "plotly.min.js").read_text("utf-8")


def report_page(run: Run) -> str:
    return render_page("report.html", report=report_values(run))


def report_values(run: Run) -> dict[str, Any]:
    """Return what the template shows of a run."""
    styles = RowStyles(run.summary)
    answers = [(answer, answer_chart(run, styles, answer)) for answer in styles.answers.values()]
    # A ranking by speed alone would contradict a recommendation, which also minds the SLO and accuracy.
    opening = [] if answers else [fastest_section(run, styles)]
    return {
        "run": run,
        "answers": answers,
        "colours": styles.colours,
        "families": {engine_name(row): axes_of(row).family for row in run.summary.rows},
        "overview": [*opening, tradeoff_section(run, styles), *sweep_sections(run, styles)],
        "details": [
            over_time_section(run, styles),
            sessions_section(run, styles),
            distribution_section(run, styles),
            accuracy_section(run, styles),
        ],
        "findings": findings,
        "circumstances": circumstances,
        "max_pairs": MAX_DISCORDANT_PAIRS,
        "suite": json.dumps(run.summary.run.suite, indent=1, ensure_ascii=False),
    }
