"""Text Generation Inference. Completions use its own stream, which reports exact counts."""

from paceline_bench.client.replies import Reader, Reply
from paceline_bench.client.routes import Json, Route, openai_routes
from paceline_bench.engines.kind import Kind, describe_from
from paceline_bench.workloads.request import Request


def generate_body(request: Request, fields: Json) -> Json:
    parameters = {key: value for key, value in fields.items() if key != "model"}
    # It refuses a temperature of 0 and a top_p of 1; leaving them out means the same.
    parameters["do_sample"] = parameters.get("temperature") != 0
    for key, neutral in (("temperature", 0), ("top_p", 1)):
        if parameters.get(key) == neutral:
            del parameters[key]
    if request.json_schema is not None:
        parameters["grammar"] = {"type": "json", "value": request.json_schema}
    return {
        "inputs": request.text,
        "parameters": parameters | {"max_new_tokens": request.output_len, "details": True},
    }


def read_event(event: Json, at: float, reply: Reply) -> None:
    token = event["token"]
    reply.add("" if token.get("special") else token["text"], at)
    if details := event.get("details"):
        reply.finished_at = at
        reply.input_tokens, reply.output_tokens = details.get("input_length"), details["generated_tokens"]


KIND = Kind(
    program="text-generation-launcher",
    arguments="--model-id {model} --hostname {host} --port {port}",
    docker_arguments="{image}",  # The image's entrypoint finds the CUDA libraries, then runs the launcher.
    # By default it refuses the 129th open request instead of queueing it.
    env={"MAX_CONCURRENT_REQUESTS": "8192", "USAGE_STATS": "off"},
    settings={
        "dtype": {"auto": "", "float16": "--dtype float16", "bfloat16": "--dtype bfloat16"},
        "max_model_len": "--max-total-tokens {}",
        "tensor_parallel_size": "--num-shard {}",
        "enable_prefix_caching": {True: "PREFIX_CACHING=1", False: "PREFIX_CACHING=0"},
    },
    key_variable="API_KEY",
    routes=openai_routes("chat")
    | {"completions": Route("/generate_stream", generate_body, Reader(read_event))},
    describe=describe_from("/info", version="version"),
)
