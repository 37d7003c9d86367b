"""Words a recommendation. The page, the Markdown, the terminal and a notebook all show these sentences."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cached_property

from paceline_bench.goal.axes import axes_of, values_text
from paceline_bench.goal.candidates import share_text
from paceline_bench.goal.recommend import lead_text
from paceline_bench.goal.slo import limit_name
from paceline_bench.results.headlines import Metric, describe
from paceline_bench.results.recommendation import Margin, Recommendation, Setting
from paceline_bench.results.rows import Row, Summary
from paceline_bench.table import NOTHING, Table, number

MAX_TIES_NAMED = 3
MAX_ENGINES_EXPLAINED = 6
LIMITS = {
    "ttft_ms": "time to first token",
    "tpot_ms": "time per output token",
    "itl_ms": "longest gap between tokens",
    "e2el_ms": "end-to-end latency",
}
OUTCOMES = {
    "best": ("best", ""),
    "tie": ("tie", ""),
    "behind": ("behind", ""),
    "other_load": ("other load", ""),
    "not_confirmed": ("not confirmed", ""),
    "misses_slo": ("misses the SLO", "missed the SLO"),
    "loses_accuracy": ("loses accuracy", "lost accuracy"),
    "accuracy_unknown": ("accuracy unknown", "got no accuracy score"),
    "failed_fidelity": ("failed fidelity", "failed the fidelity test"),
    "synthetic_acceptance": ("timing only", "used synthetic acceptance"),
    "not_measured": ("not measured", "had no figure"),
    "invalid": ("invalid", "gave an invalid result"),
    "skipped": ("skipped", "did not run"),
}
"""By the code of an outcome: its label in a table, and if it does not qualify, what it did."""
UNEQUAL_WORK = ("not like for like", "did other work")


@dataclass
class Answer:
    found: Recommendation
    rows: dict[str, Row]
    """The run's rows, by id."""

    @property
    def metric(self) -> Metric:
        return describe(self.found.metric)

    @property
    def winner(self) -> Setting | None:
        return self.found.settings[0] if self.found.engine else None

    @cached_property
    def by_row(self) -> dict[str, Setting]:
        return {id: setting for setting in self.found.settings for id in setting.rows}

    def family(self, setting: Setting) -> str:
        return axes_of(self.rows[setting.rows[0]]).family

    def choices(self, setting: Setting) -> dict[str, object]:
        """Return what was chosen besides the engine and the load."""
        has_several_models = len({each.model for each in self.found.settings}) > 1
        return ({"model": setting.model} if has_several_models else {}) | axes_of(
            self.rows[setting.rows[0]]
        ).args

    def label(self, setting: Setting) -> str:
        details = values_text(self.choices(setting) | (setting.load if self._load_varies else {}))
        return self.family(setting) + (f" ({details})" if details else "")

    @cached_property
    def _load_varies(self) -> bool:
        return any(each.load != self.found.settings[0].load for each in self.found.settings)

    @property
    def _best(self) -> str:
        label = self.metric.label
        name = label if label[1:2].isupper() else label[0].lower() + label[1:]
        return f"{'highest' if self.metric.higher_is_better else 'lowest'} {name}"

    @property
    def question(self) -> str:
        if not self.found.required_attainment:
            return f"Goal: the {self._best}."
        limits = [
            f"{LIMITS.get(limit, 'latency')} ({limit_name(limit)}) ≤ {ms:,.10g} ms"
            for limit, ms in self.found.slo.items()
        ]
        share = share_text(self.found.required_attainment)
        return (
            f"Goal: the {self._best} that meets the SLO: {_listed(limits, 'and')}, for {share} of requests."
        )

    @property
    def headline(self) -> str:
        if not self.winner:
            return "None of the settings qualifies"
        if self.found.verdict != "tie":
            return f"Deploy {self.family(self.winner)}"
        families = list(dict.fromkeys(map(self.family, [self.winner, *self._tied])))
        if len(families) == 1:
            return f"Deploy {families[0]}: {len(self._tied) + 1} of its settings tie"
        return f"A tie: deploy {_listed(families, 'or')}"

    @property
    def full_headline(self) -> str:
        """The headline with the winner's settings, which the page shows apart."""
        is_single = self.winner and self.found.verdict != "tie"
        return f"Deploy {self.label(self.found.settings[0])}" if is_single else self.headline

    @property
    def points(self) -> list[tuple[str, str]]:
        """All that follows the reason, for the formats that show it as one list."""
        caveats = [("Caveat", each.text) for each in self.found.caveats]
        where = [("URL", self.found.url)] if self.found.url else []
        return [*self.evidence, *self.others.items(), *caveats, *where]

    @property
    def _tied(self) -> list[Setting]:
        return [each for each in self.found.settings if each.name in self.found.tied]

    @property
    def reason(self) -> str:
        """Why the winner won, or why nothing did."""
        settings = self.found.settings
        if not self.winner:
            return f"{_objections(settings, of_all=len(settings) > 1)}."
        qualified = sum(each.qualifies for each in settings)
        conditions = ["meet the SLO"] * bool(self.found.slo)
        conditions += ["keep accuracy"] * any(each.accuracy_drop is not None for each in settings)
        value, that = self.metric.text(self.found.value), " and ".join(conditions or ["are valid"])
        if len(settings) == 1:
            return f"It qualifies with {value}, and nothing else was measured."
        if qualified == 1:
            return f"It is the only one of {len(settings)} settings that qualifies, with {value}."
        among = f"the {qualified} of {len(settings)} settings that {that}"
        if qualified == len(settings):
            among = f"the {qualified} settings" + (f", which all {that}" if conditions else "")
        subject = self.label(self.winner) if self.found.verdict == "tie" else "It"
        return f"{subject} has the {self._best}, {value}, among {among}."

    @property
    def evidence(self) -> list[tuple[str, str]]:
        """How far ahead the winner is and how surely, and how it did against each constraint."""
        if not self.winner:
            closest = max(
                self.found.settings, key=lambda each: -1 if each.attainment is None else each.attainment
            )
            return [("Closest", f"{self.label(closest)}. {closest.outcome.text}"), *self._search]
        lines = []
        if tied := self._tied:
            names = [f"{self.label(each)}, {self.metric.text(each.value)}" for each in tied[:MAX_TIES_NAMED]]
            more = f"; and {len(tied) - MAX_TIES_NAMED} more" if tied[MAX_TIES_NAMED:] else ""
            lines.append(("Tie", f"Too close to call: {'; '.join(names)}{more}."))
        elif margin := self.found.margin:
            runner_up = next(each for each in self.found.settings if each.name == self.found.runner_up)
            lead = lead_text(margin.ratio, self.found.metric)
            lines.append(
                ("Lead", f"{lead} than the runner-up, {self.label(runner_up)}. {self._sureness(margin)}")
            )
        if self.winner.attainment is not None:
            lines.append(("SLO", f"{share_text(self.winner.attainment)} of its requests met it."))
        if (drop := self.winner.accuracy_drop) is not None:
            kept = f"Within the goal's limit: a drop of {drop:.3g}." if drop > 0 else "No drop."
            lines.append(("Accuracy", kept))
        return lines + self._search

    def _sureness(self, margin: Margin) -> str:
        if margin.low is None or margin.high is None:
            return (
                "That is far past any noise."
                if margin.verdict == "clear"
                else "The lead is untested: noise is not ruled out."
            )
        low, high = (lead_text(bound, self.found.metric).split()[0] for bound in (margin.low, margin.high))
        return (
            f"The lead is clear (95% interval: {low} to {high})." if margin.low > 1 else "The lead is clear."
        )

    @property
    def _search(self) -> list[tuple[str, str]]:
        if not (search := self.found.search):
            return []
        text = f"It tried {search.trials} of {search.settings} settings."
        if search.trial_value and search.trial_value != self.found.value:
            trial = self.metric.text(search.trial_value)
            text += f" The winner was then measured afresh; its trial gave {trial}."
        return [("Search", text)]

    @property
    def others(self) -> dict[str, str]:
        """By engine, why its settings lost. The winner's own engine comes last."""
        by_family = defaultdict(list)
        for setting in self.found.settings[bool(self.winner) :]:
            by_family[self.family(setting)].append(setting)
        own = self.family(self.winner) if self.winner else None
        families = sorted(by_family, key=lambda family: family == own)[:MAX_ENGINES_EXPLAINED]
        return {
            f"Other {family} settings" if family == own else family: self._why_lost(by_family[family])
            for family in families
        }

    def _why_lost(self, settings: list[Setting]) -> str:
        qualified = [each for each in settings if each.qualifies]
        ruled_out = [each for each in settings if not each.qualifies]
        if not qualified:
            if len(settings) == 1:
                return settings[0].outcome.text
            tempting = list(filter(self._has_better_figure, settings))
            though = (
                f", though {len(tempting)} beat the winner's figure ({self._best_figure(tempting)})"
                if tempting
                else ""
            )
            return f"{_objections(settings, of_all=True)}{though}."
        best = qualified[0]
        subject = "It" if len(settings) == 1 else "The best that qualifies"
        said = f"{subject} has {self.metric.text(best.value)}"
        if best.outcome.code == "behind" and best.margin:
            said += f"; the winner's is {lead_text(best.margin.ratio, self.found.metric)}"
        elif best.outcome.code != "other_load":
            said += f" ({outcome_label(best)})"
        said += "."
        # A chart shows these ahead of the winner, so a reader will ask about them.
        if tempting := list(filter(self._has_better_figure, ruled_out)):
            faults = _listed(list(dict.fromkeys(map(_objection, tempting))), "or")
            said += f" {len(tempting)} beat the winner's figure ({self._best_figure(tempting)}) but {faults}."
        return said

    def _best_figure(self, settings: list[Setting]) -> str:
        bound = ("up to " if self.metric.higher_is_better else "down to ") * bool(settings[1:])
        return bound + self.metric.text(settings[0].value)

    def _has_better_figure(self, setting: Setting) -> bool:
        sign = 1 if self.metric.higher_is_better else -1
        is_real = setting.outcome.code in ("misses_slo", "loses_accuracy", "accuracy_unknown")
        return is_real and sign * (setting.value or math.nan) > sign * (self.found.value or math.nan)

    @property
    def table(self) -> Table:
        entries = (
            {
                "Engine": self.family(each),
                "Settings": values_text(self.choices(each)),
                "Load": values_text(each.load) if self._load_varies else "",
                self.metric.axis: number(each.value),
                "SLO met": NOTHING if each.attainment is None else share_text(each.attainment),
                "Outcome": outcome_label(each),
                "Why": each.outcome.text,
            }
            for each in self.found.settings
        )
        return Table.of(f"Every setting of {self.found.test_name}, and why it won or lost", entries)


def answers(summary: Summary) -> list[Answer]:
    rows = {row.id: row for row in summary.rows}
    return [Answer(found, rows) for found in summary.recommendations]


def outcome_label(setting: Setting) -> str:
    return OUTCOMES.get(setting.outcome.code, UNEQUAL_WORK)[0]


def _objection(setting: Setting) -> str:
    limit = setting.outcome.details.get("limit")
    return OUTCOMES.get(setting.outcome.code, UNEQUAL_WORK)[1] + (f" on {limit_name(limit)}" if limit else "")


def _objections(settings: list[Setting], of_all: bool = False) -> str:
    """Count the settings by why they do not qualify, as in "3 missed the SLO on TTFT and 1 did not run"."""
    (first, count), *rest = Counter(map(_objection, settings)).most_common()
    if of_all and not rest:
        return f"All {count} settings {first}"
    return _listed([f"{_count(count, 'setting')} {first}", *(f"{n} {what}" for what, n in rest)], "and")


def _listed(parts: list[str], conjunction: str) -> str:
    return f" {conjunction} ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def _count(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
