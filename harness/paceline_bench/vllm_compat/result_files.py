"""Writes rows as vLLM's result files, and reads vLLM's result files as rows."""

import json
import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import refuse_existing, write_new
from paceline_bench.results.records import GENERATING, ServerFacts, file_stem
from paceline_bench.results.remarks import UNCLASSIFIED, Remark
from paceline_bench.results.request_columns import Requests
from paceline_bench.results.rows import Provenance, Row, Summary, status_fields
from paceline_bench.userfiles import parse_json, read_text

Json = dict[str, Any]
DATE = "%Y%m%d-%H%M%S"
BACKENDS = {
    "vllm": "completions",
    "openai": "completions",
    "openai-chat": "chat",
    "openai-responses": "responses",
    "anthropic-messages": "messages",
    "openai-embeddings": "embeddings",
    "openai-audio": "transcriptions",
    "vllm-rerank": "rerank",
}
BACKEND_OF = {endpoint: backend for backend, endpoint in BACKENDS.items()}
THROUGHPUT_KEYS = {
    "elapsed_time": "duration",
    "num_requests": "completed",
    "requests_per_second": "request_throughput",
    "tokens_per_second": "total_token_throughput",
}
"""A row's names for the keys of `vllm bench throughput`."""
SERVE_METRIC = re.compile(
    r"duration|completed|failed|rtfx|total_\w+|\w+_(throughput|goodput)|\w[\w.]*_ms|max_\w+_(requests|per_s)"
    r"|spec_decode_\w+"
)
"""The metrics that a row and a result of `vllm bench serve` name alike."""
OTHER_FIGURES = ("num_prompts", "max_concurrency", "avg_latency", *THROUGHPUT_KEYS)
LOAD_SETTINGS = ("num_prompts", "burstiness", "ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps")
"""What a converted row keeps of its load, besides the rate and the concurrency."""


def to_vllm(row: Row, run: Provenance) -> Json:
    """Return a timed row under vLLM's keys, followed by the harness's verdict on it."""
    metrics = row.metrics
    verdict = {"timed": row.timed, "valid": row.valid, "problems": row.problems, "notes": row.notes}
    if row.type == "latency":
        return {key: metrics.get(key) for key in ("avg_latency", "latencies", "percentiles")} | verdict
    if row.type == "throughput":
        tokens = (
            metrics.get("total_num_tokens") or metrics["total_input_tokens"] + metrics["total_output_tokens"]
        )
        return (
            {theirs: metrics[ours] for theirs, ours in THROUGHPUT_KEYS.items()}
            | {"total_num_tokens": tokens}
            | verdict
        )
    test = run.stored_test(row.test_name)
    backend = BACKEND_OF[row.endpoint or "completions"]
    settings = {
        "date": datetime.fromisoformat(run.started).astimezone().strftime(DATE),
        "backend": backend,
        "endpoint_type": backend,
        "label": row.engine,
        "model_id": row.model,
        "tokenizer_id": test.get("tokenizer") or run.suite.get("tokenizer", row.model),
        "num_prompts": metrics.get("completed", 0) + metrics.get("failed", 0),
        "request_rate": row.swept.get("qps", metrics.get("target_qps") or "inf"),
        "burstiness": test.get("burstiness", 1.0),
        "max_concurrency": row.swept.get("concurrency"),
    }
    if ramp := test.get("ramp"):
        settings["ramp_up_strategy"] = ramp["shape"]
        settings |= {f"ramp_up_{end}_rps": ramp[f"{end}_qps"] for end in ("start", "end")}
    settings |= {key: metrics[key] for key in LOAD_SETTINGS if key in metrics}
    return settings | {key: value for key, value in metrics.items() if SERVE_METRIC.fullmatch(key)} | verdict


def per_request_details(requests: Requests) -> Json:
    """Return the lists that `--save-detailed` adds."""
    return {
        "input_lens": requests.input_tokens.tolist(),
        "output_lens": requests.output_tokens.tolist(),
        "ttfts": np.nan_to_num(requests.ttft).tolist(),
        "itls": [gaps.tolist() for gaps in requests.gaps_by_request],
        "start_times": np.nan_to_num(requests.sent).tolist(),
        "errors": requests.error.tolist(),
    }


