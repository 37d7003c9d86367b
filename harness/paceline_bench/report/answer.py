"""Words a recommendation. The page, the Markdown, the terminal and a notebook all show these sentences."""

from collections.abc import Iterator
from itertools import chain

from paceline_bench.goal.axes import value_text, values_text
from paceline_bench.goal.caveats import NO_ACCURACY_REFERENCE, NO_INTERVAL, NOT_MEASURED_AFRESH
from paceline_bench.goal.recommend import lead_text
from paceline_bench.goal.slo import bounded_metric, latency_over_limit, limit_name, share_text
from paceline_bench.report.losers import SOUND_FIGURES, count_faults, settings_table, why_others_lost
from paceline_bench.report.setting_names import NamedSettings, counted, listed
from paceline_bench.results.headlines import describe
from paceline_bench.results.recommendation import Margin, Setting
from paceline_bench.results.remarks import has_code
from paceline_bench.results.rows import Summary
from paceline_bench.table import Table

MAX_TIES_NAMED = 3
LIMITS = {
    "ttft_ms": "time to first token",
    "tpot_ms": "time per output token",
    "itl_ms": "longest gap between tokens",
    "e2el_ms": "end-to-end latency",
}
Point = tuple[str, str]
"""A label, and a sentence or two."""


class Answer(NamedSettings):
    @property
    def _best(self) -> str:
        return f"{'highest' if self.metric.higher_is_better else 'lowest'} {self.metric_name}"

    @property
    def question(self) -> str:
        load = self.recommendation.settings[0].load
        said = f"Goal: the {self._best}" + (
            f" at {values_text(load)}" if load and not self.load_varies else ""
        )
        if not self.recommendation.required_attainment:
            return f"{said}."
        limits = [
            f"{LIMITS.get(limit, 'latency')} ({limit_name(limit)}) ≤ {ms:,.10g} ms"
            for limit, ms in self.recommendation.slo.items()
        ]
        share = share_text(self.recommendation.required_attainment)
        return f"{said}. Service-level objective (SLO): {listed(limits, 'and')}, for {share} of requests."

    @property
    def headline(self) -> str:
        if not self.winner:
            return "None of the settings qualifies"
        if self.recommendation.verdict != "tie":
            verb = "Probably deploy" if self.recommendation.verdict == "untested" else "Deploy"
            return f"{verb} {self.family(self.winner)}"
        families = list(dict.fromkeys(map(self.family, [self.winner, *self._tied])))
        if len(families) == 1:
            return f"Deploy {families[0]}: {len(self._tied) + 1} of its settings tie"
        return f"A tie: deploy {listed(families, 'or')}"

    @property
    def full_headline(self) -> str:
        """The headline with the winner's settings, which the page shows apart."""
        return self.headline + (self.details(self.winner) if self.winner and not self._tied else "")

    @property
    def winning_choices(self) -> dict[str, str]:
        """The winner's swept values, as a suite writes them."""
        choices = self.choices(self.winner) if self.winner else {}
        return {key: value_text(value) for key, value in choices.items()}

    @property
    def _tied(self) -> list[Setting]:
        names = set(self.recommendation.tied)
        return [each for each in self.recommendation.settings if each.name in names]

    @property
    def reason(self) -> str:
        """Why the winner won, or why nothing did."""
        settings, value = self.recommendation.settings, self.metric.text(self.recommendation.value)
        if not self.winner:
            return f"{count_faults(settings)}."
        if len(settings) == 1:
            return f"It qualifies with {value}, and nothing else was measured."
        if (qualified := sum(each.qualifies for each in settings)) == 1:
            fact = f"It is the only one of {len(settings)} settings that qualifies."
            return f"{fact} Its {self.metric_name} is {value}."
        conditions = ["meet the SLO"] * bool(self.recommendation.slo)
        if any(each.accuracy_drop is not None for each in settings):
            all_tested = all(each.accuracy_drop is not None for each in settings if each.qualifies)
            conditions.append("keep accuracy" if all_tested else "failed no accuracy test")
        count = f"{qualified} of the {len(settings)}" if qualified < len(settings) else f"All {qualified}"
        subject = self.label(self.winner) if self._tied else "this one"
        fact = f"{count} settings {' and '.join(conditions or ['qualify'])}."
        return f"{fact} Of those, {subject} has the {self._best}: {value}."

    @property
    def evidence(self) -> list[Point]:
        """How far ahead the winner is and how surely, and how it did against each constraint."""
        if self.winner:
            return [*self._lead(), *self._constraints(self.winner), *self._search()]
        return [*self._closest_miss(), *self._search()]

    def _closest_miss(self) -> Iterator[Point]:
        def distance(setting: Setting) -> tuple[float, float]:
            required = self.recommendation.required_attainment or 1
            over = [latency_over_limit(self.rows[id], required).values() for id in setting.rows]
            return -(setting.attainment or 0), max(chain(*over), default=0)

        if measured := [each for each in self.recommendation.settings if each.outcome.code in SOUND_FIGURES]:
            closest = min(measured, key=distance)
            yield "Closest", f"{self.label(closest)}. {closest.outcome.text}"

    def _lead(self) -> Iterator[Point]:
        if tied := self._tied:
            names = [f"{self.label(each)}, {self.metric.text(each.value)}" for each in tied[:MAX_TIES_NAMED]]
            more = f"; and {len(tied) - MAX_TIES_NAMED} more" if tied[MAX_TIES_NAMED:] else ""
            yield "Tie", f"Too close to call: {'; '.join(names)}{more}. {self._why_no_interval}".strip()
        elif margin := self.recommendation.margin:
            runner_up = next(
                each for each in self.recommendation.settings if each.name == self.recommendation.runner_up
            )
            lead = lead_text(margin.ratio, self.recommendation.metric)
            yield "Lead", f"{lead} than the runner-up, {self.label(runner_up)}. {self._sureness(margin)}"

    @property
    def _why_no_interval(self) -> str:
        return next((each.text for each in self.recommendation.caveats if each.code == NO_INTERVAL), "")

    def _sureness(self, margin: Margin) -> str:
        if margin.verdict != "clear":
            return self._why_no_interval
        if not (margin.low and margin.high and margin.low > 1):
            return "That is far past any noise."
        low, high = (
            lead_text(bound, self.recommendation.metric).split()[0] for bound in (margin.low, margin.high)
        )
        return f"The lead is clear: its 95% confidence interval is {low} to {high}."

    def _constraints(self, winner: Setting) -> Iterator[Point]:
        rows = [self.rows[id] for id in winner.rows]
        if self.load_varies:
            load = values_text(winner.load) or "no limit"
            yield "Load", f"Best of those tried: {load}. This is the traffic to send it, not a flag."
        for key in ("capacity_qps", "capacity_sessions"):
            if capacity := min(row.metrics.get(key) or 0 for row in rows):
                yield "Load", f"It meets the SLO up to {describe(key).text(capacity)}."
        if winner.attainment is not None:
            required = self.recommendation.required_attainment or 1
            names = [
                name
                for limit in self.recommendation.slo
                if (name := bounded_metric(rows[0], limit, required))
            ]
            worst = {describe(name): max(row.metrics.get(name, 0) for row in rows) for name in names}
            latencies = ", ".join(f"{metric.label} {metric.text(value)}" for metric, value in worst.items())
            requests = counted(sum(row.num_judged for row in rows), "request")
            repeats = counted(len(rows[0].repeats), "repeat")
            yield "SLO", f"Met by {share_text(winner.attainment)} of {requests}, in {repeats}: {latencies}."
        has_reference = not has_code(self.recommendation.caveats, NO_ACCURACY_REFERENCE)
        if (drop := winner.accuracy_drop) is not None and has_reference:
            yield "Accuracy", f"Within the goal's limit: a drop of {drop:.3g}." if drop > 0 else "No drop."

    def _search(self) -> Iterator[Point]:
        if not (search := self.recommendation.search):
            return
        text = f"It tried {search.trials} of {search.settings} settings."
        if search.trial_value and not has_code(self.recommendation.caveats, NOT_MEASURED_AFRESH):
            trial = self.metric.text(search.trial_value)
            text += f" The winner was then measured afresh; its trial gave {trial}."
        yield "Search", text

    @property
    def others(self) -> dict[str, str]:
        return why_others_lost(self)

    @property
    def caveats(self) -> list[str]:
        """Those that the evidence has not stated."""
        return [each.text for each in self.recommendation.caveats if each.code != NO_INTERVAL]

    @property
    def points(self) -> list[Point]:
        """All that follows the reason, for the formats that show it as one list."""
        where = [("URL", self.recommendation.url)] if self.recommendation.url else []
        return [*self.evidence, *self.others.items(), *(("Caveat", text) for text in self.caveats), *where]

    @property
    def table(self) -> Table:
        return settings_table(self)


def answers(summary: Summary) -> list[Answer]:
    rows = {row.id: row for row in summary.rows}
    return [Answer(found, rows) for found in summary.recommendations]
