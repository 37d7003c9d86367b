"""Parses vLLM-style flags into settings. Every field of a settings class is a flag."""

import argparse
import re
from collections import Counter
from dataclasses import MISSING, Field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from paceline.config import ConfigError
from paceline.frontend.options import (
    SECRET_SETTINGS,
    as_json,
    convert,
    refuse_variables,
    setting_types,
    split_options,
    without_none,
)
from paceline.frontend.settings import read_text
from paceline.frontend.vllm_options import UNSUPPORTED_SERVER_VARIABLES

SHORT_FLAGS = {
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
    "model_loader_extra_config": "a bucket's concurrency, or the tensorizer_uri, as JSON",
    "trust_remote_code": "let a checkpoint's own Python code run",
    "model_impl": "which implementation runs the model; auto prefers paceline's",
    "language_model_only": "load no vision tower, and refuse images and audio",
    "runner": "generate text, or pool a prompt into an embedding or scores",
    "convert": "use a generative model for embedding or classifying",
    "pooler_config": "changes to the model's pooling settings, as JSON",
    "device": "where the model runs",
    "dtype": "type of weights and activations",
    "quantization": "fp8, int8 or int4 to quantise while loading, or the checkpoint's own method",
    "kv_cache_dtype": "type of the KV cache; auto is --dtype",
    "max_model_len": "the most tokens in a prompt and its output together",
    "max_num_seqs": "the most sequences in a step",
    "max_num_batched_tokens": "the most tokens in a step",
    "enable_chunked_prefill": "split a prompt that would fit in one step, to fill the current one",
    "long_prefill_token_threshold": "the most prompt tokens of one request in a shared step; 0 is no cap",
    "target_step_ms": "cut prompts so that a step takes about this long while others decode; 0 is no limit",
    "scheduling_policy": "admit requests by priority, or in order of arrival whatever their priority",
    "block_size": "tokens in a block of the KV cache",
    "num_gpu_blocks_override": "size of the KV cache in blocks",
    "kv_cache_memory_bytes": "size of the KV cache in bytes",
    "cpu_kvcache_space": "size of the KV cache in GiB, if the model runs on a CPU",
    "gpu_memory_utilization": "share of the GPU's memory to use",
    "cpu_offload_gb": "GiB of each GPU's weights to keep in host memory, and read again in every step",
    "enable_sleep_mode": "let sleep give the GPU's memory back",
    "weight_transfer_config": '{"backend": "nccl" or "gloo"}, for weights that a trainer sends',
    "enable_prefix_caching": "reuse the KV cache of prompts that start alike",
    "enforce_eager": "use no CUDA graphs, nor their counterpart on a CPU",
    "batch_invariant": "make a request's result independent of what shares its batch",
    "logprobs_mode": "report log-probabilities or logits, from before or after temperature and filters",
    "queue_depth": "steps that may be queued on the device at once",
    "speculative_config": "speculative decoding's method and settings, as JSON",
    "speculation": "draft with the checkpoint's own MTP head, if it has one",
    "seed": "makes requests that bring no seed repeatable (default: fresh entropy)",
    "tensor_parallel_size": "devices that each layer is sharded across (-tp)",
    "pipeline_parallel_size": "stages that the layers are split into (-pp)",
    "data_parallel_size": "replicas of the model, each on its own devices (-dp)",
    "enable_expert_parallel": "give each device whole experts, not a part of each",
    "distributed_executor_backend": "where workers run: mp (local processes), uni (in the engine's) or ray",
    "distributed_backend": "library for collectives; gloo lets ranks share a GPU",
    "enable_lora": "serve LoRA adapters",
    "lora_modules": "adapters to load at start, each as NAME=PATH or JSON",
    "max_loras": "the most adapters in a step",
    "max_lora_rank": "the largest rank of an adapter",
    "max_cpu_loras": "the most adapters loaded at once (default: no limit)",
    "kv_offloading_size": "GiB of host memory that keep blocks evicted from the KV cache",
    "kv_transfer_config": "this instance's role in disaggregated prefill, as JSON",
}
# Matches the names of vLLM's other flags that take no value.
_SWITCH = re.compile(
    "(enable|disable|trust|async|skip|use)_|aggregate_|cudagraph_metrics|fully_sharded"
    "|scheduler_reserve|specialize_"
)
_FLAG = re.compile(r"--?[A-Za-z]")
_SIZE = re.compile(r"\d+(\.\d+)?[kmgKMG]")