def _file_name(row: Row, result: Json, with_engine: bool) -> str:
    """Return the name, without a suffix, that vLLM's scripts would give this result."""
    name = f"{row.engine}_{row.test_name}" if with_engine else row.test_name
    if row.type == "serving":
        name += f"_qps_{row.swept.get('qps', 'ramp' if 'ramp_up_strategy' in result else 'trace')}"
        name += (
            f"_concurrency_{result['max_concurrency'] or result['num_prompts'] // max(1, len(row.repeats))}"
        )
    return re.sub(r"[^\w.=-]+", "-", name).lstrip(".")


def export(summary: Summary, folder: Path) -> list[Path]:
    """Write a `.json` and a `.commands` file for each valid timed row, and return the `.json` files.

    Invalid rows are left out, since vLLM's tools would show their figures like any others.
    """
    rows = [row for row in summary.rows if row.valid and row.type in ("serving", "latency", "throughput")]
    results = []
    for row in rows:
        try:
            results.append(to_vllm(row, summary.run))
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"summary.json is damaged: {row.id} cannot be converted ({error!r})") from None
    several = len({row.engine for row in rows}) > 1
    names = [_file_name(row, result, several) for row, result in zip(rows, results, strict=True)]
    files, uses = {}, Counter(names)
    for row, result, name in zip(rows, results, names, strict=True):
        stem = name if uses[name] == 1 else f"{name}_{file_stem(row.id)[-6:]}"
        commands = {
            "server_command": " ".join(row.server.command or ()),
            "client_command" if row.type == "serving" else f"{row.type}_command": summary.run.command,
            "gpu_type": "\n".join(gpu.name for gpu in summary.run.hardware.gpus) or "cpu",
            "engine": row.engine,
            "row": row.id,  # vLLM's names and keys leave out a swept batch size or length.
        }
        files[folder / f"{stem}.commands"] = json.dumps(commands, indent=1)
        files[folder / f"{stem}.json"] = json.dumps(result) + "\n"
    for path in files:
        refuse_existing(path)
    written = [write_new(path, text.encode()) for path, text in files.items()]
    return [path for path in written if path.suffix == ".json"]


def read_results(paths: list[Path], engine: str, model: str) -> Summary:
    """Return a row for each result in these files. `model` is for the results that name none."""
    rows, started, seen = [], [], Counter[str]()
    for path in paths:
        for result in _results_in(path):
            try:
                _check_figures(result)
                rows.append(_row(result, path.stem, engine, model, seen))
                date = datetime.strptime(result["date"], DATE) if "date" in result else None
            except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
                why = f"{error} is missing" if isinstance(error, KeyError) else error
                raise BadInput(f"{path} is not a result of `vllm bench`: {why}") from None
            started.append((date or datetime.fromtimestamp(path.stat().st_mtime)).astimezone(UTC))
    run = Provenance(name=paths[0].absolute().parent.name, started=min(started).isoformat(timespec="seconds"))
    return Summary(run=run, rows=rows)


def _results_in(path: Path) -> list[Json]:
    """A file holds one result, or one on each line if `--append-result` wrote it."""
    text = read_text(path).strip()
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    one_a_line = lines and all(line.startswith("{") and line.endswith("}") for line in lines)
    return [parse_json(part, path) for part in (lines if one_a_line else [text])]


def _check_figures(result: Any) -> None:
    """Refuse a figure that is no number, which a report would show as not measured."""
    if not isinstance(result, dict):
        raise TypeError("it should be one JSON object, or one on each line")
    for key, value in result.items():
        is_figure = key in OTHER_FIGURES or SERVE_METRIC.fullmatch(key)
        if is_figure and isinstance(value, str):
            raise TypeError(f"{key} should be a number (found {value!r:.60})")


