"""The table of routes, and its OpenAPI description."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec

from paceline.frontend.input_processor import Task
from paceline.server import operations, rl
from paceline.server.anthropic.errors import anthropic_error
from paceline.server.anthropic.messages import MessagesReply, count_tokens
from paceline.server.anthropic.request import CountTokensRequest, MessagesRequest
from paceline.server.openai import audio, lora, pooling
from paceline.server.openai.chat import ChatReply
from paceline.server.openai.completions import CompletionReply
from paceline.server.openai.errors import error_response
from paceline.server.openai.models import list_models, retrieve_model
from paceline.server.openai.reply import Reply
from paceline.server.openai.responses import history
from paceline.server.openai.responses.reply import ResponsesReply, count_input_tokens
from paceline.server.openai.schemas import (
    Body,
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    InputTokensRequest,
    Json,
    ResponsesRequest,
    TokenizeRequest,
)
from paceline.server.openai.tokenization import detokenize, tokenize
from paceline.server.service import Service
from paceline.server.tokens import TokensReply, TokensRequest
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


@dataclass(frozen=True)
class IdRoute:
    """A route whose path ends in an id, which its handler gets."""

    method: str
    path: str  # up to the slash before the id
    summary: str
    handler: Callable[[Service, str], Json]


@dataclass(frozen=True)
class ControlRoute:
    """A route for RL. Its arguments come from the query string, a JSON body, or both."""

    method: str
    summary: str
    schema: type[msgspec.Struct]
    handler: Callable[[Service, Any], Awaitable[Json]]


Route = PlainRoute | BodyRoute | IdRoute | ControlRoute


def error_for_path(path: str, error: BaseException, log_stack: bool) -> tuple[Json, int]:
    """Return an error's body, in the shape of the API that `path` belongs to, and its HTTP status."""
    body, status = error_response(error, log_stack)
    return anthropic_error(body) if path.startswith("/v1/messages") else body, status


async def openapi(service: Service) -> Json:
    routes = enabled_routes(service)
    responses = {"200": {"description": "Success"}, "default": {"description": "An error"}}
    paths: Json = {
        path: {route.method.lower(): {"summary": route.summary, "responses": responses}}
        for path, route in routes.items()
    }
    id_parameter = {"name": "id", "in": "path", "required": True, "schema": {"type": "string"}}
    for each in ID_ROUTES:
        operation = {"summary": each.summary, "parameters": [id_parameter], "responses": responses}
        paths.setdefault(each.path + "/{id}", {})[each.method.lower()] = operation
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
    "/v1/responses/input_tokens": BodyRoute(
        "Count the prompt tokens of such a request", InputTokensRequest, count_input_tokens, "generate"
    ),
    "/v1/messages": BodyRoute("Answer in Anthropic's form", MessagesRequest, MessagesReply, "generate"),
    "/v1/messages/count_tokens": BodyRoute(
        "Count the prompt tokens of such a request", CountTokensRequest, count_tokens, "generate"
    ),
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
ID_ROUTES = [
    IdRoute("GET", "/v1/models", "Describe the model or adapter of that name", retrieve_model),
    IdRoute("GET", "/v1/responses", "Read a stored response", history.retrieve),
    IdRoute("DELETE", "/v1/responses", "Delete a stored response", history.delete),
]
# OpenAI has these routes. They must not be read as the end of a response's id, which may hold a slash.
_ABSENT_SUBROUTES = ("/input_items", "/cancel", "/responses/compact")
PROFILE_ROUTES: dict[str, Route] = {
    "/start_profile": PlainRoute("POST", "Start a profile", operations.start_profile),
    "/stop_profile": PlainRoute("POST", "Write the profile as a Chrome trace", operations.stop_profile),
}
LORA_ROUTES: dict[str, Route] = {
    "/v1/load_lora_adapter": BodyRoute("Serve an adapter", lora.LoadRequest, lora.load),
    "/v1/unload_lora_adapter": BodyRoute("Stop serving an adapter", lora.UnloadRequest, lora.unload),
}
TOKEN_ROUTES: dict[str, Route] = {
    "/inference/v1/generate": BodyRoute("Continue token ids", TokensRequest, TokensReply, "generate"),
}
RL_ROUTES: dict[str, Route] = {
    "/pause": ControlRoute("POST", "Stop generating", rl.Pause, rl.pause),
    "/resume": ControlRoute("POST", "Go on generating", rl.Nothing, rl.resume),
    "/is_paused": ControlRoute("GET", "Whether the engine is paused", rl.Nothing, rl.is_paused),
    "/abort_requests": ControlRoute("POST", "End every open request", rl.AbortRequests, rl.abort_requests),
    "/sleep": ControlRoute("POST", "Pause, and free the GPU's memory", rl.Sleep, rl.sleep),
    "/wake_up": ControlRoute("POST", "Take the memory back, and resume", rl.WakeUp, rl.wake_up),
    "/is_sleeping": ControlRoute("GET", "Whether the engine is asleep", rl.Nothing, rl.is_sleeping),
    "/get_world_size": ControlRoute("GET", "The number of workers", rl.WorldSize, rl.get_world_size),
    "/init_weight_transfer_engine": ControlRoute("POST", "Join a trainer's group", rl.Join, rl.join_trainer),
    "/shutdown_weight_transfer_engine": ControlRoute("POST", "Leave it", rl.Nothing, rl.leave_trainer),
    "/start_weight_update": ControlRoute("POST", "Begin an update", rl.Nothing, rl.start_weight_update),
    "/update_weights": ControlRoute("POST", "Take new weights", rl.UpdateWeights, rl.update_weights),
    "/finish_weight_update": ControlRoute("POST", "End the update", rl.Finish, rl.finish_weight_update),
    "/collective_rpc": ControlRoute("POST", "Reload a checkpoint", rl.CollectiveRpc, rl.collective_rpc),
    "/weight_info": ControlRoute("GET", "The weights' version", rl.Nothing, rl.weight_info),
    "/update_weight_version": ControlRoute("POST", "Name that version", rl.Version, rl.update_weight_version),
}


def enabled_routes(service: Service) -> dict[str, Route]:
    """Return the routes that the server's flags turn on."""
    routes = dict(ROUTES)
    if service.config.profiler_dir:
        routes |= PROFILE_ROUTES
    if service.adapters.updatable:
        routes |= LORA_ROUTES
    if service.config.enable_scale_out or service.config.tokens_only:
        routes |= TOKEN_ROUTES
    if service.config.server_dev_mode:
        routes |= RL_ROUTES
    if service.config.disable_fastapi_docs:
        del routes["/openapi.json"]
    return routes


def id_routes_at(path: str) -> list[Route]:
    if path.endswith(_ABSENT_SUBROUTES):
        return []
    return [route for route in ID_ROUTES if path.startswith(route.path + "/")]
