"""Translates vLLM's serving, latency, throughput, nightly and genai-perf suites to the native format."""

import os
from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput, refuse_slips
from paceline_bench.suite.schema import CommonArgs
from paceline_bench.vllm_compat.serve_options import (
    Options,
    client_test,
    is_on,
    spelled,
    take_sampling,
    take_workload,
)

NIGHTLY_ENGINES = {"vllm": "vllm", "sglang": "sglang", "lmdeploy": "lmdeploy", "tgi": "tgi", "trt": "trtllm"}
TAKES_VLLM_FLAGS = ("vllm", "paceline")
TRT_FLAGS = ("max_batch_size", "max_seq_len", "max_num_tokens")
OFFLINE_ONLY = ("output_json", "disable_detokenize", "async_engine", "profile", "prequeue_requests")
TEST_KEYS = (
    *(
        "test_name",
        "qps_list",
        "max_concurrency_list",
        "environment_variables",
        "server_environment_variables",
    ),
    *(
        "parameters",
        "common_parameters",
        "server_parameters",
        "client_parameters",
        "genai_perf_input_parameters",
    ),
    *(f"{engine}_{side}_parameters" for engine in NIGHTLY_ENGINES for side in ("server", "client")),
)


def is_vllm_suite(document: Any) -> bool:
    tests = document.get("tests") if isinstance(document, dict) and "engines" not in document else document
    return isinstance(tests, list) and any(isinstance(test, dict) and "test_name" in test for test in tests)


def translate(document: Any, path: Path, engines: list[str], model: str | None) -> Options:
    document = document if isinstance(document, dict) else {"tests": document}
    tests: list[Options] = []
    for number, entry in enumerate(document["tests"], 1):
        try:
            refuse_slips(document, ("defaults", "tests"))
            tests.append(
                _test(_over(document.get("defaults", {}), entry), engines, tests[-1] if tests else None)
            )
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"{error} is required" if isinstance(error, KeyError) else error
            raise BadInput(f"{path}: test {number}: {cause}") from None
    for test in tests:
        _find_data(test["workload"], path)
        for settings in test["engines"].values() if model else ():
            settings.pop("model", None)
    names = dict.fromkeys(name for test in tests for name in test["engines"])
    return {"engines": {name: _engine(name) for name in names}, "tests": tests}


def _engine(name: str) -> Options:
    if "://" in name:
        return {"kind": "openai", "url": name}
    kind = NIGHTLY_ENGINES.get(name, name)
    if host := os.environ.get("REMOTE_HOST"):
        return {"kind": kind, "url": f"http://{host}:{os.environ.get('REMOTE_PORT', 8000)}"}
    return {"kind": kind}


def _find_data(workload: Options, suite: Path) -> None:
    """vLLM's scripts read data from the working folder, so it is tried too."""
    path = workload.get("path")
    if isinstance(path, str) and os.path.exists(path) and not (suite.parent / path).exists():  # noqa: PTH110
        workload["path"] = str(Path(path).absolute())


def _over(defaults: Options, entry: Options) -> Options:
    blocks = (key for key, value in defaults.items() if isinstance(value, dict))
    spell = {key: dict if key.endswith("variables") else spelled for key in blocks}
    return (
        defaults
        | entry
        | {key: each(defaults[key]) | each(entry.get(key, {})) for key, each in spell.items()}
    )


def _test(entry: Options, engines: list[str], previous: Options | None) -> Options:
    refuse_slips(entry, TEST_KEYS)
    if "common_parameters" in entry:
        return _nightly(entry, engines, previous)
    if "parameters" not in entry:
        server, client = spelled(entry["server_parameters"]), spelled(entry["client_parameters"])
        if client.pop("model", server["model"]) != server["model"]:
            raise BadInput("client_parameters.model differs from server_parameters.model")
        test = client_test(client | {"request_rate": entry["qps_list"]})
        test |= {"concurrency": entry["max_concurrency_list"]} if "max_concurrency_list" in entry else {}
    else:
        server = spelled(entry["parameters"])
        if not entry["test_name"].startswith(("latency", "throughput")):
            raise BadInput("a test with `parameters` needs a test_name that begins latency_ or throughput_")
        test = _latency(server) if entry["test_name"].startswith("latency") else _throughput(server)
    model = server.pop("model")
    env = entry.get("server_environment_variables") or entry.get("environment_variables") or {}
    args = {key: value for key, value in server.items() if key not in (*OFFLINE_ONLY, "host", "port")}
    placed = {name: _settings(name, args, env) for name in engines or ["vllm"]}
    return test | {"name": entry["test_name"], "model": model, "engines": placed}


