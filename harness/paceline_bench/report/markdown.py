"""`report.md`: short enough for a pull request's comment, whose limit is 65,536 characters."""

import re

from paceline_bench.report import circumstances, findings
from paceline_bench.report.answer import Answer, answers
from paceline_bench.report.run import Run
from paceline_bench.table import Table, as_many_as_fit, escape, one_line, plain, shortened

MAX_ANSWER_TABLES = 3


def report_markdown(run: Run) -> str:
    about = run.summary.run
    said = [
        f"- **{escape(shortened(engine, 80))}**: {escape(shortened(text))}"
        for engine, text in findings.opening_lines(run).items()
    ]
    if found := answers(run.summary):
        said = [line for answer in found for line in _answer_lines(answer)]
    tables = [
        *((answer.table, 5_000 // len(found)) for answer in found[:MAX_ANSWER_TABLES]),
        (findings.ratios_table(run), 9_000),
        (circumstances.problems_table(run), 5_000),
        (findings.unranked_table(run), 1_000),
        (findings.accuracy_table(run), 4_000),
        (findings.tool_calls_table(run), 1_500),
        (findings.discordant_pairs_table(run), 2_000),
        (findings.fidelity_table(run), 3_000),
        (findings.timings_table(run), 10_000),
        (findings.sessions_table(run), 2_000),
        (findings.resources_table(run), 2_000),
        (circumstances.notes_table(run), 2_000),
        (Table("Provenance", ["", ""], [list(pair) for pair in circumstances.provenance(run)]), 2_000),
    ]
    command = _fenced(shortened(one_line(about.command), 2000))
    return (
        f"# {escape(shortened(about.name, 200))}\n\n{as_many_as_fit(said, 6_000)}\n\n"
        + "".join(table.markdown(max_chars) for table, max_chars in tables)
        + (f"To repeat this run (the HTML report has the plots):\n\n{command}\n" if about.command else "")
    )


def _answer_lines(answer: Answer) -> list[str]:
    found = answer.recommendation
    lines = [
        f"## {escape(shortened(f'{found.test_name}: {answer.full_headline}'))}\n",
        f"{escape(shortened(answer.question))} {escape(shortened(answer.reason))}\n",
        *(f"- **{escape(shortened(name, 80))}**: {escape(shortened(text))}" for name, text in answer.points),
    ]
    return [*lines, f"\n{_fenced(plain(found.command))}\n" if found.command else ""]


def _fenced(command: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`*", command))))
    return f"{fence}sh\n{command}\n{fence}"
