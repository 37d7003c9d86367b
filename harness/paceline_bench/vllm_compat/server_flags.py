"""Gives the server parameters of a vLLM suite to another kind of server.

A parameter that changes the work is translated, or else the engine is skipped in that test. Only those
that merely tune vLLM are left out. A parameter that is listed nowhere here counts as changing the work.
"""

import re
from typing import Any

from paceline_bench.suite.schema import CommonArgs

Options = dict[str, Any]
TAKES_VLLM_FLAGS = ("vllm", "paceline")
FLAG_NAMES = {
    "sglang": {
        "chat_template": "chat_template",
        "data_parallel_size": "dp_size",
        "hf_overrides": "json_model_override_args",
        "kv_cache_dtype": "kv_cache_dtype",
        "load_format": "load_format",
        "pipeline_parallel_size": "pp_size",
        "quantization": "quantization",
        "revision": "revision",
        "seed": "random_seed",
        "tokenizer": "tokenizer_path",
        "trust_remote_code": "trust_remote_code",
    },
    "lmdeploy": {
        "hf_overrides": "hf_overrides",
        "kv_cache_dtype": "quant_policy",
        "revision": "revision",
        "trust_remote_code": "trust_remote_code",
    },
    "tgi": {"quantization": "quantize", "revision": "revision", "trust_remote_code": "trust_remote_code"},
    "trtllm": {
        "pipeline_parallel_size": "pp_size",
        "tokenizer": "tokenizer",
        "trust_remote_code": "trust_remote_code",
    },
    "transformers": {"trust_remote_code": "trust_remote_code"},
}
"""Each kind's names for vLLM's flags, beyond the common settings that every kind translates."""
LEAVES_THE_WORK_ALONE = re.compile(
    r"""(no_)?(
        # Scheduling, memory and kernels.
        async_scheduling | block_size | compilation_config(\..*)? | \w*cuda_?graph\w* | enable_chunked_prefill
        | enforce_eager | gpu_memory_utilization | kv_cache_memory_bytes | max_num_\w+ | num_scheduler_steps
        | num_gpu_blocks_override | optimization_level | swap_space | \w+_backend | api_server_count
        | disable_custom_all_reduce | enable_expert_parallel
        # Logging and naming.
        | (dis|en)able_log_\w+ | \w*uvicorn\w+ | served_model_name | download_dir
        # No two engines sample alike from one seed. A model that needs remote code fails to load without it.
        | seed | trust_remote_code
    )""",
    re.VERBOSE,
)
DEFAULT_VALUES = (None, False, "auto", "None")


def engine_settings(kind: str, args: Options, env: Options) -> Options:
    """Return the `args` and `env` with which `kind` does the same work as vLLM, or a reason to skip it."""
    if kind in TAKES_VLLM_FLAGS:
        return {"args": args, "env": env}
    names, translated, missing = FLAG_NAMES.get(kind, {}), {}, []
    for name, value in args.items():
        if name in CommonArgs.model_fields:
            translated[name] = value
        elif _is_default(name, value):
            continue
        elif name in names:
            translated[names[name]] = "fp8_e4m3" if (name, value) == ("kv_cache_dtype", "fp8") else value
        elif not LEAVES_THE_WORK_ALONE.fullmatch(name):
            missing.append(name)
    settings: Options = {
        "args": translated,
        "env": {name: value for name, value in env.items() if not name.startswith("VLLM_")},
    }
    if missing:
        settings["skip"] = cannot_apply(kind, missing[0])
    return settings


def loads_dummy_weights(kind: str) -> bool:
    return kind in TAKES_VLLM_FLAGS or "load_format" in FLAG_NAMES.get(kind, {})


def cannot_apply(engine: str, name: str) -> str:
    return f"{engine} cannot apply vLLM's {name}, so it would do other work than the test describes."


def _is_default(name: str, value: Any) -> bool:
    if name.endswith("_parallel_size"):
        return str(value) == "1"
    if name == "load_format":  # Every other format loads the same weights.
        return value != "dummy"
    return any(
        value is default or (isinstance(value, str) and value == default) for default in DEFAULT_VALUES
    )