class _DottedFlag(NamedTuple):
    """vLLM's `--flag.key.key value`, which sets one part of a JSON flag."""

    name: str
    keys: list[str]
    value: Any


def read_flags(command: str, words: list[str], *settings_classes: type) -> list[Any]:
    """Build one object of each settings class, from `MODEL --flag value ...` and any `--config FILE`."""
    if {"-h", "--help"} & set(words):
        _help_parser(command, settings_classes).print_help()
        raise SystemExit(0)
    refuse_variables(UNSUPPORTED_SERVER_VARIABLES)
    types = setting_types(*settings_classes)
    options = _parse_words(words, types)
    if "config" in options:
        options = _read_yaml(Path(str(options.pop("config"))), types) | options
    if "model" not in options:
        hint = ". Give it first, since a flag that takes a list takes every word after it" if words else ""
        raise ConfigError(f"a model is needed: paceline {command} MODEL{hint}")
    return split_options(options, *settings_classes)


def flag_help(setting: Field[Any]) -> str:
    """Return a setting's line for `--help` and the manual."""
    return setting.metadata.get("help") or _ENGINE_HELP.get(setting.name, "")


def _parse_words(words: list[str], types: dict[str, Any]) -> dict[str, Any]:
    """Return each flag's value or values, by setting name. argparse cannot do this for unknown flags."""
    options: dict[str, Any] = {}
    dotted: list[_DottedFlag] = []
    words = list(words)
    while words:
        word = words.pop(0)
        if not _FLAG.match(word):
            if "model" in options:
                raise ConfigError(f"{word!r} follows no flag, and the model is already {options['model']!r}")
            options["model"] = word
            continue
        flag, equals, value = re.sub(r"^-O(\d)", r"-O=\1", word).partition("=")
        flag, *keys = flag.split(".")
        name = _name(flag)
        if name.startswith("no_") and not equals:
            options[_negated(name, types)] = False
            continue
        if name in ("model", "config") and name in options:
            raise ConfigError(f"{flag} is given, but the {name} is already {options[name]!r}")
        values = [value] if equals else []
        switch = types.get(name) is bool or (name not in types and _SWITCH.match(name))
        several = get_origin(types.get(name)) is list or (name not in types and "model" in options)
        while words and not (equals or switch or _FLAG.match(words[0])) and (several or not values):
            values.append(words.pop(0))
        if not values and name in types and not switch:
            raise ConfigError(f"{flag} needs a value")
        given = values[0] if len(values) == 1 else values or True
        if keys:
            dotted.append(_DottedFlag(name, keys, given))
        else:
            options[name] = given
    return _with_dotted(options, dotted)


def _negated(name: str, types: dict[str, Any]) -> str:
    """Return the switch that `no_NAME` turns off."""
    name = name.removeprefix("no_")
    if types.get(name, bool) is not bool:
        flag = name.replace("_", "-")
        raise ConfigError(f"--no-{flag} is not supported, since --{flag} takes a value")
    return name


def _with_dotted(options: dict[str, Any], dotted: list[_DottedFlag]) -> dict[str, Any]:
    """Apply the dotted flags last, so that a whole JSON value after them does not drop them."""
    for name, (*path, key), value in dotted:
        table = options[name] = dict(convert(name, options.get(name) or {}, dict))
        for step in path:
            table[step] = dict(convert(name, table.get(step) or {}, dict))
            table = table[step]
        if key.endswith("+"):  # adds to a list
            key = key.removesuffix("+")
            items = value if isinstance(value, list) else str(value).split(",")
            table[key] = convert(name, table.get(key, []), list) + items
        else:
            table[key] = convert(name, value, int) if _SIZE.fullmatch(str(value)) else as_json(value)
    return options


