"""`bench load`: turns the flags of `vllm bench serve` into a suite, and its row into vLLM's result file."""

import argparse
import json
import os
import re
from pathlib import Path
from typing import NoReturn

from paceline_bench.engines.kind import find_kind
from paceline_bench.engines.launch import base_url
from paceline_bench.engines.probes import PROBE_TIMEOUT_S, listed_models
from paceline_bench.engines.server import Server
from paceline_bench.errors import BadInput, ServerError
from paceline_bench.outputs.files import refuse_existing, write_new
from paceline_bench.results.records import read_records
from paceline_bench.results.rows import Summary
from paceline_bench.suite.overrides import as_value
from paceline_bench.suite.schema import Suite
from paceline_bench.suite.secrets import check_row_names
from paceline_bench.suite.validation import validate
from paceline_bench.vllm_compat.result_files import per_request_details, to_vllm
from paceline_bench.vllm_compat.serve_options import (
    CLIENT_OPTIONS,
    SAMPLING,
    Options,
    percentiles_of,
    serving_test,
    unsupported,
)

COMMAND_OPTIONS = (
    *("base_url", "model", "api_key", "kind"),
    *("out", "label", "metadata", "result_dir", "result_filename", "append_result"),
)
"""The flags that a suite's `client_parameters` do not have."""
SWITCHES = (
    *("append_result", "save_result", "save_detailed", "ignore_eos", "no_stream"),
    *("disable_shuffle", "disable_tqdm", "skip_chat_template", "trust_remote_code"),
)
LISTS = ("goodput", "metadata", "lora_modules")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def parse_flags(words: list[str]) -> Options:
    """Return the flags that were given, by their names with underscores. As in vLLM, both spellings work."""
    parser = _Parser(add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    for name in dict.fromkeys((*COMMAND_OPTIONS, *CLIENT_OPTIONS)):
        flag = "--" + name.replace("_", "-")
        if name in SWITCHES:
            parser.add_argument(flag, action="store_true")
        elif name in LISTS:
            parser.add_argument(flag, nargs="+")
        else:
            parser.add_argument(flag, type=as_value if name in SAMPLING else str)
    hyphenated = [re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word) for word in words]
    parsed, rest = parser.parse_known_args(hyphenated)
    options = vars(parsed)
    if unknown := [word for word in rest if word.startswith("--")]:
        raise unsupported(
            unknown[0][2:].partition("=")[0].replace("-", "_"), (*COMMAND_OPTIONS, *CLIENT_OPTIONS)
        )
    for name in options.keys() & set(LISTS):  # A list that stands before the URL has swallowed it.
        if re.match("https?://", options[name][-1]):
            rest.append(options[name].pop())
    if len(rest) + ("base_url" in options) > 1:
        raise BadInput("give the server's URL once, and one value after each flag")
    return options | ({"base_url": rest[0]} if rest else {})


def suite_for(options: Options) -> Suite:
    """Return a suite of one serving test on one running server."""
    url = options.get("base_url") or f"http://{options.get('host', '127.0.0.1')}:{options.get('port', 8000)}"
    engine = {
        "kind": options.get("kind", "openai"),
        "url": url if "://" in url else f"http://{url}",
        "api_key": options.get("api_key") or os.environ.get("OPENAI_API_KEY"),
        "served_name": options.get("served_model_name"),
        "ready_timeout_s": as_value(options.get("ready_check_timeout_sec", "0")) or None,
    }
    suite_keys = {"seed": options.get("seed", 0), "tokenizer": options.get("tokenizer")}
    test = serving_test(
        {key: value for key, value in options.items() if key not in (*COMMAND_OPTIONS, *suite_keys)}
    )
    name = options.get("label", "server")
    document = suite_keys | {
        "name": "load",
        "model": options.get("model", "unknown"),
        "percentiles": percentiles_of(options) or [90, 95, 99],
        "engines": {name: engine},
        "tests": [test | {"name": "load"}],
    }
    suite = validate(Suite, document, "bench load")
    server = Server(name, base_url(str(engine["url"])), model="", api_key=engine["api_key"])
    try:
        listed, failure = listed_models(server, find_kind(engine["kind"]), PROBE_TIMEOUT_S), ""
    except ServerError as error:  # With a model, the run waits for the server.
        listed, failure = {}, f": {error}"
    if "model" not in options:
        if not listed:
            raise BadInput(f"no --model was given, and the server lists none{failure}")
        suite.model = next(iter(listed))
    suite.tokenizer = suite.tokenizer or _checkpoint_behind(str(suite.model), listed)
    check_row_names(suite)
    return suite


def _checkpoint_behind(model: str, listed: dict[str, str]) -> str | None:
    """Return the checkpoint for which `model` is the server's alias, unless that is a folder elsewhere."""
    root = listed.get(model)
    if not root or "/" in model or (Path(root).is_absolute() and not Path(root).exists()):
        return None
    return root


def check_result_file(options: Options) -> None:
    """Before the load is sent, refuse a result file that would replace or damage another file."""
    if not (_saves_result(options) and "result_filename" in options):
        return
    path = Path(options.get("result_dir", ""), options["result_filename"])
    if not options.get("append_result"):
        refuse_existing(path)
    elif path.exists():
        with path.open("rb") as file:
            first_line = file.readline().strip()
        if first_line and not (first_line.startswith(b"{") and b'"request_rate"' in first_line):
            raise BadInput(f"--append-result: {path} does not hold results of `vllm bench serve`, one a line")


def _saves_result(options: Options) -> bool:
    return bool(options.get("save_result") or options.get("append_result"))


def save_result(options: Options, summary: Summary, folder: Path) -> Path | None:
    """Write vLLM's result file if the flags ask for one and the load was sent. Return its path."""
    row = summary.rows[0]
    if not _saves_result(options) or "completed" not in row.metrics:
        return None
    result = to_vllm(row, summary.run) | {"label": options.get("label")}
    for pair in options.get("metadata", ()):
        key, _, value = pair.partition("=")
        result.setdefault(key, value)  # Metadata never replaces a figure.
    if options.get("save_detailed") and (requests := read_records(folder)[0].requests):
        result |= per_request_details(requests)

    label = Path(options.get("label") or options.get("backend", "openai")).name
    rate = float(row.swept.get("qps", "inf"))
    cap = f"-concurrency{result['max_concurrency']}" if result["max_concurrency"] else ""
    default_name = f"{label}-{rate}qps{cap}-{Path(row.model).name}-{result['date']}.json"
    path = Path(options.get("result_dir", ""), options.get("result_filename", default_name))
    line = json.dumps(result).encode() + b"\n"
    if not options.get("append_result"):
        return write_new(path, line)
    path.parent.mkdir(parents=True, exist_ok=True)
    lacks_newline = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")  # vLLM writes none.
    # One unbuffered write, so that loads which end together do not interleave their lines.
    with path.open("ab", buffering=0) as file:
        file.write(b"\n" * lacks_newline + line)
    return path
