"""SGLang."""

from typing import Any

from paceline_bench.client.routes import openai_routes
from paceline_bench.engines.gauges import Gauges
from paceline_bench.engines.kind import Kind, ignore_eos_and_keep_special_tokens
from paceline_bench.engines.server import Server
from paceline_bench.errors import ServerError


def server_info(server: Server) -> dict[str, Any]:
    """Return its version and every setting that it runs with."""
    try:
        return server.json("/server_info")
    except ServerError:  # Older releases have only this route, which current ones deprecate.
        return server.json("/get_server_info")


def describe(server: Server, log: str) -> dict[str, Any]:
    info = server_info(server)
    return {
        "version": info.get("version"),
        "device": info.get("device"),
        "dtype": None if info.get("dtype") == "auto" else info.get("dtype"),
        "quantization": info.get("quantization"),
        "kv_cache_tokens": info.get("max_total_num_tokens"),
    }


def read_gauges(server: Server) -> Gauges:
    """Its /metrics page needs a flag, and this route does not."""
    loads = server.json("/v1/loads?include=core")["loads"]
    keys = ("num_running_reqs", "num_waiting_reqs", "token_usage")
    return Gauges.of_replicas(*([load[key] for load in loads] for key in keys))


KIND = Kind(
    module="sglang.launch_server",
    # Its own warm-up starts after its port opens, so it could fall into a timed pass. For a multimodal model
    # it sends an image, and ends the server if that fails.
    arguments="--model-path {model} --skip-server-warmup --host {host} --port {port}",
    settings={
        "dtype": "--dtype {}",
        "max_model_len": "--context-length {}",
        "tensor_parallel_size": "--tp-size {}",
        "enable_prefix_caching": {True: "", False: "--disable-radix-cache"},
    },
    # Without the second flag it runs the highest value first, which is the reverse of vLLM.
    priority_args={"enable_priority_scheduling": True, "schedule_low_priority_values_first": True},
    cache_report_args={"enable_cache_report": True},
    package="sglang",
    routes=openai_routes("completions", "chat", "responses", "messages", "embeddings"),
    lacks=(),
    token_ids=True,
    force_length=ignore_eos_and_keep_special_tokens,
    describe=describe,
    read_args=server_info,
    read_gauges=read_gauges,
)
