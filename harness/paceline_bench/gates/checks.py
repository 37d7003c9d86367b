"""A gate's expected scores against the measured ones, as a table and as JUnit XML."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal
from xml.etree import ElementTree

from paceline_bench.gates.file import Expected, Gate
from paceline_bench.results.rows import Row
from paceline_bench.results.statistics import Z_95
from paceline_bench.table import Table, one_line


@dataclass
class Check:
    gate: str
    task: str
    expected: Expected
    outcome: Literal["passed", "failed", "error", "skipped"]
    why: str = ""
    measured: str = ""
    interval: str = ""
    needed: str = ""
    warning: str = ""


def check_rows(name: str, gate: Gate, rows: list[Row]) -> Iterator[Check]:
    by_task = {row.test_name: row for row in rows}
    for task in gate.tasks:
        row = by_task[task.name]
        for expected in task.metrics:
            check = Check(name, task.name, expected, "error", " ".join(row.problems or row.notes))
            if row.status == "skipped":
                check.outcome = "skipped"
            elif row.valid and expected.name not in row.metrics["scores"]:
                check.why = (
                    f"The task has no such metric; it has {', '.join(map(repr, row.metrics['scores']))}."
                )
            elif row.valid:
                _judge(check, row, gate.rtol)
            yield check


def _judge(check: Check, row: Row, rtol: float) -> None:
    score, expected, count = (
        row.metrics["scores"][check.expected.name],
        check.expected.value,
        row.metrics["questions"],
    )
    value, rises, tolerance = score["value"], score["higher_is_better"], abs(expected) * rtol
    value = math.nan if value is None else value  # JSON stores NaN and infinity as null.
    bound = expected - tolerance if rises else expected + tolerance
    passed = value >= bound - 1e-12 if rises else value <= bound + 1e-12
    check.outcome = "passed" if passed else "failed"
    check.measured, check.needed = f"{value:.4g}", f"at {'least' if rises else 'most'} {bound:.4g}"
    check.interval = "{:.4g}–{:.4g}".format(*score["interval"]) if score["interval"] else ""
    if not passed:
        check.why = f"Measured {check.measured}; needs {check.needed}. {check.why}".strip()
    if rises and 0 < expected < 1 and tolerance:
        enough = math.ceil(expected * (1 - expected) * (Z_95 / tolerance) ** 2)
        if count < enough:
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
            "Needs": check.needed,
            "Measured": check.measured,
            "95% interval": check.interval,
            "Outcome": check.outcome if check.outcome in ("passed", "skipped") else check.outcome.upper(),
        }
        for check in checks
    )
    return Table.of("Gates", entries)


def junit_xml(checks: list[Check]) -> bytes:
    root = ElementTree.Element("testsuites")
    for gate in dict.fromkeys(check.gate for check in checks):
        own = [check for check in checks if check.gate == gate]
        totals = {"failures": "failed", "errors": "error", "skipped": "skipped"}
        counts = {key: str(sum(check.outcome == outcome for check in own)) for key, outcome in totals.items()}
        suite = ElementTree.SubElement(root, "testsuite", counts, name=one_line(gate), tests=str(len(own)))
        for check in own:
            name = one_line(f"{check.task} {check.expected.name}")
            case = ElementTree.SubElement(suite, "testcase", classname=one_line(gate), name=name)
            if tag := {"failed": "failure", "error": "error", "skipped": "skipped"}.get(check.outcome):
                ElementTree.SubElement(case, tag, message=one_line(check.why))
            if check.measured:
                said = f"Expected {check.expected.value:.4g}, measured {check.measured} ({check.interval})."
                ElementTree.SubElement(case, "system-out").text = f"{said} {check.warning}".strip()
    ElementTree.indent(root)
    return ElementTree.tostring(root, "utf-8", xml_declaration=True)
