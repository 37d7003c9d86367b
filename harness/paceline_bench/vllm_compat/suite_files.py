"""Translates vLLM's serving, latency, throughput, nightly and genai-perf suites to the native format."""

import os
from pathlib import Path
from typing import Any

from paceline_bench.errors import BadInput, refuse_typos
from paceline_bench.vllm_compat.serve_options import (
    Options,
    is_on,
    percentiles_of,
    serving_test,
    take_sampling,
    take_workload,
    with_underscores,
)
from paceline_bench.vllm_compat.server_flags import (
    TAKES_VLLM_FLAGS,
    cannot_apply,
    engine_settings,
    loads_dummy_weights,
)

NIGHTLY_KINDS = {"vllm": "vllm", "sglang": "sglang", "lmdeploy": "lmdeploy", "tgi": "tgi", "trt": "trtllm"}
"""The kind for each engine name of a nightly file."""
TRT_FLAGS = ("tensor_parallel_size", "max_batch_size", "max_seq_len", "max_num_tokens")
"""The nightly file's other `trt` settings describe an engine build, which `trtllm-serve` does not need."""
NOT_SERVER_FLAGS = (
    *("host", "port"),
    *("output_json", "disable_detokenize", "async_engine", "profile", "prequeue_requests"),
)
TEST_KEYS = (
    *("test_name", "qps_list", "max_concurrency_list"),
    *("environment_variables", "server_environment_variables"),
    *("parameters", "common_parameters", "server_parameters", "client_parameters"),
    "genai_perf_input_parameters",
    *(f"{engine}_{side}_parameters" for engine in NIGHTLY_KINDS for side in ("server", "client")),
)


def is_vllm_suite(document: Any) -> bool:
    tests = document.get("tests") if isinstance(document, dict) and "engines" not in document else document
    return isinstance(tests, list) and any(isinstance(test, dict) and "test_name" in test for test in tests)


def translate(document: Any, path: Path, engines: list[str], model: str | None) -> Options:
    """Return the native suite that runs vLLM's file on `engines`. `model` is that of `--model`, if any."""
    document = document if isinstance(document, dict) else {"tests": document}
    tests: list[Options] = []
    percentiles: set[float] = set()
    served_names: set[str | None] = set()
    for number, written in enumerate(document["tests"], 1):
        try:
            refuse_typos(document, ("defaults", "tests"))
            entry = _with_defaults(document.get("defaults", {}), written)
            tests.append(_test(entry, engines, previous=tests[-1] if tests else None))
            client = with_underscores(entry.get("client_parameters") or entry.get("common_parameters") or {})
            percentiles.update(percentiles_of(client))
            served_names.add(client.get("served_model_name"))
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            cause = f"{error} is required" if isinstance(error, KeyError) else error
            raise BadInput(f"{path}: test {number}: {cause}") from None
    for test in tests:
        _find_data(test["workload"], path)
        for settings in test["engines"].values() if model else ():
            settings.pop("model", None)
            for flag in ("tokenizer", "tokenizer_path", "revision"):  # They belong to the file's own model.
                settings["args"].pop(flag, None)
    names = list(dict.fromkeys(name for test in tests for name in test["engines"]))
    suite = {"engines": _engines(names, served_names, path), "tests": tests}
    return suite | ({"percentiles": sorted({90, 95, 99} | percentiles)} if percentiles else {})


def _engines(names: list[str], served_names: set[str | None], path: Path) -> Options:
    kinds = [name for name in names if "://" not in name]
    engines: Options = {
        name: {"kind": NIGHTLY_KINDS.get(name, name)} if name in kinds else {"kind": "openai", "url": name}
        for name in names
    }
    if (host := os.environ.get("REMOTE_HOST")) and kinds:
        if len(kinds) > 1:
            raise BadInput(
                f"{path}: REMOTE_HOST names one server, which would be timed as both {kinds[0]} and "
                f"{kinds[1]}. Choose one with --engine, or unset REMOTE_HOST"
            )
        engines[kinds[0]]["url"] = f"http://{host}:{os.environ.get('REMOTE_PORT') or 8000}"
    # A launched server has one model, whatever it is called. A running one may list several.
    for engine in (engine for engine in engines.values() if "url" in engine):
        if len(served_names) > 1:
            raise BadInput(f"{path}: on a running server, all tests need the same served_model_name")
        engine["served_name"] = next(iter(served_names))
    return engines


def _is_running(engine: str) -> bool:
    return "://" in engine or bool(os.environ.get("REMOTE_HOST"))


def _find_data(workload: Options, suite: Path) -> None:
    """vLLM's scripts read data from the working folder, so look there if it is not beside the suite."""
    path = workload.get("path")
    if isinstance(path, str) and os.path.exists(path) and not (suite.parent / path).exists():  # noqa: PTH110
        workload["path"] = str(Path(path).absolute())


def _with_defaults(defaults: Options, entry: Options) -> Options:
    """Lay a test over the file's `defaults`. Blocks of parameters and variables merge one level deep."""
    merged = defaults | entry
    for key, block in defaults.items():
        if isinstance(block, dict):
            normalise = dict if key.endswith("variables") else with_underscores
            merged[key] = normalise(block) | normalise(entry.get(key, {}))
    return merged