def _settings(engine: str, args: Options, env: Options) -> Options:
    """Engines with vLLM's flags get them all; others get those that every kind translates."""
    if "no_enable_prefix_caching" in args or args.get("enable_prefix_caching") == "":
        args = args | {"enable_prefix_caching": "no_enable_prefix_caching" not in args}
        args.pop("no_enable_prefix_caching", None)
    if engine in TAKES_VLLM_FLAGS:
        return {"args": args, "env": env}
    return {"args": {key: value for key, value in args.items() if key in CommonArgs.model_fields}}


def _offline_sampling(options: Options) -> Options:
    if int(options.pop("n", 1)) != 1 or "use_beam_search" in options:
        raise BadInput("n above 1 and beam search cannot be timed")
    return {"temperature": 1.0} | take_sampling(options)


def _latency(options: Options) -> Options:
    options.setdefault("enable_prefix_caching", False)
    return {
        "type": "latency",
        "batch_size": options.pop("batch_size", 8),
        "iterations": options.pop("num_iters", 30),
        "warmup": options.pop("num_iters_warmup", 10),
        "sampling": _offline_sampling(options),
        "workload": {"input_len": options.pop("input_len", 32), "output_len": options.pop("output_len", 128)},
    }


def _throughput(options: Options) -> Options:
    options.pop("backend", None)
    if "dataset" in options:
        options["dataset_path"] = options.pop("dataset")
    options.setdefault("dataset_name", "sharegpt" if "dataset_path" in options else "random")
    return {
        "type": "throughput",
        "warmup": options.pop("num_warmups", 2),
        "sampling": _offline_sampling(options),
        "workload": take_workload(options) | {"ignore_eos": True},
    }


def _nightly(entry: Options, engines: list[str], previous: Options | None) -> Options:
    common = spelled(entry["common_parameters"])
    model, size = common.pop("model"), common.pop("tp", 1)
    fp8, quantized = common.pop("fp8", None) is not None, common.pop("neuralmagic_quantized_model", None)
    reuses = (
        is_on("reuse_server", common.pop("reuse_server", False)) and previous and previous["model"] == model
    )
    common.pop("port", None)
    placed = {}
    for name in engines or [name for name in NIGHTLY_ENGINES if f"{name}_server_parameters" in entry]:
        block = {"paceline": "vllm", "trtllm": "trt"}.get(name, name)
        args = {"tensor_parallel_size": size} | spelled(entry.get(f"{block}_server_parameters", {}))
        if extra := spelled(entry.get(f"{block}_client_parameters", {})).keys() - {"endpoint"}:
            raise BadInput(f"{block}_client_parameters.{extra.pop()} would give the engines different work")
        if block == "trt":
            args = {key: value for key, value in args.items() if key in ("tensor_parallel_size", *TRT_FLAGS)}
        placed[name] = {"args": args | ({"quantize": "fp8"} if fp8 and name == "tgi" else {})}
        placed[name] |= {"model": quantized} if fp8 and block in ("vllm", "sglang") else {}
        if reuses and previous and name in previous["engines"]:
            placed[name] = previous["engines"][name]
    rates = entry["qps_list"]
    if "genai_perf_input_parameters" in entry:
        common |= {"backend": "openai-chat", "dataset_name": "random", "input_len": 550}
        rates = [common.get("num_prompts", 1000) if rate == "inf" else rate for rate in rates]
    test = client_test(common | {"ignore_eos": "", "request_rate": rates})
    return test | {"name": entry["test_name"], "model": model, "engines": placed}
