"""What a report says, as sentences and tables of plain text. The page and the Markdown both show these."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from paceline_bench.comparisons.comparison import Comparison, engine_name, times
from paceline_bench.comparisons.measurement import failed_fidelity
from paceline_bench.comparisons.rankings import named_baseline
from paceline_bench.goal.axes import axes_of
from paceline_bench.report.roofline import CEILINGS_READ_LOW
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import PERCENTAGES, describe, score_text, value_of
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row, by_case
from paceline_bench.table import NOTHING, Table, number, percent

MAX_OPENING_LINES = 8
TIMED_COLUMNS = (
    *("output_throughput", "request_throughput", "request_goodput", "slo_attainment"),
    *("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_itl_ms", "median_e2el_ms"),
    *("median_injected_ttft_ms", "joules_per_token", "cost_per_million_tokens"),
)
SESSION_COLUMNS = (
    *("median_session_ms", "p99_session_ms", "median_first_turn_ttft_ms", "median_later_turn_ttft_ms"),
    *("cache_hit_rate", "ideal_cache_hit_rate", "cache_efficiency"),
)
SERVER_COLUMNS = (
    *("peak_memory_mib", "peak_gpu_memory_mib", "peak_kv_cache_usage", "max_waiting_requests"),
    *("prefix_cache_hit_rate", "external_cache_hit_rate", "acceptance_rate", "mean_accepted_length"),
)


def opening_lines(run: Run) -> dict[str, str]:
    """Return the engines' summaries. Of a large sweep, only each engine's fastest variant has one."""
    said = engine_summaries(run)
    rows = {row.engine: row for row in run.summary.rows}
    if len(said) <= MAX_OPENING_LINES:
        return {engine_name(rows[engine]): text for engine, text in said.items()}
    places = Counter[str]()
    for ranking in run.rankings:
        places.update({row.engine: len(ranking.rows) - place for place, row in enumerate(ranking.rows)})
    variants = defaultdict(list)
    for engine, row in rows.items():
        variants[axes_of(row).family].append(engine)
    lines = {}
    for engines in variants.values():
        best = max(engines, key=places.__getitem__)
        of_many = f"The best placed of its {len(engines)} settings. " if engines[1:] and places[best] else ""
        lines[engine_name(rows[best])] = of_many + said[best]
    return lines


def engine_summaries(run: Run) -> dict[str, str]:
    """Return a few sentences for each engine: where it leads, by how much, and how accurate it is."""
    rows, said, speeds = run.summary.rows, {}, _speed_sentences(run)
    unlike = {
        row.id
        for each in run.accuracy_comparisons
        if not each.comparable
        for row in (each.row, each.baseline)
    }
    for engine in dict.fromkeys(row.engine for row in rows):
        own, parts = [row for row in rows if row.engine == engine], speeds.get(engine, [])
        if failed_fidelity(own):
            parts.append("Failed the fidelity test, so its speed is not ranked")
        for row in [row for row in own if row.type in QUALITY_TYPES and row.valid][:4]:
            name = row.type.replace("_", " ").capitalize() + (
                f" ({row.case})" if row.case != row.type else ""
            )
            parts.append(f"{name}: {result_text(row)}" + (", not like for like" if row.id in unlike else ""))
        for status in ("invalid", "skipped"):
            if count := sum(row.status == status for row in own):
                parts.append(f"{count} of {len(own)} rows {status}")
        said[engine] = ". ".join(parts or ["Timed, with no other engine to compare"]) + "."
    return said


def _speed_sentences(run: Run) -> dict[str, list[str]]:
    with_rivals = [ranking for ranking in run.rankings if ranking.leads]
    said: dict[str, list[str]] = defaultdict(list)
    for engine, entered in Counter(row.engine for ranking in with_rivals for row in ranking.rows).items():
        wins = [ranking.leads[0] for ranking in with_rivals if ranking.rows[0].engine == engine]
        verdicts = Counter(win.verdict for win in wins)
        doubts = [
            f"{verdicts[verdict]} {words}"
            for verdict, words in (("cannot tell", "untested"), ("no clear difference", "within the noise"))
            if verdicts[verdict]
        ]
        said[engine].append(
            f"Fastest in {len(wins)} of {entered} comparisons" + f" ({', '.join(doubts)})" * bool(doubts)
        )
    ratios = defaultdict(list)
    for each in (each for ranking in with_rivals for each in ranking.against(run.baseline)):
        if each.ratio:
            ratios[each.row.engine, *each.labels].append(each.ratio.value)
    for (engine, label, baseline), values in ratios.items():
        bounds = " to ".join(dict.fromkeys(map(times, (min(values), max(values)))))
        said[engine].append(
            (f"{label} has " if label != engine else "") + f"{bounds} the speed of {baseline}"
        )
    for engine, count in Counter(engine for engine, _, _ in _unranked(run)).items():
        said[engine].append(f"Left out of {count} comparisons")
    return said


def _unranked(run: Run) -> Iterator[tuple[str, str, str]]:
    """Yield the engine, the case and the reason, for each sound row that a ranking leaves out."""
    wrong = failed_fidelity(run.summary.rows)
    sound = {(r.engine, r.case) for r in run.summary.rows if r.valid and (r.engine, r.model) not in wrong}
    for ranking in run.rankings:
        for engine, why in ranking.left_out.items():
            if (engine, ranking.case) in sound:
                yield engine, ranking.case, why


def result_text(row: Row) -> str:
    """Return the result of an accuracy or fidelity row in a few words."""
    found = row.metrics
    if "score" in found:
        metric, bounds = found["score_metric"], row.shown_score.interval
        interval = f" ({'–'.join(score_text(bound, metric) for bound in bounds)})" if bounds else ""
        return score_text(found["score"], metric) + interval
    if "mean_error" in found:
        return (
            f"{'passed' if row.valid else 'failed'}, top-1 agreement {percent(found.get('top1_agreement'))}"
        )
    return NOTHING


def short_notes(rows: list[Row]) -> list[str]:
    """Return each distinct note of the rows in a few words."""
    return list(dict.fromkeys(remark.short_text for row in rows for remark in row.remarks))


def ratio_caption(run: Run) -> str:
    shown = [each for ranking in run.rankings for each in ranking.ratios]
    said = []
    if any(each.ratio and each.ratio.interval for each in shown):
        said.append("Brackets hold 95% intervals. A verdict allows for the number of comparisons.")
    if reasons := dict.fromkeys(each.obstacle.text for each in shown if each.obstacle):
        said.append(f"A ratio without brackets has no interval: {'; '.join(reasons)}.")
    return " ".join(said)


def ratios_table(run: Run) -> Table:
    baseline = named_baseline(run.summary)
    entries = (
        {
            "Test": each.row.case,
            "Metric": each.described.axis,
            "Engine" if baseline else "Fastest": f"{each.labels[0]}: {each.value_text(each.row)}",
            "Against": f"{each.labels[1]}: {each.value_text(each.baseline)}",
            "Speed ratio": each.ratio_text,
            "Verdict": each.verdict,
            "Notes": "; ".join(short_notes([each.row, each.baseline])),
        }
        for ranking in run.rankings
        for each in ranking.ratios
    )
    return Table.of(
        f"Speed against {baseline}" if baseline else "Who is fastest", entries, ratio_caption(run)
    )


def unranked_table(run: Run) -> Table:
    lines = [list(line) for line in dict.fromkeys(_unranked(run))]
    return Table("Not compared", ["Engine", "Test", "Why"], lines, "These rows are valid, but get no ratio.")


def _case_by_case(run: Run) -> list[Row]:
    return [row for rows in by_case(run.summary.rows).values() for row in rows]


def _figures(row: Row, names: Iterable[str]) -> dict[str, str]:
    return {
        describe(name).axis: (percent if name in PERCENTAGES else number)(value_of(row.metrics, name))
        for name in names
    }


def _filled(template: str, row: Row) -> str:
    """Fill in a template from a row's metrics, or return a dash if one of them is missing."""
    try:
        return template.format_map({key: value for key, value in row.metrics.items() if value is not None})
    except KeyError:
        return NOTHING


