"""llama.cpp's `llama-server`. The engine's `model` is a GGUF file."""

import re
from dataclasses import replace
from typing import Any

from paceline_bench.client.routes import OPENAI_ROUTES, Json, as_json, completion_body, openai_routes
from paceline_bench.engines.kind import Kind, ignore_eos
from paceline_bench.engines.server import Server
from paceline_bench.engines.slots import Slots
from paceline_bench.suite.engine_settings import EngineSettings
from paceline_bench.workloads.request import Request

SLOT_FLAGS = {"parallel", "-np", "ctx_size", "-c"}


def completion_with_schema(request: Request, fields: Json) -> Json:
    """Only its chat route reads `response_format`. Completions take the schema as `json_schema`."""
    schema = {} if request.json_schema is None else {"json_schema": request.json_schema}
    return completion_body(replace(request, json_schema=None), fields | schema)


def encode(body: Json) -> tuple[str, bytes]:
    """It ignores `repetition_penalty`, which it knows as `repeat_penalty`."""
    return as_json({"repeat_penalty" if key == "repetition_penalty" else key: body[key] for key in body})


def slot_settings(slots: Slots, given: EngineSettings) -> EngineSettings:
    """All slots share `--ctx-size`, so it must hold a whole context for each. The user's own flags stay."""
    if SLOT_FLAGS & given.args.keys():
        return EngineSettings()
    args = {"parallel": slots.count, "ctx_size": slots.count * slots.context_len, "max_model_len": None}
    return EngineSettings(args=args)


def describe(server: Server, log: str) -> dict[str, Any]:
    properties = server.json("/props")
    # No route gives the weights' format, but GGUF files are named after it.
    suffix = re.search(r"[-._](b?f16|f32|i?q\d\w*)\.gguf$", properties.get("model_path", "").lower())
    return {"version": properties.get("build_info"), "dtype": suffix and suffix[1]}


KIND = Kind(
    program="llama-server",
    arguments="--model {model} --host {host} --port {port}",
    docker_arguments="--entrypoint /app/llama-server {image}",  # /app is not on the images' PATH.
    settings={
        "max_model_len": "--ctx-size {}",
        "enable_prefix_caching": {True: "", False: "--no-cache-prompt"},
    },
    slot_settings=slot_settings,
    key_variable="LLAMA_API_KEY",
    routes=openai_routes("embeddings", "rerank")
    | {
        "chat": replace(OPENAI_ROUTES["chat"], encode=encode),
        "completions": replace(OPENAI_ROUTES["completions"], body=completion_with_schema, encode=encode),
    },
    token_ids=True,
    force_length=ignore_eos,
    describe=describe,
)
