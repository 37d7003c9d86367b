"""`report.md`: short enough for a pull request's comment, whose limit is 65,536 characters."""

import re

from paceline_bench.report import findings
from paceline_bench.report.run import Run
from paceline_bench.table import Table, as_many_as_fit, escape, one_line, shortened


def report_markdown(run: Run) -> str:
    about = run.summary.run
    said = [
        f"- **{escape(shortened(engine, 80))}**: {escape(shortened(text))}"
        for engine, text in findings.engine_summaries(run).items()
    ]
    tables = [
        (findings.ratios_table(run), 12_000),
        (findings.problems_table(run), 5_000),
        (findings.unranked_table(run), 1_000),
        (findings.accuracy_table(run), 4_000),
        (findings.discordant_pairs_table(run), 3_000),
        (findings.fidelity_table(run), 3_000),
        (findings.timings_table(run), 12_000),
        (findings.resources_table(run), 2_000),
        (findings.notes_table(run), 3_000),
        (Table("Provenance", ["", ""], [list(pair) for pair in findings.provenance(run)]), 2_000),
    ]
    command = shortened(one_line(about.command), 2000)
    fence = "`" * max(3, 1 + max(map(len, re.findall("`*", command))))
    return (
        f"# {escape(shortened(about.name, 200))}\n\n{as_many_as_fit(said, 6_000)}\n\n"
        + "".join(table.markdown(max_chars) for table, max_chars in tables)
        + f"To repeat this run (the HTML report has the plots):\n\n{fence}sh\n{command}\n{fence}\n"
    )
