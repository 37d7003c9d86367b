"""The HTML pages: one file each, with no script and nothing to fetch."""

import base64
import json
from collections import defaultdict
from typing import Any

import jinja2

from paceline_bench.compare.rankings import Ranking
from paceline_bench.report import findings
from paceline_bench.report.canvas import Figure, looks
from paceline_bench.report.gallery import gallery
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import describe

MOST_FLIPS = 20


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
    contested = [ranking for ranking in timed if ranking.leads or ranking.left_out]
    return render(
        "report.html",
        run=run,
        about=run.summary.run,
        findings=findings,
        colours={engine: look.color for engine, look in looks(run.summary.rows).items()},
        cards=list(map(_card, contested or timed)),
        sections=sections,
        most_flips=MOST_FLIPS,
        suite=json.dumps(run.summary.run.suite, indent=1, ensure_ascii=False),
    )


def _card(ranking: Ranking) -> dict[str, Any]:
    metric, values = describe(ranking.metric), [row.metrics[ranking.metric] for row in ranking.ranked]
    bars = zip(ranking.ranked, values, [None, *ranking.leads], strict=True)
    return {
        "ranking": ranking,
        "metric": metric,
        "bars": [
            (row.engine, metric.text(value), f"{value / max(values):.1%}", lead) for row, value, lead in bars
        ],
    }