def _mean_lengths_text(row: Row) -> str:
    lengths = row.mean_lengths
    return f"{lengths['prompt']:,.0f} / {lengths.get('output', 0):,.0f}" if "prompt" in lengths else NOTHING


def timings_table(run: Run) -> Table:
    rows = [row for row in _case_by_case(run) if row.type not in QUALITY_TYPES]
    below = "≤" if run.ceilings_read_low else ""
    headlines = [name for row in rows for name in row.headline if name not in TIMED_COLUMNS]
    columns = dict.fromkeys([*headlines, *TIMED_COLUMNS])
    any_invalid = any(row.status == "invalid" for row in rows)

    def entry(row: Row) -> dict[str, str]:
        return {
            "Test": row.case,
            "Engine": engine_name(row),
            "Status": row.status if any_invalid else "",
            **_figures(row, columns),
            "Roofline": below + percent(run.shares[row.id]) if row.id in run.shares else NOTHING,
            "Requests": number(value_of(row.metrics, "completed")),
            "Tokens in / out": _mean_lengths_text(row),
        }

    caption = ""
    if any("completed" in row.metrics for row in rows):
        caption += "Latencies run from the send, and leave out any wait in the client. "
    if run.shares:
        caption += "Roofline: the least time that this machine allows for the work, over the time taken. "
        caption += CEILINGS_READ_LOW if below else ""
    return Table.of("Timings", (entry(row) for row in rows if row.status != "skipped"), caption)