def _row(result: Json, stem: str, engine: str, model: str, seen: Counter[str]) -> Row:
    """Convert one result. `seen` counts the cases so far, since a file may hold the same load twice."""
    problems = [Remark.of(UNCLASSIFIED, text) for text in result.get("problems", ())]
    text = "Read from a vLLM result file, which does not say whether outputs reached their length."
    # A file that `export` wrote has its row's notes, such as that its acceptance was synthetic.
    notes = [Remark.from_version_1(note) for note in result.get("notes", ()) if note != text]
    notes.append(Remark.of("read_from_vllm", text))
    fields: Json = {"endpoint": "completions", "timed": result.get("timed", "in_process"), "swept": {}}
    if "avg_latency" in result:
        fields |= {key: result[key] for key in ("avg_latency", "latencies", "percentiles") if key in result}
        fields |= {"type": "latency", "headline": ["avg_latency"]}
    elif "tokens_per_second" in result:
        names = THROUGHPUT_KEYS | {"total_num_tokens": "total_num_tokens"}
        fields |= {ours: result[theirs] for theirs, ours in names.items()}
        fields |= {"type": "throughput", "headline": ["total_token_throughput"]}
    else:
        fields |= _serving_fields(result, is_trace="_qps_trace" in stem)
        if failed := fields.get("failed"):
            text = f"{failed} of {fields['completed'] + failed} requests failed."
            problems = problems or [Remark.of("requests_failed", text, count=failed)]
        elif failed is None:
            notes.append(Remark.of("failures_unknown", "The file does not say whether any request failed."))

    name = re.sub(r"_qps_.*|-\d{8}-\d{6}$", "", stem)  # With its date, no two runs would share a row.
    labels = [f"{key}={value}" for key, value in fields["swept"].items() if value not in (None, "inf")]
    seen[load := f"{name}/{labels}"] += 1
    # Percentiles cannot be pooled, so a repeated load is a row of its own.
    labels += [f"result={seen[load]}"] if seen[load] > 1 else []
    case = f"{name}/{','.join(labels)}" if labels else name
    return Row(
        id=f"{engine}/{case}",
        case=case,
        engine=engine,
        test_name=name,
        model=result.get("model_id") or model,
        server=ServerFacts(kind=engine),
        **status_fields(problems, notes),
        **fields | fields["swept"],
    )


def _serving_fields(result: Json, is_trace: bool) -> Json:
    result = {key.rstrip(":"): value for key, value in result.items()}  # Older files have `request_goodput:`.
    metrics = {key: value for key, value in result.items() if SERVE_METRIC.fullmatch(key)}
    rate, cap, sent = float(result["request_rate"]), result.get("max_concurrency"), result.get("num_prompts")
    if not metrics:
        raise KeyError("duration")
    if (completed := _completed(result)) is not None:
        metrics["completed"] = completed
        if sent is not None:
            metrics.setdefault("failed", sent - completed)

    swept: Json = {}
    if not (is_trace or "ramp_up_strategy" in result):  # Neither keeps to one rate.
        swept["qps"] = "inf" if np.isinf(rate) else int(rate) if rate.is_integer() else rate
    # vLLM's scripts write "no cap" as a cap of all the prompts.
    swept["concurrency"] = cap if cap and (sent is None or cap < sent) else None
    settings = {key: result[key] for key in LOAD_SETTINGS if key in result}
    endpoint = BACKENDS.get(result.get("backend", ""), "completions")
    row = {"type": "serving", "timed": "http", "endpoint": endpoint, "swept": swept}
    saturates = swept.get("qps") == "inf"
    if endpoint in GENERATING:
        row["headline"] = ["output_throughput"] if saturates else ["median_ttft_ms", "median_tpot_ms"]
    else:
        row["headline"] = ["request_throughput"] if saturates else ["median_e2el_ms"]
    return metrics | settings | row


def _completed(result: Json) -> int | None:
    """Return how many requests succeeded. Where a file lacks the count, other figures may give it."""
    if result.get("completed") is not None:
        return result["completed"]
    if result.get("failed") is not None:
        return result["num_prompts"] - result["failed"]
    if result.get("request_throughput") is not None and result.get("duration"):
        return round(result["request_throughput"] * result["duration"])
    return None
