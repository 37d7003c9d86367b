"""Triton Inference Server with TensorRT-LLM. The engine's `model` is a model repository.

Current repositories hold one model, `tensorrt_llm`, which wraps TensorRT-LLM's LLM API. Older ones hold
a built engine behind a model named `ensemble`. The first request finds out which it is.
"""

from dataclasses import replace

from paceline_bench.client.replies import Reader, Reply
from paceline_bench.client.routes import Json, Route
from paceline_bench.engines.kind import Kind, describe_from
from paceline_bench.workloads.request import Request


def _sampling(request: Request, fields: Json) -> Json:
    sampling = {key: value for key, value in fields.items() if key != "model"}
    if sampling.get("temperature") == 0:
        sampling |= {"temperature": 1.0, "top_k": 1}
    return {"max_tokens": request.output_len} | sampling


def llm_api_body(request: Request, fields: Json) -> Json:
    sampling = _sampling(request, fields) | {"exclude_input_from_output": True}
    inputs = {f"sampling_param_{key}": value for key, value in sampling.items()}
    return {"text_input": request.text, "streaming": True, "return_finish_reason": True} | inputs


def read_llm_api_event(event: Json, at: float, reply: Reply) -> None:
    """Each event repeats the whole text so far."""
    if new_text := event["text_output"][len(reply.text) :]:
        reply.add(new_text, at)
    reply.reached_limit = event.get("finish_reason") == "length"


def ensemble_body(request: Request, fields: Json) -> Json:
    return {"text_input": request.text, "stream": True} | _sampling(request, fields)


def read_ensemble_event(event: Json, at: float, reply: Reply) -> None:
    if text := event["text_output"]:
        reply.add(text, at)


LLM_API = Route("/v2/models/tensorrt_llm/generate_stream", llm_api_body, Reader(read_llm_api_event, "stream"))
ENSEMBLE = Route("/v2/models/ensemble/generate_stream", ensemble_body, Reader(read_ensemble_event, "stream"))

_ENSEMBLE_KIND = Kind(
    program="tritonserver",
    arguments="--model-repository={model} --http-address={host} --http-port={port} "
    "--allow-grpc=false --allow-metrics=false",
    docker_arguments="{image} tritonserver",  # The image's entrypoint sets the library path.
    needs_gpu=True,
    routes={"completions": ENSEMBLE},
    models_path=None,
    lacks=("priorities", "json_schema", "images"),
    force_length=lambda length: {"min_tokens": length},
    describe=describe_from("/v2", version="version"),
)
# The LLM API's model has an input for neither `ignore_eos` nor `min_tokens`.
KIND = replace(
    _ENSEMBLE_KIND, routes={"completions": LLM_API}, force_length=None, older_protocol=_ENSEMBLE_KIND
)
