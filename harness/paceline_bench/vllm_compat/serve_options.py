"""Translates the options of `vllm bench serve`, which suites and `bench load` share, to a serving test."""

from collections.abc import Iterable
from typing import Any

from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.errors import BadInput, nearest, repeated
from paceline_bench.suite.overrides import as_value
from paceline_bench.suite.workload import DATASETS, RECORDED_SESSIONS
from paceline_bench.vllm_compat.result_files import BACKENDS

Options = dict[str, Any]
ENDPOINT_OF_PATH = {route.path: name for name, route in OPENAI_ROUTES.items()} | {"/rerank": "rerank"}
DATASET_NAMES = {name: name for name in DATASETS} | {
    "random-rerank": "random",
    "random-mm": "random",
    "prefix_repetition": "shared_prefix",
    "custom": "file",
    "hf": "huggingface",
    "timed_trace": "mooncake",
}
# Each data set's own options, with the workload's keys for them. As in vLLM, the others' are ignored.
DATASET_OPTIONS = {
    "random": {f"random_{key}": key for key in ("input_len", "output_len", "prefix_len", "range_ratio")}
    | {"random_batch_size": "documents"},
    "sharegpt": {"sharegpt_output_len": "output_len"},
    "sonnet": {f"sonnet_{key}": key for key in ("input_len", "output_len", "prefix_len")},
    "shared_prefix": {f"prefix_repetition_{key}": key for key in ("prefix_len", "num_prefixes", "output_len")}
    | {"prefix_repetition_suffix_len": "input_len"},
    "file": {"custom_output_len": "output_len"},
    "huggingface": {"hf_subset": "subset", "hf_split": "split", "hf_output_len": "output_len"},
    "mooncake": {"timed_trace_chunk_hash_size": "block_len"},
}
LENGTH_AND_COLUMN_OPTIONS = (
    *("input_len", "output_len", "prefix_len", "prompt_column", "turns"),
    *("think_s", "max_think_s", "max_output_len", "max_context_len"),
)
SAMPLING = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logprobs",
)
TEST_OPTIONS = {
    "request_rate": "qps",
    "max_concurrency": "concurrency",
    "burstiness": "burstiness",
    "num_warmups": "warmup",
    "timeout_s": "timeout_s",
    "duration_s": "duration_s",
    "settle_s": "settle_s",
    "client_processes": "client_processes",
    "seed": "seed",
    "tokenizer": "tokenizer",
}
"""The options that are keys of the test, with those keys."""
WITHOUT_EFFECT = (
    *("disable_tqdm", "trust_remote_code", "percentile_metrics", "no_stream", "request_id_prefix"),
    "skip_chat_template",  # The client never applies one.
)
"""Accepted, since they change neither the work nor its figures here."""
READ_BY_THE_CALLER = (
    *("host", "port", "served_model_name", "ready_check_timeout_sec"),
    *("metric_percentiles", "save_result", "save_detailed"),
)
CLIENT_OPTIONS = (
    *("backend", "endpoint", "dataset_name", "dataset_path", "num_prompts", "ignore_eos", "goodput"),
    *("ramp_up_strategy", "ramp_up_start_rps", "ramp_up_end_rps", "timed_trace_sec_multiplier"),
    *("extra_body", "lora_modules", "lora_assignment", "disable_shuffle", "tokenizer_mode"),
    *(*LENGTH_AND_COLUMN_OPTIONS, *SAMPLING, *TEST_OPTIONS, *WITHOUT_EFFECT, *READ_BY_THE_CALLER),
    *(option for options in DATASET_OPTIONS.values() for option in options),
)


def with_underscores(options: Options) -> Options:
    """Return a block of parameters with one spelling of its keys. vLLM's files mix `-` and `_`."""
    if not isinstance(options, dict):
        raise BadInput(f"expected an object of parameters, but found {options!r:.60}")
    if twice := repeated(names := [key.replace("-", "_") for key in options]):
        raise BadInput(f"{twice[0]} is given twice, in two spellings")
    return dict(zip(names, options.values(), strict=True))


def is_on(option: str, value: Any) -> bool:
    """Return the value of a switch. In vLLM's files, the empty string stands for a bare flag."""
    if (word := str(value).strip().lower()) not in ("", "true", "false"):
        raise BadInput(f'{option} must be true, false or "", not {value!r:.60}')
    return word != "false"


def _choice(option: str, value: str, choices: dict[str, str]) -> str:
    if value not in choices:
        raise BadInput(f"{option} {value} is not supported{nearest(value, choices)}")
    return choices[value]


def unsupported(option: str, known: Iterable[str]) -> BadInput:
    return BadInput(f"the client option {option} is not supported{nearest(option, known)}")


def percentiles_of(options: Options) -> list[float]:
    """Return the percentiles that `metric_percentiles` lists, which are none if it is not given."""
    listed = options.get("metric_percentiles")
    try:
        return [] if listed is None else [float(word) for word in str(listed).split(",")]
    except ValueError:
        raise BadInput(f"metric_percentiles takes numbers such as 50,99.9, not {listed!r:.60}") from None


