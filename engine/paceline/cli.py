"""The `paceline` command."""

import logging
import os
import signal
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.settings import FrontendConfig
from paceline.ipc.launch import start_engine_in_own_process
from paceline.server.access import load_api_keys
from paceline.server.flags import read_flags
from paceline.server.processes.engines import StartEngine, start_replicas
from paceline.server.settings import BatchConfig, ServerConfig
from paceline.version import __version__

USAGE = """usage: paceline COMMAND [flags]

  serve MODEL      serve a model over OpenAI's and Anthropic's APIs
  run-batch MODEL  answer an OpenAI batch file
  chat             talk to a running server
  tune MODEL       measure the fastest kernel tiles for this GPU and a model

`paceline COMMAND --help` lists a command's flags."""


def serve(words: list[str], start: StartEngine) -> int:
    engine, frontend, server = read_flags("serve", words, EngineConfig, FrontendConfig, ServerConfig)
    engine, server = _apply_server_settings(engine, server)
    if server.tokens_only:
        frontend = replace(frontend, skip_tokenizer_init=True)
    logging.getLogger("paceline").info("paceline %s is starting", __version__)
    with start_replicas(engine, server, start) as replicas:
        from paceline.server.processes import supervisor  # imported while the model loads

        return supervisor.serve(replicas, engine, frontend, server)


def run_batch(words: list[str], start: StartEngine) -> int:
    engine, frontend, server, files = read_flags(
        "run-batch", words, EngineConfig, FrontendConfig, ServerConfig, BatchConfig
    )
    engine, server = _apply_server_settings(engine, server)
    with start_replicas(engine, server, start) as replicas:
        from paceline.server.openai import batch

        return batch.run_batch(replicas, engine, frontend, server, files)


def chat(words: list[str], start: StartEngine) -> int:
    from paceline.server import terminal

    return terminal.chat(words)


def tune(words: list[str], start: StartEngine) -> int:
    """Takes all of `serve`'s flags, so that a command line or a --config file works for both."""
    engine, _, server = read_flags("tune", words, EngineConfig, FrontendConfig, ServerConfig)
    engine, _ = _apply_server_settings(engine, server)
    if not find_spec("triton"):
        raise ConfigError("tune measures GPU kernels, but Triton is not installed. A CPU needs no tuning")
    from paceline.tune import tune_model

    tune_model(engine)
    return 0


COMMANDS = {"serve": serve, "run-batch": run_batch, "chat": chat, "tune": tune}


def main(words: list[str] | None = None, start: StartEngine = start_engine_in_own_process) -> None:
    command, *flags = (sys.argv[1:] if words is None else words) or ["--help"]
    if command in ("-h", "--help"):
        return print(USAGE)
    if command in ("-v", "--version"):
        return print(__version__)
    _set_up_process()
    try:
        if command not in COMMANDS:
            raise ConfigError(f"there is no command {command!r}\n\n{USAGE}")
        sys.exit(COMMANDS[command](flags, start))
    except ConfigError as error:
        print(f"paceline: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _apply_server_settings(engine: EngineConfig, server: ServerConfig) -> tuple[EngineConfig, ServerConfig]:
    """Apply the server's settings that the engine processes inherit: logging, downloads and the API key."""
    logging.getLogger("paceline").setLevel(server.logging_level)
    hub_variables = {"HF_HUB_CACHE": server.download_dir, "HF_TOKEN": server.hf_token}
    os.environ.update({name: value for name, value in hub_variables.items() if value})
    if server.api_key_file and server.api_key:
        logging.getLogger("paceline").warning(
            "--api-key or VLLM_API_KEY is set, so no key in %s is accepted", server.api_key_file
        )
    elif server.api_key_file:
        server = replace(server, api_key=load_api_keys(Path(server.api_key_file)))
    if engine.kv_transfer_config and server.api_key:
        engine = replace(engine, kv_transfer_config={"api_key": server.api_key} | engine.kv_transfer_config)
    return engine, server


def _set_up_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for name in ("paceline", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT):  # a shell starts its background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    # Prompts come one at a time, so a pool of threads would only add a hand-over.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
