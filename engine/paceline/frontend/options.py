"""Turns options into settings."""

import json
import logging
import re
from collections.abc import Mapping
from os import PathLike, fspath
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from paceline.config import ConfigError

log = logging.getLogger("paceline")
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")

# These tune vLLM's insides, or ask for what paceline always does. No value changes a result.
IGNORED = frozenset(
    """
    aggregate_engine_logging all2all_backend async_scheduling attention_backend attention_config
    compilation_config cudagraph_capture_sizes cudagraph_metrics
    disable_access_log_for_endpoints disable_cascade_attn disable_custom_all_reduce disable_fastapi_docs
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests
    disable_uvicorn_access_log enable_auto_tool_choice
    enable_dbo enable_flashinfer_autotune enable_prompt_tokens_details enable_request_id_headers
    fully_sharded_loras guided_decoding_backend ir_op_priority kernel_config language_model_only
    linear_backend log_error_stack max_cudagraph_capture_size max_log_len
    max_long_partial_prefills max_num_partial_prefills max_parallel_loading_workers max_seq_len_to_capture
    mm_processor_cache_gb moe_backend num_scheduler_steps optimization_level performance_mode
    prefix_caching_hash_algo renderer_num_workers root_path safetensors_load_strategy
    scheduler_reserve_full_isl skip_mm_profiling specialize_active_lora stream_interval
    swap_space use_tqdm_on_load uvicorn_log_level watermark
    """.split()  # noqa: SIM905
)

# These would change results, except at the values given.
ONLY_AT = {
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "kv_offloading_backend": ("native",),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "response_role": ("assistant",),
    "skip_tokenizer_init": (False,),
    "structured_outputs_config": ({"backend": "auto"}, {"backend": "guidance"}, {"backend": "xgrammar"}),
    "tokenizer_mode": ("auto", "hf"),
}


def split_options(options: Mapping[str, Any], *kinds: type) -> list[Any]:
    """Build one settings object of each kind from vLLM-style options. The rest are ignored or refused."""
    options = {name: value for name, value in options.items() if value is not None}
    names = [get_type_hints(kind) for kind in kinds]
    others = {
        name: as_json(value) for name, value in options.items() if not any(name in own for own in names)
    }
    for name, value in others.items():
        if name in ONLY_AT and value not in ONLY_AT[name]:
            supported = " or ".join(map(str, ONLY_AT[name]))
            raise ConfigError(f"{_spell(name)} {value} is not supported, only {supported}")
        if name not in ONLY_AT and name not in IGNORED:
            raise ConfigError(f"{_spell(name)} is not supported")
    if ignored := sorted(IGNORED.intersection(others)):
        log.info("Ignoring options that only vLLM needs: %s", ", ".join(map(_spell, ignored)))
    return [
        kind(**{name: convert(name, options[name], own[name]) for name in own if name in options})
        for kind, own in zip(kinds, names, strict=True)
    ]


def as_json(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value


def convert(name: str, value: Any, kind: Any) -> Any:
    """A word from the command line, or a Python value, as a setting of this type."""
    base = without_none(kind)
    if name == "max_model_len" and value in ("auto", "-1", -1):
        return None
    if name == "dtype":
        value = str(value).removeprefix("torch.")
        value = {"half": "float16", "float": "float32"}.get(value, value)
    elif name == "model_impl" and value == "vllm":
        value = "paceline"
    elif isinstance(value, PathLike):
        value = fspath(value)
    if get_origin(base) is list and not isinstance(value, list):
        value = as_json(value) if isinstance(as_json(value), list) else [str(value)]
    elif dict in (base, get_origin(base)):
        value = as_json(value)
    elif base is int and (size := _SIZE.fullmatch(str(value))):  # 8k is 8000 and 8K is 8192
        value = int(
            float(size[1]) * (1024 if size[2].isupper() else 1000) ** (1 + "kmg".index(size[2].lower()))
        )
    try:
        return float(value) if base is float else msgspec.convert(value, kind, strict=False)
    except (TypeError, ValueError) as error:
        cause = f"it must be one of {', '.join(get_args(base))}" if get_origin(base) is Literal else error
        raise ConfigError(f"{_spell(name)} cannot be {value!r}: {cause}") from None


def without_none(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")