def take_sampling(options: Options) -> Options:
    """Remove the sampling options and `extra_body`, and return them as fields of a request."""
    extra = options.pop("extra_body", {})
    taken = {key: options.pop(key) for key in SAMPLING if key in options}
    if wrong := [key for key, value in taken.items() if isinstance(as_value(str(value)), str) and value]:
        raise BadInput(f"{wrong[0]} must be a number, not {taken[wrong[0]]!r}")
    if not isinstance(extra := as_value(extra) if isinstance(extra, str) else extra, dict):
        raise BadInput("extra_body must be a JSON object")
    return taken | extra


def take_workload(options: Options) -> Options:
    """Remove the options that describe the data, and return them as a workload."""
    if options.get("dataset_path") and "dataset_name" not in options:
        raise BadInput("dataset_path needs a dataset_name, such as sharegpt or custom")
    name = options.pop("dataset_name", "random")
    dataset = _choice("dataset_name", name, DATASET_NAMES)
    count = options.pop("num_prompts", None if dataset in RECORDED_SESSIONS else 1000)
    workload: Options = {"dataset": dataset, "num_prompts": count}
    general = {key: options.pop(key) for key in LENGTH_AND_COLUMN_OPTIONS if key in options}
    workload |= {key: value for key, value in general.items() if key in DATASETS[dataset]}
    for owner, own in DATASET_OPTIONS.items():
        given = {key: options.pop(option) for option, key in own.items() if option in options}
        workload |= given if owner == dataset else {}
    if (path := options.pop("dataset_path", None)) and "path" in DATASETS[dataset]:
        workload["name" if dataset == "huggingface" else "path"] = path
    if name == "custom" and str(workload.setdefault("output_len", 256)) == "-1":
        del workload["output_len"]
    if name == "timed_trace":
        workload.setdefault("block_len", 16)
        unit_s = as_value(str(options.pop("timed_trace_sec_multiplier", 1)))
        if not (isinstance(unit_s, int | float) and unit_s > 0):
            raise BadInput(f"timed_trace_sec_multiplier must be a number above 0, not {unit_s!r}")
        workload["speedup"] = 0.001 / unit_s
    return workload | ({"images": 1} if name == "random-mm" else {})


def _refuse_other_work(options: Options) -> None:
    """Raise `BadInput` for an option that would make vLLM's client send other requests than ours does."""
    if unknown := [key for key in options if key not in CLIENT_OPTIONS]:
        raise unsupported(unknown[0], CLIENT_OPTIONS)
    if options.get("dataset_name") == "sharegpt" and is_on(
        "disable_shuffle", options.get("disable_shuffle", False)
    ):
        raise BadInput("disable_shuffle is not supported with sharegpt, whose order follows the seed")
    if (mode := options.get("tokenizer_mode", "auto")) not in ("auto", "hf", "slow"):
        raise BadInput(
            f"tokenizer_mode {mode} is not supported: give a Hugging Face tokenizer as `tokenizer`"
        )


def serving_test(options: Options) -> Options:
    """Return the native serving test for the options of `vllm bench serve`."""
    options = dict(options)
    _refuse_other_work(options)
    usual_backend = "openai-chat" if options.get("dataset_name") == "conversations" else "vllm"
    endpoint = _choice("backend", options.get("backend", usual_backend), BACKENDS)
    if route := options.get("endpoint"):
        endpoint = _choice("endpoint", route, ENDPOINT_OF_PATH)
    is_timed_trace = options.get("dataset_name") == "timed_trace"
    workload = take_workload(options)
    if workload["dataset"] in ("sharegpt", "sonnet", "file", "huggingface"):
        workload["ignore_eos"] = is_on("ignore_eos", options.get("ignore_eos", False))
    if names := options.get("lora_modules"):
        workload["adapters"] = names.split() if isinstance(names, str) else names
        workload["adapter_assignment"] = options.get("lora_assignment", "random")
    test: Options = {"type": "serving", "endpoint": endpoint, "workload": workload}
    test["sampling"] = take_sampling(options)
    test |= {key: options[option] for option, key in TEST_OPTIONS.items() if option in options}
    if workload["dataset"] == "burstgpt":
        test.setdefault("qps", "inf")
    if shape := options.get("ramp_up_strategy"):
        ends = {f"{end}_qps": options.get(f"ramp_up_{end}_rps") for end in ("start", "end")}
        test["ramp"] = {"shape": shape} | ends
    if is_timed_trace:  # vLLM keeps to the trace's times, whatever the rate.
        test |= {"qps": "trace", "ramp": None, "burstiness": 1}
    if limits := options.get("goodput"):
        pairs = [limit.partition(":") for limit in (limits.split() if isinstance(limits, str) else limits)]
        if not all(value for *_, value in pairs):
            raise BadInput("goodput takes limits in milliseconds, such as ttft:500 tpot:50")
        test["slo"] = {f"{metric}_ms": value for metric, _, value in pairs}
    return test
