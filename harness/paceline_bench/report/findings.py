"""What a report says, as sentences and tables of plain text. The page and the Markdown both show these."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from paceline_bench.compare.answers import Flips
from paceline_bench.compare.rankings import baseline, by_case, unfaithful
from paceline_bench.compare.speed import times
from paceline_bench.report.roofline import CEILINGS_READ_LOW
from paceline_bench.report.run import Run
from paceline_bench.results.headlines import describe, score_text, value_of
from paceline_bench.results.records import QUALITY_TYPES
from paceline_bench.results.rows import Row
from paceline_bench.results.statistics import significant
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
CUT = "{cut_answers} at {max_answer_tokens} tokens"


def answer(run: Run) -> dict[str, str]:
    """For each engine, a few sentences: where it leads, by how much, and how right it is."""
    rows, said, speeds = run.summary.rows, {}, _speed_sentences(run)
    unlike = {row.id for flips in run.flips if flips.mismatches for row in (flips.first, flips.second)}
    for engine in dict.fromkeys(row.engine for row in rows):
        own, parts = [row for row in rows if row.engine == engine], speeds.get(engine, [])
        if unfaithful(own):
            parts.append("Failed the fidelity test, so its speed is not ranked")
        for row in [row for row in own if row.type in QUALITY_TYPES and row.valid][:4]:
            name = row.type.capitalize() + (f" ({row.case})" if row.case != row.type else "")
            parts.append(f"{name}: {result_text(row)}" + (", not like for like" if row.id in unlike else ""))
        for status in ("invalid", "skipped"):
            if count := sum(row.status == status for row in own):
                parts.append(f"{count} of {len(own)} rows {status}")
        said[engine] = ". ".join(parts or ["Timed, with no other engine to compare"]) + "."
    return said


def _speed_sentences(run: Run) -> dict[str, list[str]]:
    contested = [ranking for ranking in run.rankings if ranking.leads]
    base, ratios, said = baseline(contested, run.summary.rows), defaultdict(list), {}
    for speedup in (speedup for ranking in contested for speedup in ranking.over(base)):
        ratios[speedup.row.engine].append(speedup.ratio.value)
    for engine, entered in Counter(row.engine for ranking in contested for row in ranking.ranked).items():
        wins = [ranking.leads[0] for ranking in contested if ranking.ranked[0].engine == engine]
        record = f"Fastest in {len(wins)} of {entered} comparisons"
        if wins and all(win.ratio.interval is None for win in wins):
            record += " (one repeat, so untested)"
        elif unclear := sum(not win.significant for win in wins):
            record += f" ({unclear} within the noise)"
        said[engine] = [record]
        if ratios[engine]:
            bounds = dict.fromkeys(times(pick(ratios[engine])) for pick in (min, max))
            said[engine].append(f"{' to '.join(bounds)} the speed of {base}")
    return said


def result_text(row: Row) -> str:
    """The result of an accuracy or fidelity row, in a few words."""
    found = row.metrics
    if "score" in found:
        metric, bounds = found["score_metric"], row.shown_score.interval
        interval = f" ({'–'.join(score_text(bound, metric) for bound in bounds)})" if bounds else ""
        return score_text(found["score"], metric) + interval
    if "mean_error" in found:
        return f"{'passed' if row.valid else 'failed'}, top-1 agreement {percent(found['top1_agreement'])}"
    return NOTHING


def gist(rows: list[Row]) -> list[str]:
    """The rows' notes in a few words each: once only."""
    return list(dict.fromkeys(remark.short_text for row in rows for remark in row.remarks))


def ratio_caption(run: Run) -> str:
    if any(lead.ratio.interval for ranking in run.rankings for lead in ranking.leads):
        return "Brackets hold 95% intervals from the repeats. “Faster” allows for the number of comparisons."
    return "With one repeat, nothing tells a lead from noise."


def ratios_table(run: Run) -> Table:
    entries = (
        {
            "Test": lead.row.case,
            "Metric": describe(lead.metric).axis,
            "Fastest": f"{lead.row.engine}: {number(lead.row.metrics[lead.metric])}",
            "Against": f"{lead.other.engine}: {number(lead.other.metrics[lead.metric])}",
            "Speed ratio": lead.text,
            "Verdict": lead.verdict,
            "Notes": "; ".join(gist([lead.row, lead.other])),
        }
        for ranking in run.rankings
        for lead in ranking.leads
    )
    return Table.of("Who is fastest", entries, ratio_caption(run))


def problems_table(run: Run) -> Table:
    """Rows with the same trouble, such as a server that did not start, share a line."""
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
            "Metric": f"{found['task']}: {found['score_metric']}",
            "Questions": number(found["questions"]),
            "Cut answers": CUT.format_map(found) if "cut_answers" in found else NOTHING,
            "Prompt tokens": number(found.get("prompt_tokens")),
            "Route": found["asked_through"],
            "Chat template": found["chat_template"],
        }
        for row in _case_by_case(run)
        if "score" in (found := row.metrics)
    )
    return Table.of("Accuracy", entries, "Brackets hold 95% intervals over the questions.")


def flips_table(run: Run) -> Table:
    def entry(flips: Flips, clear: bool) -> dict[str, str]:
        leader = flips.first if flips.first_leads else flips.second
        verdict = f"{leader.engine} is more accurate" if clear else "no clear difference"
        return {
            "Test": flips.first.case,
            "A": flips.first.engine,
            "B": flips.second.engine,
            "Only A right": str(len(flips.first_better)),
            "Only B right": str(len(flips.second_better)),
            "Of": str(flips.shared),
            "p": NOTHING if flips.p_value is None else f"{min(1, 2 * flips.p_value):.2g}",
            "Verdict": f"not like for like: {'; '.join(flips.mismatches)}" if flips.mismatches else verdict,
        }

    found = [flips for flips in run.flips if flips.shared or flips.mismatches]
    entries = map(entry, found, significant([flips.p_value for flips in found]))
    return Table.of("Question by question", entries, "p is McNemar's exact test, two-sided.")


def fidelity_table(run: Run) -> Table:
    def entry(row: Row) -> dict[str, str]:
        found = row.metrics
        return {
            "Test": row.case,
            "Engine": row.engine,
            "Verdict": "passed" if row.valid else "failed",
            "Held to": found["held_to"],
            "Mean error": number(found["mean_error"]),
            "Limit": number(found["error_limit"]),
            "Top-1, generated": percent(found["top1_agreement"]),
            "Top-1, timed replies": percent(found.get("timed_top1_agreement")),
            "Top-1, text": percent(found.get("text_top1_agreement")),
            "Perplexity": f"{found['perplexity']:.3f}" if "perplexity" in found else NOTHING,
            "Over float32's": f"{found['perplexity_ratio']:.3f}×" if "perplexity" in found else NOTHING,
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
            "Precision": " ".join(filter(None, (server.dtype, server.quantization))),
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
