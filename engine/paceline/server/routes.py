"""The table of routes, and the ones that generate nothing."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from time import time_ns
from typing import Any

import msgspec

from paceline.frontend.chat.template import images_in
from paceline.frontend.input_processor import Task
from paceline.frontend.params import MAX_TEXT, RequestError, check_size
from paceline.server.openai import audio, pooling
from paceline.server.openai import lora as adapters
from paceline.server.openai.chat import ChatReply
from paceline.server.openai.completions import CompletionReply
from paceline.server.openai.conversation import render_prompt
from paceline.server.openai.reply import Reply
from paceline.server.openai.responses import ResponsesReply
from paceline.server.openai.schemas import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    Json,
    ResponsesRequest,
    TokenizeRequest,
)
from paceline.server.processes.replica_client import ReplicaClient
from paceline.server.service import Service
from paceline.version import __version__

_SETTLED = (
    "device",
    "dtype",
    "quantization",
    "vocab_size",
    "max_model_len",
    "kv_cache_tokens",
    "task",
    "media",
)


@dataclass(frozen=True)
class Query:
    """A route that takes no body."""

    method: str
    summary: str
    answer: Callable[[Service], Awaitable[Json | str]]


@dataclass(frozen=True)
class Post:
    """A route that takes a body. `answer` gets the body and the request's id, and may run in a thread."""

    summary: str
    schema: type[Body]
    answer: Callable[[Service, Any, str], Reply | Json | Awaitable[str]]
    task: Task | None = None  # what the model must be able to do
    method = "POST"

    @property
    def takes_form(self) -> bool:
        return "file" in self.schema.__struct_fields__


async def health(service: Service) -> str:
    if service.client.dead:
        raise RequestError("The engine has stopped.", status=503)
    return service.client.health() if isinstance(service.client, ReplicaClient) else ""


async def version(service: Service) -> Json:
    return {"version": __version__} | {name: getattr(service.input_processor.info, name) for name in _SETTLED}


async def models(service: Service) -> Json:
    card = {"object": "model", "created": service.created, "owned_by": "paceline", "root": service.model}
    card |= {"parent": None, "max_model_len": service.input_processor.info.max_model_len}
    cards = [{"id": name, **card} for name in service.names]
    for name, (_, path) in service.adapters.read().items():
        cards.append({"id": name, **card, "root": path, "parent": service.names[0]})
    return {"object": "list", "data": cards}


async def metrics(service: Service) -> str:
    page = service.metrics.page(service.names[0], await service.stats())
    return page + service.client.metrics_page() if isinstance(service.client, ReplicaClient) else page


def tokenize(service: Service, body: TokenizeRequest, request_id: str) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    tokenizer, plain = service.input_processor.tokenizer, body.messages is None
    text = body.prompt or "" if plain else render_prompt(service, body, body.messages or [])
    if images := images_in(body.messages or []):
        text, _ = service.input_processor.with_images(text, images)
    check_size("prompt" if plain else "messages", len(text), MAX_TEXT, "characters")
    tokens = tokenizer.encode(text, plain if body.add_special_tokens is None else body.add_special_tokens)
    spellings = list(map(tokenizer.spelling, tokens)) if body.return_token_strs else None
    limit = service.input_processor.info.max_model_len
    return {"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": spellings}


def detokenize(service: Service, body: DetokenizeRequest, request_id: str) -> Json:
    service.input_processor.check_ids("tokens", body.tokens)
    return {"prompt": service.input_processor.tokenizer.decode(body.tokens)}


async def openapi(service: Service) -> Json:
    posts = {path: route for path, route in routes_of(service).items() if isinstance(route, Post)}
    schemas, components = msgspec.json.schema_components(
        [route.schema for route in posts.values()], ref_template="#/components/schemas/{name}"
    )
    answers = {"200": {"description": "Success"}, "default": {"description": "An error, in OpenAI's shape"}}
    paths: Json = {
        path: {route.method.lower(): {"summary": route.summary, "responses": answers}}
        for path, route in routes_of(service).items()
    }
    components["AudioRequest"]["properties"]["file"] = {"type": "string", "format": "binary"}
    for (path, route), schema in zip(posts.items(), schemas, strict=True):
        kind = "multipart/form-data" if route.takes_form else "application/json"
        paths[path]["post"]["requestBody"] = {"required": True, "content": {kind: {"schema": schema}}}
    info = {"title": "paceline", "version": __version__}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": components}}


async def reset_prefix_cache(service: Service) -> str:
    await service.client.call("reset_prefix_cache")
    return ""


async def start_profile(service: Service) -> str:
    await service.client.call("start_profile")
    return ""


async def stop_profile(service: Service) -> Json:
    path = Path(service.config.trace_folder or "", f"paceline-{time_ns()}.trace.json").absolute()
    await service.client.call("stop_profile", str(path))
    return {"trace": str(path)}


ROUTES: dict[str, Query | Post] = {
    "/v1/completions": Post("Complete a prompt", CompletionRequest, CompletionReply, "generate"),
    "/v1/chat/completions": Post("Answer a conversation", ChatRequest, ChatReply, "generate"),
    "/v1/responses": Post("Answer with a list of items", ResponsesRequest, ResponsesReply, "generate"),
    "/v1/embeddings": Post("Embed texts", pooling.EmbeddingRequest, pooling.EmbeddingReply, "embed"),
    "/classify": Post("Label texts", pooling.ClassifyRequest, pooling.ClassifyReply, "classify"),
    "/score": Post("Score pairs of texts", pooling.ScoreRequest, pooling.ScoreReply, "score"),
    "/v1/rerank": Post("Rank documents for a query", pooling.RerankRequest, pooling.RerankReply, "score"),
    "/v1/audio/transcriptions": Post("Write speech down", audio.AudioRequest, audio.transcribe, "transcribe"),
    "/v1/audio/translations": Post(
        "Put speech in English", audio.AudioRequest, audio.translate, "transcribe"
    ),
    "/tokenize": Post("Turn text or a conversation into token ids", TokenizeRequest, tokenize),
    "/detokenize": Post("Turn token ids into text", DetokenizeRequest, detokenize),
    "/metrics": Query("GET", "Metrics for Prometheus", metrics),
    "/openapi.json": Query("GET", "This description", openapi),
    "/v1/models": Query("GET", "List the served model's names and adapters", models),
    "/health": Query("GET", "Whether the engine is alive", health),
    "/version": Query("GET", "The version, and what the engine settled on at start", version),
    "/reset_prefix_cache": Query("POST", "Forget cached prefixes", reset_prefix_cache),
}
ROUTES |= {"/v1/score": ROUTES["/score"]} | dict.fromkeys(("/rerank", "/v2/rerank"), ROUTES["/v1/rerank"])
_PROFILE_ROUTES = {
    "/start_profile": Query("POST", "Start a profile", start_profile),
    "/stop_profile": Query("POST", "Write the profile as a Chrome trace", stop_profile),
}
_ADAPTER_ROUTES = {
    "/v1/load_lora_adapter": Post("Serve an adapter", adapters.LoadRequest, adapters.load),
    "/v1/unload_lora_adapter": Post("Stop serving an adapter", adapters.UnloadRequest, adapters.unload),
}


def routes_of(service: Service) -> dict[str, Query | Post]:
    routes = ROUTES | (_PROFILE_ROUTES if service.config.trace_folder else {})
    return routes | (_ADAPTER_ROUTES if service.adapters.may_change else {})
