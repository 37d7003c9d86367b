"""vLLM."""

import contextlib
import re
from typing import Any

from paceline_bench.client.routes import OPENAI_ROUTES
from paceline_bench.engines.kind import Kind, ignore_eos_and_keep_special_tokens
from paceline_bench.engines.server import Server
from paceline_bench.errors import ServerError


def describe(server: Server, log: str) -> dict[str, Any]:
    """vLLM gives its dtype, quantization and device only in its log."""
    config = re.search(r"\bdtype=torch\.(\w+).*?\bquantization=([\w-]+).*?\bdevice_config=(\w+)", log)
    dtype, quantization, device = config.groups() if config else (None, "None", None)
    capacity = re.search(r"KV cache size: ([\d,]+) tokens", log)
    if not capacity:
        with contextlib.suppress(ServerError):
            capacity = re.search(r'kv_cache_size_tokens="(\d+)"', server.fetch("/metrics").decode())
    return {
        "version": server.json("/version").get("version"),
        "device": device,
        "dtype": dtype,
        "quantization": None if quantization == "None" else quantization,
        "kv_cache_tokens": capacity and int(capacity[1].replace(",", "")),
    }


KIND = Kind(
    module="vllm.entrypoints.cli.main",
    program="vllm",
    arguments="serve {model} --host {host} --port {port}",
    env={"VLLM_NO_USAGE_STATS": "1"},
    settings={
        "dtype": "--dtype {}",
        "max_model_len": "--max-model-len {}",
        "tensor_parallel_size": "--tensor-parallel-size {}",
        "enable_prefix_caching": {True: "--enable-prefix-caching", False: "--no-enable-prefix-caching"},
    },
    priority_args={"scheduling_policy": "priority"},
    cache_report_args={"enable_prompt_tokens_details": True},
    key_variable="VLLM_API_KEY",
    routes=OPENAI_ROUTES,
    lacks=(),
    counts=True,
    token_ids=True,
    returns_token_ids=True,
    force_length=ignore_eos_and_keep_special_tokens,
    describe=describe,
    compile_notice="JIT compilation during inference",
)
