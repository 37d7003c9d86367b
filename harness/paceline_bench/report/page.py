"""The HTML pages: one file each, with no script and nothing to fetch."""

import base64
import json
from collections import defaultdict
from typing import Any

import jinja2

from paceline_bench.comparisons.comparison import engine_labels
from paceline_bench.comparisons.rankings import Ranking
from paceline_bench.report import findings
from paceline_bench.report.canvas import Figure, engine_styles
from paceline_bench.report.gallery import gallery
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import describe

MAX_DISCORDANT_PAIRS = 20


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("paceline_bench.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template(template).render(values)


def picture(figure: Figure) -> dict[str, str]:
    source = f"data:image/svg+xml;base64,{base64.b64encode(figure.as_bytes('svg')).decode()}"
    return {"title": figure.get_suptitle().replace("\n", " "), "source": source}


def report_page(run: Run) -> str:
    sections = defaultdict(list)
    for heading, figure in gallery(run):
        sections[heading].append(picture(figure))
    timed = [ranking for ranking in run.rankings if ranking.ranked]
    with_rivals = [ranking for ranking in timed if ranking.leads or ranking.left_out]
    return render(
        "report.html",
        run=run,
        about=run.summary.run,
        findings=findings,
        colours={engine: style.color for engine, style in engine_styles(run.summary.rows).items()},
        cards=list(map(_card, with_rivals or timed)),
        sections=sections,
        max_pairs=MAX_DISCORDANT_PAIRS,
        suite=json.dumps(run.summary.run.suite, indent=1, ensure_ascii=False),
    )


def _card(ranking: Ranking) -> dict[str, Any]:
    """Return what the page shows for one ranking: a bar for each engine, with its ratio below."""
    metric, rows = describe(ranking.metric), ranking.rows
    longest = max((row.metrics[ranking.metric] for row in rows), default=1)
    # A lead stands under the engine that is led. A ratio to the baseline stands under its own engine.
    ratios = {
        (each.baseline if ranking.ratios is ranking.leads else each.row).id: each for each in ranking.ratios
    }
    bars = [
        {
            "engine": row.engine,
            "label": label,
            "value": metric.text(row.metrics[ranking.metric]),
            "width": f"{row.metrics[ranking.metric] / longest:.1%}",
            "ratio": ratios.get(row.id),
        }
        for row, label in zip(rows, engine_labels(rows), strict=True)
    ]
    return {"ranking": ranking, "metric": metric, "bars": bars}
