"""`Server` is the handle through which tests and probes send untimed requests."""

import json
import ssl
import time
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import httpx

from paceline_bench.client.replies import excerpt
from paceline_bench.errors import ServerError
from paceline_bench.results.records import ServerFacts
from paceline_bench.suite.allow_list import HIDDEN, AllowList

MAX_REPLY_BYTES = 256 << 20


@dataclass(frozen=True)
class Capabilities:
    token_ids: bool = False
    """It accepts a prompt as token ids."""
    ignore_eos: bool = False
    """It can be made to generate up to the token limit."""
    returns_token_ids: bool = False
    """It honours `return_token_ids`."""
    endpoints: tuple[str, ...] = ("completions", "chat")


@cache
def _http_client() -> httpx.Client:
    """Return a client that reaches what the load client reaches: no proxy, no redirect, the system's CAs.

    It keeps no idle connection, which could outlive its server.
    """
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    return httpx.Client(trust_env=False, verify=ssl.create_default_context(), limits=limits)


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
    """The model's name on the endpoints where it is not `served_name`."""

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def model_name(self, endpoint: str) -> str:
        """Return the `model` to send in a request to this endpoint."""
        return self.names_by_endpoint.get(endpoint, self.served_name)

    def fetch(
        self,
        path: str,
        body: bytes | None = None,
        content_type: str = "application/json",
        timeout_s: float = 10,
        headers: dict[str, str] | None = None,
    ) -> bytes:
        """Send one untimed request, a POST if it has a body. Any failure raises `ServerError`."""
        deadline, data = time.monotonic() + timeout_s, bytearray()
        method = "GET" if body is None else "POST"
        headers = self.headers | (headers or {}) | {"Content-Type": content_type, "Connection": "close"}
        try:
            request = _http_client().stream(
                method, self.url + path, content=body, headers=headers, timeout=timeout_s
            )
            with request as response:
                # httpx limits each read, so a reply that trickles or never ends needs these two checks.
                for piece in response.iter_bytes():
                    data += piece
                    if len(data) > MAX_REPLY_BYTES:
                        raise ValueError(f"the reply is longer than {MAX_REPLY_BYTES >> 20} MiB")
                    if time.monotonic() > deadline:
                        raise ValueError("timed out")
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            url = AllowList().value("url", self.url)
            raise ServerError(self._without_key(f"{url}{path}: {error}")) from None
        if response.status_code >= 300:
            message = self._without_key(excerpt(data))
            raise ServerError(f"{path} answered {response.status_code}: {message}", response.status_code)
        return bytes(data)

    def json(self, path: str, body: Any = None, timeout_s: float = 10) -> Any:
        reply = self.fetch(path, None if body is None else json.dumps(body).encode(), timeout_s=timeout_s)
        try:
            return json.loads(reply)
        except ValueError:
            raise ServerError(f"{path} did not answer in JSON") from None

    def _without_key(self, text: str) -> str:
        """Mask the key for the terminal. What is stored passes through a `Redactor` as well."""
        return text.replace(self.api_key, HIDDEN) if self.api_key and len(self.api_key) >= 8 else text
