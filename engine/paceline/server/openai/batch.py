"""`paceline run-batch`: answers an OpenAI batch file without HTTP."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
from paceline.server.dispatch import dispatch, json_error_cause
from paceline.server.lora_registry import check_adapter_names
from paceline.server.metrics import shared_cells
from paceline.server.openai.reply import Reply, StreamableReply
from paceline.server.openai.schemas import Json
from paceline.server.processes.engines import Replicas
from paceline.server.routes import ROUTES, BodyRoute, error_for_path
from paceline.server.service import Service, open_service
from paceline.server.settings import BatchConfig, ServerConfig
from paceline.server.store import SharedStore

log = logging.getLogger("paceline")

_MAX_CONCURRENT_REQUESTS = 4096  # enough to keep any engine full


class BatchRequest(msgspec.Struct):
    """One line of the input file."""

    custom_id: str
    url: str
    body: msgspec.Raw
    method: Literal["POST"] = "POST"


def run_batch(
    replicas: Replicas,
    engine: EngineConfig,
    frontend: FrontendConfig,
    config: ServerConfig,
    files: BatchConfig,
) -> int:
    """Return the exit status: 1 if no request succeeded, or if one failed through no fault of its own."""
    requests = read_requests(Path(files.input_file))
    assets = Assets(engine, frontend)

    async def answer_all(input_processor: InputProcessor, output: BinaryIO) -> list[int]:
        statuses, link = [], replicas.link(num_clients=1)
        cells = shared_cells(1)
        # The lines run together, so none can follow another's response.
        store = SharedStore(max_bytes=0, max_age_seconds=0)
        async with open_service(config, input_processor, engine.model, link, cells, store) as service:
            limiter = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)
            tasks = [asyncio.create_task(_answer(service, request, limiter)) for request in requests]
            with Progress(console=Console(stderr=True)) as progress:
                for task in progress.track(tasks, description="Answering"):
                    line = await task
                    output.write(msgspec.json.encode(line) + b"\n")
                    statuses.append(line["response"]["status_code"])
        return statuses

    try:
        with _open_output(Path(files.output_file)) as output:
            input_processor = InputProcessor(assets, replicas.wait_until_loaded(), engine.seed)
            check_adapter_names(config, engine.model, input_processor.info)
            statuses = asyncio.run(answer_all(input_processor, output))
    except OSError as error:
        raise ConfigError(f"{files.output_file} cannot be written: {error.strerror}") from None
    if num_failed := len(statuses) - statuses.count(200):
        log.error(
            "%d of %d requests failed; %s has their errors", num_failed, len(statuses), files.output_file
        )
    return int(num_failed == len(statuses) or max(statuses) >= 500)


def read_requests(path: Path) -> list[BatchRequest]:
    requests = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        line = line.removeprefix("\ufeff")  # joined files each keep their byte-order mark
        if not line.strip():
            continue
        try:
            requests.append(msgspec.json.decode(line, type=BatchRequest))
        except (RecursionError, ValueError) as error:
            raise ConfigError(
                f"{path}, line {number} must be one request as a JSON object: {json_error_cause(error)}"
            ) from None
    if not requests:
        raise ConfigError(f"{path} holds no requests")
    return requests


@contextmanager
def _open_output(path: Path) -> Iterator[BinaryIO]:
    """Yield a new file that replaces `path` only once it is complete."""
    if path.exists() and not path.is_file():  # a pipe or a device, which has nothing to lose
        with path.open("wb") as stream:
            yield stream
        return
    path = path.resolve()  # so that a symbolic link stays one
    partial = path.with_name(f"{path.name}.{token_hex(4)}.partial")
    output = partial.open("xb")
    try:
        with output:
            if path.exists():
                path.open("ab").close()  # raises if it is read-only
                shutil.copymode(path, partial)
            yield output
        partial.replace(path)
    except BaseException:
        if partial.stat().st_size:
            log.error("The batch did not finish. The replies so far are in %s", partial)
        else:
            partial.unlink()
        raise


async def _answer(service: Service, request: BatchRequest, limiter: asyncio.Semaphore) -> Json:
    """Return the request's line of the output file."""
    request_id, status = token_hex(16), 200
    try:
        route = ROUTES.get(request.url)
        if not isinstance(route, BodyRoute) or route.takes_form:
            raise RequestError(f"A batch cannot use the route {request.url!r}.", "url", 404)
        async with limiter:
            body: Any = await dispatch(service, route, bytes(request.body), request_id)
            if isinstance(body, Reply):
                if isinstance(body, StreamableReply) and body.streaming:
                    raise RequestError("A batch cannot stream.", "stream")
                async for _ in service.client.start(body.sequences, streaming=False):
                    pass
                body = body.response_body()
    except Exception as error:
        body, status = error_for_path(request.url, error, service.config.log_error_stack)
    return {
        "id": f"batch_req_{request_id}",
        "custom_id": request.custom_id,
        "response": {"status_code": status, "request_id": request_id, "body": body},
        "error": body.get("error"),
    }
