"""A run that a notebook shows as its answer and its tables."""

from paceline_bench.report import circumstances, findings
from paceline_bench.report.answer import answers
from paceline_bench.report.run import Run
from paceline_bench.report.templating import render


class DisplayedRun(Run):
    def _repr_html_(self) -> str:
        found = answers(self.summary)
        tables = [answer.table for answer in found] or [findings.timings_table(self)]
        tables += [findings.accuracy_table(self), circumstances.problems_table(self)]
        lines = {} if found else findings.opening_lines(self)
        return render("notebook.html", run=self, answers=found, lines=lines, tables=tables)
