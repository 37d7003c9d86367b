"""Reads vLLM-style flags into settings. Every field of a settings class is a flag."""

import argparse
import re
from collections import Counter
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from paceline.config import ConfigError
from paceline.frontend.options import as_json, convert, split_options, without_none
from paceline.frontend.settings import read_text

_SHORT = {
    "-q": "--quantization",
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-sc": "--speculative-config",
    "-asc": "--api-server-count",
    "-cc": "--compilation-config",
    "-O": "--optimization-level",
    "-i": "--input-file",
    "-o": "--output-file",
}
_ENGINE_HELP = {
    "revision": "branch, tag or commit of the model",
    "hf_overrides": "changes to the model's config.json, as JSON",
    "load_format": "dummy makes random weights",
    "trust_remote_code": "let a checkpoint's own Python code run",
    "model_impl": "whose code runs the model; auto prefers paceline's",
    "runner": "generate text, or pool a prompt into an embedding or scores",
    "convert": "use a generative model for embedding or classifying",
    "pooler_config": "changes to the model's pooling settings, as JSON",
    "device": "where the model runs",
    "dtype": "type of weights and activations",
    "quantization": "fp8, int8 or int4, made as the weights load; or the checkpoint's own method",
    "kv_cache_dtype": "type of the KV cache; auto is --dtype",
    "max_model_len": "the most tokens in a prompt and its output together",
    "max_num_seqs": "the most sequences in a step",
    "max_num_batched_tokens": "the most tokens in a step",
    "enable_chunked_prefill": "split a prompt that would fit in one step, to fill the current one",
    "long_prefill_token_threshold": "the most prompt tokens of one request in a shared step; 0 is no cap",
    "scheduling_policy": "admit requests by priority, or in order of arrival whatever their priority",
    "block_size": "tokens in a block of the KV cache",
    "num_gpu_blocks_override": "size of the KV cache in blocks",
    "kv_cache_memory_bytes": "size of the KV cache in bytes",
    "cpu_kvcache_space": "size of the KV cache in GiB, if the model runs on a CPU",
    "gpu_memory_utilization": "share of the GPU's memory to use",
    "enable_prefix_caching": "reuse the KV cache of prompts that start alike",
    "enforce_eager": "use no CUDA graphs",
    "batch_invariant": "make a request's result independent of what shares its batch",
    "queue_depth": "steps in flight",
    "speculative_config": "draft tokens to check in each step, as JSON",
    "seed": "makes requests that bring no seed repeatable (default: fresh entropy)",
    "tensor_parallel_size": "devices that share each layer (-tp)",
    "pipeline_parallel_size": "stages that the layers are split into (-pp)",
    "data_parallel_size": "replicas of the model, each on its own devices (-dp)",
    "enable_expert_parallel": "give each device whole experts, not a part of each",
    "distributed_executor_backend": "where workers run: mp (local processes), uni (the loop's) or ray",
    "distributed_backend": "library for collectives; gloo lets ranks share a GPU",
    "enable_lora": "serve LoRA adapters",
    "lora_modules": "adapters to load at start, each as NAME=PATH or JSON",
    "max_loras": "the most adapters in a step",
    "max_lora_rank": "the largest rank of an adapter",
    "max_cpu_loras": "the most adapters loaded at once (default: no limit)",
    "kv_offloading_size": "GiB of host memory that keep blocks evicted from the KV cache",
    "kv_transfer_config": "this instance's part in a prefill and decode pair, as JSON",
}
# How those of vLLM's other flags that take no value begin.
_SWITCH = re.compile(
    "(enable|disable|trust|async|skip|use)_(?!access_log_for)|aggregate_|cudagraph_metrics|fully_sharded"
    "|language_model_only|log_error_stack|scheduler_reserve|specialize_"
)
_FLAG = re.compile(r"--?[A-Za-z]")


def read_flags(command: str, words: list[str], *kinds: type) -> list[Any]:
    """One settings object of each kind, from `MODEL --flag value ...` and any `--config FILE`."""
    if {"-h", "--help"} & set(words):
        _help(command, kinds).print_help()
        raise SystemExit(0)
    types = {name: kind for settings in kinds for name, kind in get_type_hints(settings).items()}
    options = _group(words, types)
    if "config" in options:
        options = _read_yaml(Path(str(options.pop("config"))), types) | options
    if "model" not in options:
        raise ConfigError(f"a model is needed: paceline {command} MODEL")
    return split_options(options, *kinds)


