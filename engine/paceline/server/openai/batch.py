"""`paceline run-batch`: answers an OpenAI batch file without HTTP."""

import asyncio
from pathlib import Path
from secrets import token_hex
from typing import Any, BinaryIO, Literal

import msgspec
from rich.console import Console
from rich.progress import Progress

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig, read_text
from paceline.server.app import describe, prepare
from paceline.server.lora_registry import check_adapter_names
from paceline.server.metrics import shared_cells
from paceline.server.openai.reply import Reply, StreamableReply
from paceline.server.openai.schemas import Json
from paceline.server.processes.engines import Replicas
from paceline.server.routes import ROUTES, Post
from paceline.server.service import Service, open_service
from paceline.server.settings import BatchConfig, ServerConfig

_AT_ONCE = 4096  # enough to keep any engine full


class Line(msgspec.Struct):
    custom_id: str
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


def run_batch(
    loop: Replicas,
    engine: EngineConfig,
    frontend: FrontendConfig,
    config: ServerConfig,
    files: BatchConfig,
) -> int:
    lines = read_lines(Path(files.input_file))
    assets = Assets(engine, frontend)

    async def run(input_processor: InputProcessor, output: BinaryIO) -> int:
        async with open_service(
            config, input_processor, engine.model, loop.connect(1), shared_cells(1)
        ) as service:
            room = asyncio.Semaphore(_AT_ONCE)
            answers = [asyncio.create_task(_answer(service, line, room)) for line in lines]
            with Progress(console=Console(stderr=True)) as progress:
                for answer in progress.track(answers, description="Answering"):
                    output.write(msgspec.json.encode(await answer) + b"\n")
            return int(service.client.dead)

    input_processor = InputProcessor(assets, loop.wait_until_loaded(), engine.seed)
    check_adapter_names(config, engine.model, input_processor.info)
    try:
        with Path(files.output_file).open("wb") as output:
            return asyncio.run(run(input_processor, output))
    except OSError as error:
        raise ConfigError(f"{files.output_file} cannot be written: {error.strerror}") from None


def read_lines(path: Path) -> list[Line]:
    lines = []
    for number, text in enumerate(read_text(path).split("\n"), 1):
        try:
            lines += [msgspec.json.decode(text, type=Line)] if text.strip() else []
        except (RecursionError, ValueError) as error:
            raise ConfigError(
                f"{path}, line {number} must be one request as a JSON object: {error}"
            ) from None
    if not lines:
        raise ConfigError(f"{path} holds no requests")
    return lines


async def _answer(service: Service, line: Line, room: asyncio.Semaphore) -> Json:
    request_id, status = token_hex(16), 200
    try:
        if not isinstance(route := ROUTES.get(line.url), Post) or route.takes_form:
            raise RequestError(f"A batch cannot use the route {line.url!r}.", "url", 404)
        async with room:
            body: Any = await prepare(service, route, bytes(line.body), request_id)
            if isinstance(body, Reply):
                if isinstance(body, StreamableReply) and body.streaming:
                    raise RequestError("A batch cannot stream.", "stream")
                async for _ in service.client.start(body.sequences, streaming=False):
                    pass
                body = body.whole()
    except Exception as error:
        body, status = describe(error)
    response = {"status_code": status, "request_id": request_id, "body": body}
    return {
        "id": f"batch_req_{request_id}",
        "custom_id": line.custom_id,
        "response": response,
        "error": body.get("error"),
    }
