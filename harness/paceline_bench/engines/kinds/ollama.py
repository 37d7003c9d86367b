"""Ollama. The model, a GGUF file or a Hugging Face checkpoint, is imported into a temporary store."""

import json
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import Any

from paceline_bench.client.routes import OPENAI_ROUTES, openai_routes
from paceline_bench.engines.kind import Kind
from paceline_bench.engines.server import Server
from paceline_bench.engines.slots import Slots
from paceline_bench.errors import ServerError
from paceline_bench.suite.engine_settings import EngineSettings


def import_model(server: Server, program: list[str], env: dict[str, str], model: str) -> None:
    """Create two models from the same weights: `chat`, and `raw` for completions."""
    store = Path(env["OLLAMA_MODELS"])
    if Path(model).exists():
        source = Path(model).resolve()
    else:
        from huggingface_hub import snapshot_download

        source = store / "checkpoint"
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors"], local_dir=source)
    # Ollama puts the chat template round a plain completion too, unless the model's template is empty.
    modelfiles = {"chat": f"FROM {json.dumps(str(source), ensure_ascii=False)}\n"}
    modelfiles["raw"] = modelfiles["chat"] + 'TEMPLATE "{{ .Prompt }}"\n'
    for name, text in modelfiles.items():
        (modelfile := store / f"Modelfile.{name}").write_text(text)
        created = subprocess.run([*program, "create", name, "-f", modelfile], env=env, capture_output=True)
        if created.returncode:
            raise ServerError(f"`ollama create` failed: {created.stderr.decode(errors='replace')[-300:]}")
    server.served_name, server.names_by_endpoint = "raw", {"chat": "chat"}


def slot_settings(slots: Slots, given: EngineSettings) -> EngineSettings:
    """Its defaults are one slot and, on a large GPU, a context of 262,144 tokens for each."""
    env = {"OLLAMA_NUM_PARALLEL": slots.count, "OLLAMA_CONTEXT_LENGTH": slots.context_len}
    return EngineSettings(env={name: value for name, value in env.items() if name not in given.env})


def describe(server: Server, log: str) -> dict[str, Any]:
    details = server.json("/api/show", {"model": server.served_name})["details"]
    return {"version": server.json("/api/version")["version"], "dtype": details["quantization_level"].lower()}


KIND = Kind(
    program="ollama",
    arguments="serve",
    # As root it would leave a store that we could not delete. It writes a key into its home.
    docker_arguments="--user {user} --env HOME={scratch} --entrypoint ollama {image}",
    env={
        "OLLAMA_HOST": "{host}:{port}",
        "OLLAMA_MODELS": "{scratch}",
        "OLLAMA_MAX_QUEUE": "8192",
        "OLLAMA_KEEP_ALIVE": "-1",
        "OLLAMA_NO_CLOUD": "1",
    },
    settings={"max_model_len": "OLLAMA_CONTEXT_LENGTH={}", "enable_prefix_caching": {True: ""}},
    slot_settings=slot_settings,
    routes=openai_routes("chat", "embeddings")
    | {"completions": replace(OPENAI_ROUTES["completions"], ignores=("json_schema",))},
    lacks=("priorities", "top_k", "min_p", "repetition_penalty"),
    prepare=import_model,
    describe=describe,
)
