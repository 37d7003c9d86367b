"""The table of routes, and its OpenAPI description."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from paceline.frontend.input_processor import Task
from paceline.server import operations
from paceline.server.openai import audio, lora, pooling
from paceline.server.openai.chat import ChatReply
from paceline.server.openai.completions import CompletionReply
from paceline.server.openai.models import list_models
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
from paceline.server.openai.tokenization import detokenize, tokenize
from paceline.server.service import Service
from paceline.version import __version__


@dataclass(frozen=True)
class PlainRoute:
    """A route that takes no body."""

    method: str
    summary: str
    handler: Callable[[Service], Awaitable[Json | str]]


@dataclass(frozen=True)
class BodyRoute:
    """A route that takes a body. Its handler gets the body and the request's id, and may run in a thread."""

    summary: str
    schema: type[Body]
    handler: Callable[[Service, Any, str], Reply | Json | Awaitable[str]]
    task: Task | None = None  # what the model must be able to do
    method = "POST"

    @property
    def takes_form(self) -> bool:
        return "file" in self.schema.__struct_fields__


Route = PlainRoute | BodyRoute


async def openapi(service: Service) -> Json:
    routes = enabled_routes(service)
    responses = {"200": {"description": "Success"}, "default": {"description": "An error, in OpenAI's shape"}}
    paths: Json = {
        path: {route.method.lower(): {"summary": route.summary, "responses": responses}}
        for path, route in routes.items()
    }
    body_routes = {path: route for path, route in routes.items() if isinstance(route, BodyRoute)}
    schemas, components = msgspec.json.schema_components(
        [route.schema for route in body_routes.values()], ref_template="#/components/schemas/{name}"
    )
    components["AudioRequest"]["properties"]["file"] = {"type": "string", "format": "binary"}
    for (path, route), schema in zip(body_routes.items(), schemas, strict=True):
        media_type = "multipart/form-data" if route.takes_form else "application/json"
        paths[path]["post"]["requestBody"] = {"required": True, "content": {media_type: {"schema": schema}}}
    description: Json = {
        "openapi": "3.1.0",
        "info": {"title": "paceline", "version": __version__},
        "paths": paths,
        "components": {"schemas": components},
    }
    if prefix := service.config.path_prefix:
        description["servers"] = [{"url": prefix}]
    return description


ROUTES: dict[str, Route] = {
    "/v1/completions": BodyRoute("Complete a prompt", CompletionRequest, CompletionReply, "generate"),
    "/v1/chat/completions": BodyRoute("Answer a conversation", ChatRequest, ChatReply, "generate"),
    "/v1/responses": BodyRoute("Answer with a list of items", ResponsesRequest, ResponsesReply, "generate"),
    "/v1/embeddings": BodyRoute("Embed texts", pooling.EmbeddingRequest, pooling.EmbeddingReply, "embed"),
    "/classify": BodyRoute("Label texts", pooling.ClassifyRequest, pooling.ClassifyReply, "classify"),
    "/score": BodyRoute("Score pairs of texts", pooling.ScoreRequest, pooling.ScoreReply, "score"),
    "/v1/rerank": BodyRoute(
        "Rank documents for a query", pooling.RerankRequest, pooling.RerankReply, "score"
    ),
    "/v1/audio/transcriptions": BodyRoute(
        "Transcribe speech", audio.AudioRequest, audio.transcribe, "transcribe"
    ),
    "/v1/audio/translations": BodyRoute(
        "Translate speech into English", audio.AudioRequest, audio.translate, "transcribe"
    ),
    "/tokenize": BodyRoute("Turn text or a conversation into token ids", TokenizeRequest, tokenize),
    "/detokenize": BodyRoute("Turn token ids into text", DetokenizeRequest, detokenize),
    "/metrics": PlainRoute("GET", "Metrics for Prometheus", operations.metrics),
    "/openapi.json": PlainRoute("GET", "This description", openapi),
    "/v1/models": PlainRoute("GET", "List the served model's names and adapters", list_models),
    "/health": PlainRoute("GET", "Whether the engine is alive", operations.health),
    "/version": PlainRoute("GET", "The version, and the settings that the engine chose", operations.version),
    "/reset_prefix_cache": PlainRoute("POST", "Empty the prefix cache", operations.reset_prefix_cache),
}
ROUTES["/v1/score"] = ROUTES["/score"]
ROUTES["/rerank"] = ROUTES["/v2/rerank"] = ROUTES["/v1/rerank"]
PROFILE_ROUTES: dict[str, Route] = {
    "/start_profile": PlainRoute("POST", "Start a profile", operations.start_profile),
    "/stop_profile": PlainRoute("POST", "Write the profile as a Chrome trace", operations.stop_profile),
}
LORA_ROUTES: dict[str, Route] = {
    "/v1/load_lora_adapter": BodyRoute("Serve an adapter", lora.LoadRequest, lora.load),
    "/v1/unload_lora_adapter": BodyRoute("Stop serving an adapter", lora.UnloadRequest, lora.unload),
}


def enabled_routes(service: Service) -> dict[str, Route]:
    """Return the routes that the server's flags turn on."""
    routes = dict(ROUTES)
    if service.config.profiler_dir:
        routes |= PROFILE_ROUTES
    if service.adapters.updatable:
        routes |= LORA_ROUTES
    if service.config.disable_fastapi_docs:
        del routes["/openapi.json"]
    return routes
