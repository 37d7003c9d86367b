"""LMDeploy's `api_server`."""

from dataclasses import replace

from paceline_bench.client.routes import OPENAI_ROUTES, openai_routes
from paceline_bench.engines.gauges import gauges_from_metrics
from paceline_bench.engines.kind import Kind, ignore_eos_and_keep_special_tokens

KIND = Kind(
    module="lmdeploy",
    program="lmdeploy",
    arguments="serve api_server {model} --server-name {host} --server-port {port}",
    settings={
        "dtype": "--dtype {}",
        "max_model_len": "--session-len {}",
        "tensor_parallel_size": "--tp {}",
        "enable_prefix_caching": {True: "--enable-prefix-caching", False: ""},
    },
    needs_gpu=True,
    package="lmdeploy",
    routes=openai_routes("chat", "responses", "messages")
    | {"completions": replace(OPENAI_ROUTES["completions"], ignores=("json_schema", "logprobs", "n"))},
    lacks=("priorities", "presence_penalty", "frequency_penalty"),
    force_length=ignore_eos_and_keep_special_tokens,
    read_gauges=gauges_from_metrics("lmdeploy"),
)
