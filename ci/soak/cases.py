"""One request of the soak, with what its response must be."""

import json
from dataclasses import dataclass
from typing import Any

from ci.soak.wire import http_request

Json = dict[str, Any]

CONTEXT = 1024
MAX_BODY_BYTES = 2**17
COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"
MESSAGES, EMBEDDINGS = "/v1/messages", "/v1/embeddings"
SERVED_ADAPTERS = 3  # loaded at start; the other adapters take turns under the name SPARE_ADAPTER
SPARE_ADAPTER = "spare"


@dataclass(frozen=True)
class Case:
    kind: str
    path: str
    body: Json
    statuses: tuple[int, ...] = (200,)
    pattern: str | None = None  # what a finished output matches
    raw: bytes | None = None  # sent in place of the body's request

    @property
    def request(self) -> bytes:
        return self.raw or http_request("POST", self.path, json.dumps(self.body).encode())

    def __str__(self) -> str:
        fields = {name: f"{value!s:.80}" for name, value in self.body.items()}
        return f"{self.kind} {self.path} {self.raw[:80] if self.raw else fields!r}"


def closed_object(**properties: Json) -> Json:
    """Return the JSON schema of an object that has these properties and no others."""
    closed = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}
