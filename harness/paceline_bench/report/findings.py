"""What a report says, as sentences and tables of plain text. The page and the Markdown both show these."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from paceline_bench.comparisons.comparison import Comparison, times
from paceline_bench.comparisons.measurement import failed_fidelity
from paceline_bench.comparisons.rankings import by_case, named_baseline
from paceline_bench.report.roofline import CEILINGS_READ_LOW
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import describe, score_text, value_of
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row
from paceline_bench.table import NOTHING, Table, number, percent

TIMED_COLUMNS = (
    *("output_throughput", "request_throughput", "request_goodput"),
    *("median_ttft_ms", "p99_ttft_ms", "median_tpot_ms", "p99_itl_ms", "median_e2el_ms"),
    *("joules_per_token", "cost_per_million_tokens"),
)
SERVER_COLUMNS = (
    *("peak_memory_mib", "peak_gpu_memory_mib"),
    *("prefix_cache_hit_rate", "external_cache_hit_rate", "acceptance_rate", "mean_accepted_length"),
)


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


def problems_table(run: Run) -> Table:
    """List the invalid and skipped rows. Those with one cause, such as a failed start, share a line."""
    cases: dict[tuple[str, str, str], list[str]] = {}
    for row in sorted((row for row in run.summary.rows if not row.valid), key=lambda row: row.status):
        cases.setdefault((row.engine, row.status, " ".join(row.problems or row.notes)), []).append(row.case)
    entries = (
        {"Engine": engine, "Tests": "; ".join(names), "Status": status, "Why": why}
        for (engine, status, why), names in cases.items()
    )
    return Table.of("Invalid and skipped rows", entries, "No ratio is drawn from these.")


def _case_by_case(run: Run) -> list[Row]:
    return [row for rows in by_case(run.summary.rows).values() for row in rows]


def _figures(row: Row, names: Iterable[str]) -> dict[str, str]:
    return {describe(name).axis: number(value_of(row.metrics, name)) for name in names}


def _filled(template: str, row: Row) -> str:
    """Fill in a template from a row's metrics, or return a dash if one of them is missing."""
    try:
        return template.format_map({key: value for key, value in row.metrics.items() if value is not None})
    except KeyError:
        return NOTHING


def timings_table(run: Run) -> Table:
    rows = [row for row in _case_by_case(run) if row.type not in QUALITY_TYPES]
    below = "≤" if run.ceilings_read_low else ""
    headlines = [name for row in rows for name in row.headline if name not in TIMED_COLUMNS]
    columns = dict.fromkeys([*headlines, *TIMED_COLUMNS])
    any_invalid = any(row.status == "invalid" for row in rows)

    def entry(row: Row) -> dict[str, str]:
        completed = value_of(row.metrics, "completed")
        totals = [value_of(row.metrics, f"total_{side}_tokens") or 0 for side in ("input", "output")]
        return {
            "Test": row.case,
            "Engine": row.engine,
            "Status": row.status if any_invalid else "",
            **_figures(row, columns),
            "Roofline": below + percent(run.shares[row.id]) if row.id in run.shares else NOTHING,
            "Requests": number(completed),
            "Tokens in / out": " / ".join(f"{t / completed:,.0f}" for t in totals) if completed else NOTHING,
        }

    caption = ""
    if any("completed" in row.metrics for row in rows):
        caption += "Latencies run from the send, and leave out any wait in the client. "
    if run.shares:
        caption += "Roofline: the least time that this machine allows for the work, over the time taken. "
        caption += CEILINGS_READ_LOW if below else ""
    return Table.of("Timings", (entry(row) for row in rows if row.status != "skipped"), caption)


def resources_table(run: Run) -> Table:
    entries = (
        {"Test": row.case, "Engine": row.engine} | _figures(row, SERVER_COLUMNS)
        for row in _case_by_case(run)
        if row.valid and any(name in row.metrics for name in SERVER_COLUMNS)
    )
    caption = "Rates are from the server's own counters. An accepted length includes the step's own token."
    return Table.of("Memory, cache and drafts", entries, caption)


def accuracy_table(run: Run) -> Table:
    entries = (
        {
            "Test": row.case,
            "Engine": row.engine,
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
            "Engine": row.engine,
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


def notes_table(run: Run) -> Table:
    cases: dict[tuple[str, str], list[str]] = {}
    for row in run.summary.rows:
        for note in row.notes if row.status != "skipped" else []:
            cases.setdefault((row.engine, note), []).append(row.case)
    entries = (
        {"Engine": engine, "Tests": "; ".join(names), "Note": note} for (engine, note), names in cases.items()
    )
    return Table.of("Notes", entries)


def servers_table(run: Run) -> Table:
    entries = {
        (row.engine, row.model, server.log): {
            "Engine": row.engine,
            "Version": f"{server.kind} {server.version or ''}",
            "Model": row.model,
            "Node": server.node or "",
            "Precision": server.precision,
            "Ready (s)": number(server.ready_s),
            "KV tokens": number(server.kv_cache_tokens),
            "Started as": " ".join(server.command or [server.url or ""]),
        }
        for row in run.summary.rows
        if (server := row.server).command or server.url
    }
    return Table.of("Servers", entries.values())


def provenance(run: Run) -> Iterator[tuple[str, str]]:
    about, hardware, ceilings = run.summary.run, run.summary.run.hardware, run.ceilings
    yield "Started", about.started
    yield "Commit", about.commit or "unknown"
    yield (
        "Machine",
        f"{hardware.cpu}, {hardware.cores} cores, {hardware.memory_gib:.0f} GiB, {hardware.platform}",
    )
    if hardware.gpus:
        yield "GPUs", f"{', '.join(gpu.name for gpu in hardware.gpus)}; driver {hardware.driver}"
    for found in ceilings.devices.values():
        read, multiply = number(found.bytes_per_s / 1e9), number(found.flops_per_s / 1e12)
        yield "Ceilings", f"{found.name}: {read} GB/s, {multiply} TFLOP/s"
    for device, failure in ceilings.failures.items():
        yield "Ceilings", f"{device} was not measured: {failure}"
    yield "Versions", ", ".join(f"{name} {version}" for name, version in about.versions.items())
    yield "Repeats", f"{about.suite.get('repeats', 1)}, {about.suite.get('order', 'grouped')}"
