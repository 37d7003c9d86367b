"""LMDeploy's `api_server`."""

from dataclasses import replace

from paceline_bench.client.routes import OPENAI_ROUTES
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
    routes={
        "completions": replace(OPENAI_ROUTES["completions"], ignores=("json_schema", "logprobs")),
        "chat": OPENAI_ROUTES["chat"],
    },
    lacks=("priorities", "presence_penalty", "frequency_penalty"),
    force_length=ignore_eos_and_keep_special_tokens,
)
