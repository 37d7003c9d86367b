"""Results under vLLM's file and key names, written and read."""

import json
import re
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.results.records import Requests, ServerFacts, file_stem
from paceline_bench.results.rows import Provenance, Row, Summary
from paceline_bench.userfiles import parse_json, read_text

Json = dict[str, Any]
DATE = "%Y%m%d-%H%M%S"
BACKENDS = {
    "vllm": "completions",
    "openai": "completions",
    "openai-chat": "chat",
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
METRIC = re.compile(
    r"duration|completed|failed|rtfx|total_\w+|\w+_(throughput|goodput)|\w[\w.]*_ms|max_\w+_(requests|per_s)"
)


def to_vllm(row: Row, run: Provenance) -> Json:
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
    test: Json = next((test for test in run.suite.get("tests", ()) if test["name"] == row.test_name), {})
    backend = BACKEND_OF[row.endpoint or "completions"]
    settings = {
        "date": datetime.fromisoformat(run.started).astimezone().strftime(DATE),
        "backend": backend,
        "endpoint_type": backend,
        "label": row.engine,
        "model_id": row.model,
        "tokenizer_id": run.suite.get("tokenizer", row.model),
        "num_prompts": metrics["completed"] + metrics["failed"],
        "request_rate": row.swept.get("qps", metrics.get("target_qps") or "inf"),
        "burstiness": test.get("burstiness", 1.0),
        "max_concurrency": row.swept.get("concurrency"),
    }
    if ramp := test.get("ramp"):
        settings["ramp_up_strategy"] = ramp["shape"]
        settings |= {f"ramp_up_{end}_rps": ramp[f"{end}_qps"] for end in ("start", "end")}
    return settings | {key: value for key, value in metrics.items() if METRIC.fullmatch(key)} | verdict


def details(requests: Requests) -> Json:
    """What `--save-detailed` adds."""
    gaps = np.split(requests.gaps, np.cumsum(requests.gap_counts)[:-1])
    return {
        "input_lens": requests.input_tokens.tolist(),
        "output_lens": requests.output_tokens.tolist(),
        "ttfts": np.nan_to_num(requests.ttft).tolist(),
        "itls": [each.tolist() for each in gaps],
        "start_times": np.nan_to_num(requests.sent).tolist(),
        "errors": requests.error.tolist(),
    }


def _file_name(row: Row, result: Json, with_engine: bool) -> str:
    name = f"{row.engine}_{row.test_name}" if with_engine else row.test_name
    if row.type == "serving":
        name += f"_qps_{row.swept.get('qps', 'ramp' if 'ramp_up_strategy' in result else 'trace')}"
        name += (
            f"_concurrency_{result['max_concurrency'] or result['num_prompts'] // max(1, len(row.repeats))}"
        )
    return re.sub(r"[^\w.=-]+", "-", name).lstrip(".")


def export(summary: Summary, folder: Path) -> list[Path]:
    """Valid rows only: vLLM's tools would show an invalid row's figures as any others."""
    rows = [row for row in summary.rows if row.valid and row.type in ("serving", "latency", "throughput")]
    results = []
    for row in rows:
        try:
            results.append(to_vllm(row, summary.run))
        except (KeyError, TypeError, ValueError) as error:
            raise BadInput(f"summary.json is damaged: {row.id} cannot be converted ({error!r})") from None
    several = len({row.engine for row in rows}) > 1
    names = [_file_name(row, result, several) for row, result in zip(rows, results, strict=True)]
    folder.mkdir(parents=True, exist_ok=True)
    written, uses = [], Counter(names)
    for row, result, name in zip(rows, results, names, strict=True):
        stem = name if uses[name] == 1 else f"{name}_{file_stem(row.id)[-6:]}"
        commands = {
            "server_command": " ".join(row.server.command or ()),
            "client_command" if row.type == "serving" else f"{row.type}_command": summary.run.command,
            "gpu_type": "\n".join(gpu.name for gpu in summary.run.hardware.gpus) or "cpu",
            "engine": row.engine,
        }
        (folder / f"{stem}.commands").write_text(json.dumps(commands, indent=1))
        written.append(folder / f"{stem}.json")
        written[-1].write_text(json.dumps(result) + "\n")
    return written


def _row(result: Json, stem: str, engine: str, model: str) -> Row:
    fields: Json = {"endpoint": "completions", "timed": result.get("timed", "in_process"), "swept": {}}
    name, problems = re.sub(r"_qps_.*", "", stem), list(result.get("problems", ()))
    if "avg_latency" in result:
        fields |= {key: result[key] for key in ("avg_latency", "latencies", "percentiles")}
        fields |= {"type": "latency", "headline": ["avg_latency"]}
    elif "tokens_per_second" in result:
        fields |= {ours: result[theirs] for theirs, ours in THROUGHPUT_KEYS.items()}
        fields |= {"type": "throughput", "headline": ["total_token_throughput"]}
        fields["total_num_tokens"] = result["total_num_tokens"]
    else:
        fields |= {
            key.rstrip(":"): value for key, value in result.items() if METRIC.fullmatch(key.rstrip(":"))
        }
        rate, cap, sent = float(result["request_rate"]), result.get("max_concurrency"), result["num_prompts"]
        qps = "inf" if np.isinf(rate) else int(rate) if rate.is_integer() else rate
        fields["swept"] = {"qps": qps, "concurrency": cap if cap and cap < sent else None}
        if "ramp_up_strategy" in result or "_qps_trace" in stem:  # Neither keeps to one rate.
            del fields["swept"]["qps"]
        fields["endpoint"] = BACKENDS.get(result.get("backend", ""), "completions")
        latencies = ["median_ttft_ms", "median_tpot_ms"]
        fields |= {
            "type": "serving",
            "timed": "http",
            "headline": ["output_throughput"] if fields["swept"].get("qps") == "inf" else latencies,
        }
        if failed := fields.setdefault("failed", sent - result["completed"]):
            problems.append(f"{failed} of {sent} requests failed.")
    label = ",".join(f"{key}={value}" for key, value in fields["swept"].items() if value not in (None, "inf"))
    case = f"{name}/{label}" if label else name
    return Row(
        id=f"{engine}/{case}",
        case=case,
        engine=engine,
        test_name=name,
        model=result.get("model_id", model),
        status="invalid" if problems else "ok",
        valid=not problems,
        problems=problems,
        notes=["Read from a vLLM result file, which does not say whether outputs reached their length."],
        server=ServerFacts(kind=engine),
        **fields | fields["swept"],
    )


def read_results(paths: list[Path], engine: str, model: str) -> Summary:
    """A file may hold several results, one a line."""
    rows: dict[str, Row] = {}
    started = []
    for path in paths:
        text = read_text(path).strip()
        lines = [line for line in text.splitlines() if line.strip()]
        for part in (
            lines if lines and all(line.strip()[0] + line.strip()[-1] == "{}" for line in lines) else [text]
        ):
            result = parse_json(part, path)
            try:
                row = _row(result, path.stem, engine, model)
                date = datetime.strptime(result["date"], DATE) if "date" in result else None
            except (KeyError, TypeError, ValueError, AttributeError) as error:
                raise BadInput(
                    f"{path} is not a result of `vllm bench`: {error} is missing or wrong"
                ) from None
            if rows.setdefault(row.id, row) is not row:
                raise BadInput(f"{path} holds a second result for {row.case}; convert each run by itself")
            started.append((date or datetime.fromtimestamp(path.stat().st_mtime)).astimezone(UTC))
    run = Provenance(name=paths[0].absolute().parent.name, started=min(started).isoformat(timespec="seconds"))
    return Summary(run=run, rows=list(rows.values()))