def sessions_table(run: Run) -> Table:
    entries = (
        {"Test": row.case, "Engine": engine_name(row), "Sessions": number(row.metrics["completed_sessions"])}
        | _figures(row, SESSION_COLUMNS)
        for row in _case_by_case(run)
        if row.valid and "completed_sessions" in row.metrics
    )
    return Table.of("Sessions", entries, "The ideal hit rate is that of a prefix cache that never evicts.")


def resources_table(run: Run) -> Table:
    entries = (
        {"Test": row.case, "Engine": engine_name(row)} | _figures(row, SERVER_COLUMNS)
        for row in _case_by_case(run)
        if row.valid and any(name in row.metrics for name in SERVER_COLUMNS)
    )
    caption = "Rates are from the server's own counters. An accepted length includes the step's own token."
    return Table.of("Memory, cache and drafts", entries, caption)


def accuracy_table(run: Run) -> Table:
    entries = (
        {
            "Test": row.case,
            "Engine": engine_name(row),
            "Score": result_text(row) if row.valid else "invalid",
            "Metric": f"{found.get('task', row.test_name)}: {found['score_metric']}",
            "Questions": number(found.get("questions")),
            "Cut answers": _filled("{cut_answers} at {max_answer_tokens} tokens", row),
            "Prompt tokens": number(found.get("prompt_tokens")),
            "Route": found.get("asked_through") or NOTHING,
            "Chat template": found.get("chat_template") or NOTHING,
        }
        for row in _case_by_case(run)
        if "score" in (found := row.metrics)
    )
    return Table.of("Accuracy", entries, "Brackets hold 95% intervals over the questions.")


def tool_calls_table(run: Run) -> Table:
    entries = (
        {"Test": row.case, "Engine": engine_name(row)}
        | {
            name.replace("_", " ").capitalize(): f"{percent(score['value'])} of {score['questions']}"
            for name, score in row.metrics["scores"].items()
            if score["value"] is not None
        }
        for row in _case_by_case(run)
        if row.type == "tool_calls" and "scores" in row.metrics
    )
    return Table.of("Tool calls", entries, "Each check counts only the cases that it applies to.")


def discordant_pairs_table(run: Run) -> Table:
    def verdict(comparison: Comparison) -> str:
        if comparison.obstacle:
            return comparison.obstacle.text
        leader = comparison.baseline if comparison.worse_by > 0 else comparison.row
        return f"{leader.engine} is more accurate" if comparison.significant else comparison.verdict

    entries = (
        {
            "Test": each.row.case,
            "A": each.labels[0],
            "B": each.labels[1],
            "Only A right": str(len(answers.gained)),
            "Only B right": str(len(answers.lost)),
            "Of": str(answers.scored),
            "p": NOTHING if each.p_value is None else f"{each.p_value:.2g}",
            "Verdict": verdict(each),
        }
        for each in run.accuracy_comparisons
        if (answers := each.answers) and (answers.scored or not each.comparable)
    )
    return Table.of("Question by question", entries, "p is McNemar's exact test on the discordant pairs.")


def fidelity_table(run: Run) -> Table:
    def entry(row: Row) -> dict[str, str]:
        found = row.metrics
        return {
            "Test": row.case,
            "Engine": engine_name(row),
            "Verdict": "passed" if row.valid else "failed",
            "Held to": _filled("{held_to}", row),
            "Mean error": number(found["mean_error"]),
            "Limit": number(found.get("error_limit")),
            "Top-1, generated": percent(found.get("top1_agreement")),
            "Top-1, timed replies": percent(found.get("timed_top1_agreement")),
            "Top-1, text": percent(found.get("text_top1_agreement")),
            "Perplexity": _filled("{perplexity:.3f}", row),
            "Over float32's": _filled("{perplexity_ratio:.3f}×", row),
        }

    caption = "Against transformers in float32, on the same tokens. The error is in log-probability."
    return Table.of(
        "Fidelity", (entry(row) for row in run.summary.rows if "mean_error" in row.metrics), caption
    )
