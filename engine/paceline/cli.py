"""The `paceline` command."""

import logging
import os
import signal
import sys
from dataclasses import replace

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.settings import FrontendConfig
from paceline.ipc.launch import start_engine
from paceline.server.flags import read_flags
from paceline.server.processes.engines import StartEngine, start_replicas
from paceline.server.settings import BatchConfig, ServerConfig
from paceline.version import __version__

USAGE = """usage: paceline COMMAND [flags]

  serve MODEL      serve a model over OpenAI's API
  run-batch MODEL  answer an OpenAI batch file
  chat             talk to a running server

`paceline COMMAND --help` lists a command's flags."""


def serve(words: list[str], start: StartEngine) -> int:
    engine, frontend, server = read_flags("serve", words, EngineConfig, FrontendConfig, ServerConfig)
    if not server.api_key and (key := os.environ.get("VLLM_API_KEY")):
        server = replace(server, api_key=[key])
    _set_up_downloads(server)
    with start_replicas(engine, server, start) as replicas:
        from paceline.server.processes import supervisor  # imported while the model loads

        return supervisor.serve(replicas, engine, frontend, server)


def run_batch(words: list[str], start: StartEngine) -> int:
    engine, frontend, server, files = read_flags(
        "run-batch", words, EngineConfig, FrontendConfig, ServerConfig, BatchConfig
    )
    _set_up_downloads(server)
    with start_replicas(engine, server, start) as replicas:
        from paceline.server.openai import batch

        return batch.run_batch(replicas, engine, frontend, server, files)


def chat(words: list[str], start: StartEngine) -> int:
    from paceline.server import terminal

    return terminal.chat(words)


COMMANDS = {"serve": serve, "run-batch": run_batch, "chat": chat}


def main(words: list[str] | None = None, start: StartEngine = start_engine) -> None:
    command, *flags = (sys.argv[1:] if words is None else words) or ["--help"]
    if command in ("-h", "--help", "-v", "--version"):
        return print(USAGE if "h" in command else __version__)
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


def _set_up_downloads(config: ServerConfig) -> None:
    given = {"HF_HUB_CACHE": config.download_dir, "HF_TOKEN": config.hf_token}
    os.environ.update({name: value for name, value in given.items() if value})


def _set_up_process() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    for name in ("paceline", "uvicorn.access"):
        logging.getLogger(name).setLevel(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGINT):  # a shell starts its background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    # Prompts come one at a time, so a pool of threads would only add a hand-over.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
