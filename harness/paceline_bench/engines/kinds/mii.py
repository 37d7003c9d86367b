"""DeepSpeed-MII's OpenAI server."""

import json
from dataclasses import replace

from paceline_bench.client.routes import Json, as_json, openai_routes
from paceline_bench.engines.kind import Kind

MAX_TEMPLATE_TOKENS = 1024


def encode(body: Json) -> tuple[str, bytes]:
    """Encode a body, with the two fields that MII reads in its own way."""
    body = dict(body)
    if body.get("temperature") == 0:  # It always samples, and refuses a temperature of 0.
        body |= {"temperature": 1.0, "top_k": 1}
    if "min_tokens" in body:
        # It counts the prompt towards `min_tokens`. Too much does no harm, since `max_tokens` still ends the
        # output, so the prompt's size in bytes stands in for its unknown size in tokens.
        prompt = json.dumps(body.get("prompt") or body.get("messages"))
        body["min_tokens"] += len(prompt) + MAX_TEMPLATE_TOKENS
    return as_json(body)


KIND = Kind(
    module="mii.entrypoints.openai_api_server",
    arguments="--model {model} --host {host} --port {port}",
    settings={
        "max_model_len": "--max-length {}",
        "tensor_parallel_size": "--tensor-parallel {}",
        "enable_prefix_caching": {False: ""},
    },
    needs_gpu=True,
    package="deepspeed-mii",
    routes={
        name: replace(route, encode=encode) for name, route in openai_routes("completions", "chat").items()
    },
    lacks=(
        *("priorities", "json_schema", "images"),
        *("min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    ),
    force_length=lambda length: {"min_tokens": length},
)
