"""Error bodies of Anthropic's shape."""

from paceline.server.openai.schemas import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(body: Json) -> Json:
    """Convert an error body of OpenAI's shape."""
    message, status = body["error"]["message"], body["error"]["code"]
    error_type = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": error_type, "message": message}}