def _read_yaml(path: Path, types: dict[str, Any]) -> dict[str, Any]:
    import yaml

    text, options, dotted = read_text(path), {}, []
    try:
        tree = yaml.compose(text, yaml.SafeLoader)
        content = tree and yaml.SafeLoader("").construct_document(tree)
    except yaml.MarkedYAMLError as error:  # its own message quotes the line, which may hold a key
        problem = re.sub(r""" ['"]\S{3,}['"]$""", "", error.problem or "")
        where = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"--config {path} is not valid YAML{where}: {problem}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise ConfigError(f"--config {path} is not valid YAML: {str(error).partition(':')[0]}") from None
    if tree is None or content is None:
        return {}
    if not isinstance(content, dict) or not all(isinstance(flag, str) for flag in content):
        raise ConfigError(f"--config {path} must map flags to values")
    given = Counter(_name(key.value).removeprefix("no_") for key, _ in tree.value)
    if twice := [name for name, count in given.items() if count > 1]:
        raise ConfigError(f"--config {path} sets {twice[0]} more than once")
    for key, node in tree.value:
        flag, *keys = key.value.split(".")
        name, value = _name(flag), content[key.value]
        if keys:
            dotted.append(_DottedFlag(name, keys, value))
            continue
        if (
            name in SECRET_SETTINGS
            and re.match(r" *:[ \t]+[#&]\S", text[key.end_mark.index :])
            and value is None
        ):
            raise ConfigError(f"--config {path}: put {flag} in quotes, or YAML reads it as empty")
        if value is None or value == []:  # so that a default, or a variable such as VLLM_API_KEY, holds
            continue
        if name.startswith("no_"):
            name, value = _negated(name, types), not convert(name, value, bool)
        elif types.get(name, bool) is not bool and isinstance(value, bool) and _is_true_or_false(node.value):
            if value:
                raise ConfigError(f"--config {path}: {flag} needs a value, not true")
            continue  # as in vLLM, false leaves it unset
        elif without_none(types.get(name)) in (str, list[str]):
            # Keep text as it is written. YAML would read 0123 as 83, and 1.10 as 1.1.
            value = yaml.BaseLoader("").construct_document(node)
        options[name] = value
    return _with_dotted(options, dotted)


def _is_true_or_false(word: str) -> bool:
    """YAML also reads words such as "no" and "on" as booleans, but they may be meant as text."""
    return word.lower() in ("true", "false")


def _name(flag: str) -> str:
    return SHORT_FLAGS.get(flag, flag).lstrip("-").replace("-", "_")


def _help_parser(command: str, settings_classes: tuple[type, ...]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"paceline {command}", usage="%(prog)s MODEL [flags]")
    parser.add_argument("MODEL", help="a Hugging Face name, a folder, an s3:// URL or a .gguf file")
    parser.add_argument("--config", metavar="FILE", help="a YAML file of flags; the command line wins")
    listed = {"model"}  # a setting may belong to several classes
    for settings in settings_classes:
        group = parser.add_argument_group(settings.__name__.removesuffix("Config").lower())
        for entry in fields(settings):
            if entry.name in listed:
                continue
            listed.add(entry.name)
            kind = without_none(get_type_hints(settings)[entry.name])
            text = flag_help(entry)
            if entry.default and entry.default is not MISSING:
                text += f" (default: {entry.default})"
            style: dict[str, Any] = {"metavar": "N" if kind in (int, float) else "VALUE"}
            if kind is bool:
                style = {"action": argparse.BooleanOptionalAction if entry.default else "store_true"}
            elif get_origin(kind) is Literal:
                style = {"choices": get_args(kind)}
            group.add_argument("--" + entry.name.replace("_", "-"), help=text, **style)
    return parser
