"""`bench load`: from the flags of `vllm bench serve` to a suite of one cell, and back to its result file."""

import json
import os
import re
from pathlib import Path

from paceline_bench.engines.kind import find_kind
from paceline_bench.engines.launch import base_url
from paceline_bench.engines.probes import listed_models
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, ServerError
from paceline_bench.results.records import read_records
from paceline_bench.results.rows import Summary
from paceline_bench.suite.overrides import as_value
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.validation import validate
from paceline_bench.vllm_compat.result_files import details, to_vllm
from paceline_bench.vllm_compat.serve_options import SAMPLING, Options, client_test

OWN = ("base_url", "model", "api_key", "kind", "out", "label", "metadata", "result_dir", "result_filename")
SWITCHES = re.compile(r"(save|append|ignore|disable|skip|trust|no)_.*")


def parse_flags(words: list[str]) -> Options:
    given: dict[str, list[str]] = {"base_url": []}
    name = "base_url"
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            given[name := flag.replace("-", "_")] = [value] if equals else []
            name = "base_url" if SWITCHES.fullmatch(name) else name
        else:
            given["base_url" if re.match("https?://", word) else name].append(word)
    options: Options = {}
    for name, values in given.items():
        if name in ("goodput", "metadata") or (name == "lora_modules" and values):
            options[name] = values
        elif len(values) == 1:
            options[name] = as_value(values[0]) if name in (*SAMPLING, "logprobs") else values[0]
        elif SWITCHES.fullmatch(name):
            options[name] = True
        elif values or name != "base_url":
            raise BadInput(f"--{name.replace('_', '-')} takes one value, and has {len(values)}")
    return options


def suite_for(options: Options) -> Suite:
    url = options.get("base_url") or f"http://{options.get('host', '127.0.0.1')}:{options.get('port', 8000)}"
    engine = {
        "kind": options.get("kind", "openai"),
        "url": url if "://" in url else f"http://{url}",
        "api_key": options.get("api_key") or os.environ.get("OPENAI_API_KEY"),
        "served_name": options.get("served_model_name"),
        "ready_timeout_s": as_value(options.get("ready_check_timeout_sec", "0")) or None,
    }
    test = client_test({key: value for key, value in options.items() if key not in (*OWN, "append_result")})
    name = options.get("label", "server")
    document = {
        "name": "load",
        "model": options.get("model", "unknown"),
        "tokenizer": options.get("tokenizer"),
        "seed": options.get("seed", 0),
        "percentiles": options.get("metric_percentiles", "90,95,99").split(","),
        "engines": {name: engine},
        "tests": [test | {"name": "load"}],
    }
    suite = validate(Suite, document, "bench load")
    if "model" not in options:
        server = Server(name, base_url(str(engine["url"])), "", api_key=engine["api_key"])
        try:
            suite.model = listed_models(server, find_kind(engine["kind"]), timeout_s=10)[0]
        except (ServerError, IndexError) as error:
            raise BadInput(f"no --model was given, and the server lists none: {error}") from None
    return suite


def save_result(options: Options, summary: Summary, folder: Path) -> Path | None:
    row = summary.rows[0]
    if not (options.get("save_result") or options.get("append_result")) or "completed" not in row.metrics:
        return None
    result = to_vllm(row, summary.run) | {"label": options.get("label")}
    result |= dict(pair.partition("=")[::2] for pair in options.get("metadata", ()))
    if options.get("save_detailed") and (requests := read_records(folder)[0].requests):
        result |= details(requests)
    cap = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
    label = Path(options.get("label") or options.get("backend", "openai")).name
    name = (
        f"{label}-{float(row.swept.get('qps', 'inf'))}qps{cap}-{Path(row.model).name}-{result['date']}.json"
    )
    path = Path(options.get("result_dir", ""), options.get("result_filename", name))
    path.parent.mkdir(parents=True, exist_ok=True)
    ends_open = options.get("append_result") and path.exists() and path.read_bytes()[-1:] not in b"\n"
    with path.open("a" if options.get("append_result") else "w") as file:
        file.write("\n" * bool(ends_open) + json.dumps(result) + "\n")
    return path