def _group(words: list[str], types: dict[str, Any]) -> dict[str, Any]:
    """Each flag's name with its words. argparse cannot do this for flags that it has not been told of."""
    options: dict[str, Any] = {}
    words = list(words)
    while words:
        word = words.pop(0)
        if not _FLAG.match(word):
            if "model" in options:
                raise ConfigError(f"{word!r} follows no flag, and the model is already {options['model']!r}")
            options["model"] = word
            continue
        flag, equals, value = re.sub(r"^-O(\d)", r"-O=\1", word).partition("=")
        flag, *keys = flag.split(".")  # vLLM's --flag.key.key value
        name = _name(flag)
        if name.startswith("no_") and not equals:
            options[name.removeprefix("no_")] = False
            continue
        values = [value] if equals else []
        switch = types.get(name) is bool or (name not in types and _SWITCH.match(name))
        several = get_origin(types.get(name)) is list or (name not in types and "model" in options)
        while words and not (equals or switch or _FLAG.match(words[0])) and (several or not values):
            values.append(words.pop(0))
        if not values and name in types and not switch:
            raise ConfigError(f"{flag} needs a value")
        given = values[0] if len(values) == 1 else values or True
        options[name] = _with_entry(name, options.get(name), keys, as_json(given)) if keys else given
    return options


def _with_entry(name: str, table: Any, keys: list[str], value: Any) -> Any:
    if not keys:
        return value
    table = convert(name, table or {}, dict)
    return table | {keys[0]: _with_entry(name, table.get(keys[0]), keys[1:], value)}


def _read_yaml(path: Path, types: dict[str, Any]) -> dict[str, Any]:
    import yaml

    text, options = read_text(path), {}
    try:
        tree = yaml.compose(text, yaml.SafeLoader)
        content = tree and yaml.SafeLoader("").construct_document(tree)
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"--config {path} is not valid YAML: {error}") from None
    if tree is None or content is None:
        return {}
    if not isinstance(content, dict) or not all(isinstance(flag, str) for flag in content):
        raise ConfigError(f"--config {path} must map flags to values")
    given = Counter(_name(key.value).removeprefix("no_") for key, _ in tree.value)
    if twice := [name for name, count in given.items() if count > 1]:
        raise ConfigError(f"--config {path} sets {twice[0]} more than once")
    for key, node in tree.value:
        name, value = _name(key.value), content[key.value]
        if value is None:
            continue
        if name.startswith("no_"):
            name, value = name.removeprefix("no_"), not convert(name, value, bool)
        elif without_none(types.get(name)) in (str, list[str]):
            # As it is written: to YAML, 0123 is 83 and 1.10 is 1.1.
            value = yaml.BaseLoader("").construct_document(node)
        options[name] = value
    return options


def _name(flag: str) -> str:
    return _SHORT.get(flag, flag).lstrip("-").replace("-", "_")


def _help(command: str, kinds: tuple[type, ...]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"paceline {command}", usage="%(prog)s MODEL [flags]")
    parser.add_argument("MODEL", help="a Hugging Face name, a folder or a .gguf file")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    for settings in kinds:
        group = parser.add_argument_group(settings.__name__.removesuffix("Config").lower())
        for entry in fields(settings):
            if entry.name == "model":
                continue
            kind = without_none(get_type_hints(settings)[entry.name])
            text = entry.metadata.get("help") or _ENGINE_HELP.get(entry.name, "")
            if entry.default and entry.default is not MISSING:
                text += f" (default: {entry.default})"
            style: dict[str, Any] = {"metavar": "N" if kind in (int, float) else "VALUE"}
            if kind is bool:
                style = {"action": argparse.BooleanOptionalAction if entry.default else "store_true"}
            elif get_origin(kind) is Literal:
                style = {"choices": get_args(kind)}
            group.add_argument("--" + entry.name.replace("_", "-"), help=text, **style)
    return parser