def _test(entry: Options, engines: list[str], previous: Options | None) -> Options:
    refuse_typos(entry, TEST_KEYS)
    if "common_parameters" in entry:
        return _nightly_test(entry, engines, previous)
    if "parameters" in entry:
        server = with_underscores(entry["parameters"])
        if not entry["test_name"].startswith(("latency", "throughput")):
            raise BadInput("a test with `parameters` needs a test_name that begins latency_ or throughput_")
        test = _latency_test(server) if entry["test_name"].startswith("latency") else _throughput_test(server)
        # vLLM runs these in one process, where the engine and the data set share both.
        test |= {key: server[key] for key in ("seed", "tokenizer") if key in server}
    else:
        server = with_underscores(entry["server_parameters"])
        client = with_underscores(entry["client_parameters"])
        if client.pop("model", server["model"]) != server["model"]:
            raise BadInput("client_parameters.model differs from server_parameters.model")
        test = serving_test(client | {"request_rate": entry["qps_list"]})
        if "max_concurrency_list" in entry:
            test["concurrency"] = entry["max_concurrency_list"]
    model = server.pop("model")
    env = entry.get("server_environment_variables") or entry.get("environment_variables") or {}
    settings = _settings_by_engine(engines or ["vllm"], server, env)
    return test | {"name": entry["test_name"], "model": model, "engines": settings}


def _settings_by_engine(engines: list[str], parameters: Options, env: Options) -> Options:
    args = {key: value for key, value in parameters.items() if key not in NOT_SERVER_FLAGS}
    if "no_enable_prefix_caching" in args:
        args["enable_prefix_caching"] = not is_on(
            "no_enable_prefix_caching", args.pop("no_enable_prefix_caching")
        )
    elif args.get("enable_prefix_caching") is not None:
        args["enable_prefix_caching"] = is_on("enable_prefix_caching", args["enable_prefix_caching"])
    # A running server takes no flags. It gets vLLM's, so that its rows can say which were not applied.
    kinds = {name: "vllm" if _is_running(name) else NIGHTLY_KINDS.get(name, name) for name in engines}
    # Random weights change where outputs end and which experts run, so every engine loads them or none does.
    if args.get("load_format") == "dummy" and not all(map(loads_dummy_weights, kinds.values())):
        del args["load_format"]
    return {name: engine_settings(kind, dict(args), env) for name, kind in kinds.items()}


def _offline_sampling(options: Options) -> Options:
    if int(options.pop("n", 1)) != 1 or "use_beam_search" in options:
        raise BadInput("n above 1 and beam search cannot be timed")
    return {"temperature": 1.0} | take_sampling(options)


def _latency_test(options: Options) -> Options:
    """Take the benchmark's own options out of `options`, which leaves the server's."""
    options.setdefault("enable_prefix_caching", False)
    return {
        "type": "latency",
        "batch_size": options.pop("batch_size", 8),
        "iterations": options.pop("num_iters", 30),
        "warmup": options.pop("num_iters_warmup", 10),
        "sampling": _offline_sampling(options),
        "workload": {"input_len": options.pop("input_len", 32), "output_len": options.pop("output_len", 128)},
    }


def _throughput_test(options: Options) -> Options:
    """Take the benchmark's own options out of `options`, which leaves the server's."""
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


def _nightly_test(entry: Options, engines: list[str], previous: Options | None) -> Options:
    """Translate a test of a nightly or genai-perf file, which has a block of flags for each engine."""
    common = with_underscores(entry["common_parameters"])
    model, tensor_parallel_size = common.pop("model"), common.pop("tp", 1)
    fp8, fp8_model = common.pop("fp8", None) is not None, common.pop("neuralmagic_quantized_model", None)
    reuse_server = is_on("reuse_server", common.pop("reuse_server", False))
    reusable = previous["engines"] if reuse_server and previous and previous["model"] == model else {}
    common.pop("port", None)

    settings = {}
    for name in engines or [name for name in NIGHTLY_KINDS if f"{name}_server_parameters" in entry]:
        block = {"paceline": "vllm", "trtllm": "trt"}.get(name, name)
        if extra := with_underscores(entry.get(f"{block}_client_parameters", {})).keys() - {"endpoint"}:
            raise BadInput(f"{block}_client_parameters.{extra.pop()} would give the engines different work")
        args = {"tensor_parallel_size": tensor_parallel_size}
        args |= with_underscores(entry.get(f"{block}_server_parameters", {}))
        if block == "trt":
            args = {key: value for key, value in args.items() if key in TRT_FLAGS}
        settings[name] = reusable.get(name) or (_in_fp8(name, args, fp8_model) if fp8 else {"args": args})

    rates = entry["qps_list"]
    if "genai_perf_input_parameters" in entry:
        common |= {"backend": "openai-chat", "dataset_name": "random", "input_len": 550}
        rates = [common.get("num_prompts", 1000) if rate == "inf" else rate for rate in rates]
    test = serving_test(common | {"ignore_eos": "", "request_rate": rates})
    return test | {"name": entry["test_name"], "model": model, "engines": settings}


def _in_fp8(engine: str, args: Options, fp8_model: str | None) -> Options:
    """Return an engine's settings in a nightly test that has the key `fp8`."""
    if engine == "tgi":
        return {"args": args | {"quantize": "fp8"}}
    if engine in (*TAKES_VLLM_FLAGS, "sglang") or _is_running(engine):
        return {"args": args, "model": fp8_model} if fp8_model else {"args": args | {"quantization": "fp8"}}
    return {"args": args, "skip": cannot_apply(engine, "fp8")}
