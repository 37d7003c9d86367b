"""Turns an exception into an error body of OpenAI's shape."""

import asyncio
import logging

from paceline.frontend.outputs import GenerationError
from paceline.frontend.params import RequestError
from paceline.ipc.client import EngineDeadError
from paceline.server.openai.schemas import Json

log = logging.getLogger("paceline")

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
}


def error_response(error: BaseException, log_stack: bool) -> tuple[Json, int]:
    """Return the body and the HTTP status. An unexpected error is logged, and with `log_stack` any is."""
    param = None
    if isinstance(error, RequestError):
        message, param, status = str(error), error.param, error.status
    elif isinstance(error, RecursionError):
        message, status = "The request is nested too deeply.", 400
    elif isinstance(error, asyncio.CancelledError):  # by uvicorn, when the shutdown timeout has passed
        message, status = "The server shut down before this request finished.", 503
    elif isinstance(error, EngineDeadError | GenerationError):
        message, status = str(error), 500
    else:
        message, status, log_stack = "The server failed. Its log says why.", 500, True
    if log_stack:
        log.error("A request failed", exc_info=error)
    error_type = _ERROR_TYPES.get(status, "server_error" if status >= 500 else "invalid_request_error")
    return {"error": {"message": message, "type": error_type, "param": param, "code": status}}, status
