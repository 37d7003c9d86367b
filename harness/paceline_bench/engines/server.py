"""The handle of a running server, which is all that a test knows of it."""

import http.client
import json
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from paceline_bench.errors import ServerError
from paceline_bench.results.records import ServerFacts

MOST_REPLY_BYTES = 256 << 20


@dataclass(frozen=True)
class Capabilities:
    token_ids: bool = False
    """Takes a prompt as token ids."""
    ignore_eos: bool = False
    """Can be made to generate up to the token limit."""
    returns_token_ids: bool = False
    """Honours `return_token_ids`."""
    endpoints: tuple[str, ...] = ("completions", "chat")


@dataclass
class Server:
    engine: str
    url: str
    """With no `/v1` and no final slash."""
    model: str
    """The suite's model as transformers loads it: a name or a folder."""
    served_name: str = ""
    api_key: str | None = field(default=None, repr=False)
    capabilities: Capabilities = field(default_factory=Capabilities)
    facts: ServerFacts = field(default_factory=ServerFacts)
    names_by_endpoint: dict[str, str] = field(default_factory=dict)
    """Where an endpoint needs another name than `served_name`."""

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def fetch(
        self,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
        timeout_s: float = 10,
    ) -> bytes:
        """One untimed request, a POST if it has a body. Any failure is a `ServerError`."""
        # Not urllib: the load client takes no proxy and follows no redirect, so these requests must not.
        url, deadline, data = urlsplit(self.url), time.monotonic() + timeout_s, bytearray()
        connect = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        headers = self.headers | {"Content-Type": content_type, "Connection": "close"}
        try:
            with closing(connect(url.netloc, timeout=timeout_s)) as connection:
                connection.request("GET" if body is None else "POST", url.path + path, body, headers)
                with connection.getresponse() as response:
                    while piece := response.read1(1 << 16):
                        data += piece
                        if len(data) > MOST_REPLY_BYTES:
                            raise ValueError(f"the reply is longer than {MOST_REPLY_BYTES >> 20} MiB")
                        if time.monotonic() > deadline:
                            raise TimeoutError("timed out")
                    if response.length:
                        raise ValueError("the reply was cut short")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise ServerError(self.without_key(f"{self.url}{path}: {error}")) from None
        if response.status >= 300:
            said = self.without_key(data.decode(errors="replace"))[:300]
            raise ServerError(f"{path} answered {response.status}: {said}", response.status)
        return bytes(data)

    def json(self, path: str, body: Any = None, timeout_s: float = 10) -> Any:
        reply = self.fetch(path, None if body is None else json.dumps(body).encode(), timeout_s=timeout_s)
        try:
            return json.loads(reply)
        except ValueError:
            raise ServerError(f"{path} did not answer in JSON") from None

    def without_key(self, text: str) -> str:
        return text.replace(self.api_key, "***") if self.api_key else text
