"""Words why the settings other than the winner lost: in a line for each engine, and in a table."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from paceline_bench.goal.axes import values_text
from paceline_bench.goal.slo import limit_name, share_text
from paceline_bench.report.setting_names import NamedSettings, counted, listed
from paceline_bench.results.recommendation import Setting
from paceline_bench.table import NOTHING, Table, number

MAX_ENGINES_EXPLAINED = 6
FAULTS = {
    "misses_slo": "missed the SLO",
    "falls_behind": "fell behind the rate",
    "load_not_reached": "had too few requests for the concurrency",
    "loses_accuracy": "lost accuracy",
    "accuracy_unknown": "got no accuracy score",
    "failed_fidelity": "failed the fidelity test",
    "synthetic_acceptance": "used synthetic acceptance",
    "not_measured": "had no figure",
    "invalid": "gave an invalid result",
    "skipped": "did not run",
}
"""By the code of its outcome, what a setting that does not qualify did."""
SOUND_FIGURES = ("misses_slo", "loses_accuracy", "accuracy_unknown")
"""The outcomes that rule a setting out and yet leave its figure true."""


def outcome_label(setting: Setting) -> str:
    return setting.outcome.code.replace("_", " ").replace("slo", "the SLO")


def why_others_lost(named: NamedSettings) -> dict[str, str]:
    """Return a line for each engine. The winner's own comes last, and only if it has a faster setting."""
    by_family = defaultdict(list)
    for setting in named.recommendation.settings[bool(named.winner) :]:
        by_family[named.family(setting)].append(setting)
    own = named.family(named.winner) if named.winner else ""
    siblings = by_family.pop(own, [])
    families = list(by_family)[:MAX_ENGINES_EXPLAINED]
    lines = {family: _why_lost(named, by_family[family]) for family in families}
    if said := _better_but_ruled_out(named, siblings):
        lines[f"Other {own} settings"] = said
    return lines


def _why_lost(named: NamedSettings, settings: list[Setting]) -> str:
    best = settings[0]
    if best.qualifies:
        subject = f"Its best setting that qualifies{named.details(best)}" if settings[1:] else "It"
        figure = named.metric.text(best.value)
        aside = ", behind the winner" if best.outcome.code == "behind" else f" ({outcome_label(best)})"
        return f"{subject} has {figure}{aside}. {_better_but_ruled_out(named, settings)}".strip()
    if not settings[1:]:
        return best.outcome.text
    said = f"{count_faults(settings)}."
    if better := _with_better_figures(named, settings):
        said = f"It reaches {named.metric.text(better[0].value)}, but {said[0].lower()}{said[1:]}"
    return said


def _with_better_figures(named: NamedSettings, settings: list[Setting]) -> list[Setting]:
    """Return the ruled-out settings that a chart shows ahead of the winner, which a reader will ask about."""
    sign, winning = 1 if named.metric.higher_is_better else -1, named.recommendation.value
    return [
        each
        for each in settings
        if each.outcome.code in SOUND_FIGURES
        and each.value is not None
        and winning is not None
        and sign * each.value > sign * winning
    ]


def _better_but_ruled_out(named: NamedSettings, settings: list[Setting]) -> str:
    if not (better := _with_better_figures(named, settings)):
        return ""
    figure = named.metric.text(better[0].value)
    if not better[1:]:
        return f"One setting reaches {figure}, but {faults(better)}."
    bound = "up" if named.metric.higher_is_better else "down"
    return f"{len(better)} settings beat the winner, with {bound} to {figure}, but {faults(better)}."


def _fault(setting: Setting) -> str:
    fault, details = FAULTS.get(setting.outcome.code, "did other work"), setting.outcome.details
    if limit := details.get("limit"):
        return f"{fault} on {limit_name(limit)}"
    return f"{fault} for {details['metric']}" if "metric" in details else fault


def faults(settings: Iterable[Setting]) -> str:
    """Say what these settings did, as in "missed the SLO on TPOT or lost accuracy"."""
    return listed(list(dict.fromkeys(map(_fault, settings))), "or")


def count_faults(settings: list[Setting]) -> str:
    """Count the settings by their fault, as in "3 settings missed the SLO on TTFT and 1 did not run"."""
    (first, count), *rest = Counter(map(_fault, settings)).most_common()
    if rest:
        return listed([f"{counted(count, 'setting')} {first}", *(f"{n} {what}" for what, n in rest)], "and")
    latencies = [ms for each in settings if (ms := each.outcome.details.get("latency_ms"))]
    closest = f" (at best {number(min(latencies))} ms)" if latencies else ""
    return f"{f'All {count} settings' if count > 1 else 'The one setting'} {first}{closest}"


def settings_table(named: NamedSettings) -> Table:
    entries = (
        {
            "Engine": named.family(each),
            "Settings": values_text(named.choices(each)),
            "Load": values_text(each.load) if named.load_varies else "",
            named.metric.axis: number(each.value),
            "SLO met": NOTHING if each.attainment is None else share_text(each.attainment),
            "Outcome": outcome_label(each),
            "Why": each.outcome.text,
        }
        for each in named.recommendation.settings
    )
    return Table.of(f"Every setting of {named.recommendation.test_name}, and why it won or lost", entries)
