"""Compares a gate's expected scores with the measured ones, and reports them as a table and as JUnit XML."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from paceline_bench.gates.file import ExpectedScore, Gate
from paceline_bench.results.rows import Row
from paceline_bench.results.statistics import Z_95
from paceline_bench.table import Table, one_line

ROUNDING_SLACK = 1e-12
# A check that did not run is an error in the XML, since CI systems show a skipped test case as a success.
JUNIT_TAGS = {"failed": "failure", "error": "error", "not run": "error"}


@dataclass
class Check:
    """The result for one metric of one task of a gate."""

    gate: str
    task: str
    expected: ExpectedScore
    outcome: Literal["passed", "failed", "error", "not run"]
    message: str = ""
    """Why it did not pass; or, if it did, the notes of its row."""
    measured: str = ""
    interval: str = ""
    required: str = ""
    """Such as "at least 0.69"."""
    warning: str = ""


def checks_not_run(name: str, gate: Gate, reason: str) -> list[Check]:
    return [
        Check(name, task.name, expected, "not run", reason)
        for task in gate.tasks
        for expected in task.metrics
    ]


def check_rows(name: str, gate: Gate, rows: list[Row]) -> Iterator[Check]:
    """Judge each metric of a gate by the row of its task."""
    by_task = {row.test_name: row for row in rows}
    for task in gate.tasks:
        row = by_task[task.name]
        for expected in task.metrics:
            check = Check(name, task.name, expected, "error", " ".join(row.problems or row.notes))
            if row.status == "skipped":
                check.outcome = "not run"
            elif row.valid and expected.name not in row.metrics["scores"]:
                metrics = ", ".join(map(repr, row.metrics["scores"]))
                check.message = f"The task has no such metric; it has {metrics}."
            elif row.valid:
                _judge(check, row, gate.rtol if expected.rtol is None else expected.rtol)
            yield check


def _judge(check: Check, row: Row, rtol: float) -> None:
    """Apply vLLM's one-sided rule: a score may be worse than expected by the share `rtol`."""
    score, expected = row.metrics["scores"][check.expected.name], check.expected.value
    value = math.nan if score["value"] is None else score["value"]  # JSON stores NaN and infinity as null.
    tolerance = abs(expected) * rtol
    if score["higher_is_better"]:
        passed = value >= expected - tolerance - ROUNDING_SLACK
        check.required = f"at least {expected - tolerance:.4g}"
    else:
        passed = value <= expected + tolerance + ROUNDING_SLACK
        check.required = f"at most {expected + tolerance:.4g}"
    check.outcome = "passed" if passed else "failed"
    check.measured = f"{value:.4g}"
    check.interval = "{:.4g}–{:.4g}".format(*score["interval"]) if score["interval"] else ""
    if not passed:
        shortfall = f"{check.expected.name} is {check.measured}; needs {check.required}."
        check.message = f"{shortfall} {check.message}".strip()
    if score["higher_is_better"] and 0 < expected < 1 and tolerance:
        # The number of questions at which the 95% margin of a proportion equals the tolerance.
        enough = math.ceil(expected * (1 - expected) * (Z_95 / tolerance) ** 2)
        if (count := score.get("questions", row.metrics["questions"])) < enough:
            check.warning = (
                f"{count} questions are too few to detect a drop of {100 * rtol:g}%; that takes {enough:,}."
            )


def checks_table(checks: list[Check]) -> Table:
    entries = (
        {
            "Gate": check.gate,
            "Task": check.task,
            "Metric": check.expected.name,
            "Expected": f"{check.expected.value:.4g}",
            "Needs": check.required,
            "Measured": check.measured,
            "95% interval": check.interval,
            "Outcome": check.outcome if check.outcome == "passed" else check.outcome.upper(),
        }
        for check in checks
    )
    return Table.of("Gates", entries)


def explanations(checks: list[Check]) -> list[str]:
    """Return a line for each distinct message and warning, to print below the table."""
    lines = []
    for check in checks:
        label = "note" if check.outcome == "passed" else check.outcome
        for prefix, text in ((label, check.message), ("warning", check.warning)):
            if text:
                lines.append(one_line(f"{prefix}: {check.gate}, {check.task}: {text}"))
    return list(dict.fromkeys(lines))


def junit_xml(checks: list[Check]) -> str:
    """Return a JUnit document with a test suite for each gate and a test case for each check."""
    root = ElementTree.Element("testsuites")
    for gate in dict.fromkeys(check.gate for check in checks):
        own = [check for check in checks if check.gate == gate]
        tags = [JUNIT_TAGS.get(check.outcome) for check in own]
        counts = {
            "failures": tags.count("failure"),
            "errors": tags.count("error"),
            "skipped": 0,
            "tests": len(own),
        }
        attributes = {"name": one_line(gate)} | {key: str(count) for key, count in counts.items()}
        suite = ElementTree.SubElement(root, "testsuite", attributes)
        for check, tag in zip(own, tags, strict=True):
            name = one_line(f"{check.task} {check.expected.name}")
            case = ElementTree.SubElement(suite, "testcase", classname=one_line(gate), name=name)
            if tag:
                ElementTree.SubElement(case, tag, type=check.outcome, message=one_line(check.message))
            if check.measured:
                figures = (
                    f"Expected {check.expected.value:.4g}, measured {check.measured} ({check.interval})."
                )
                notes = [figures, "" if tag else one_line(check.message), check.warning]
                ElementTree.SubElement(case, "system-out").text = " ".join(filter(None, notes))
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True).decode()
