"""Who may use the server: API keys, and the defences against web pages open in a nearby browser."""

import hmac
import ipaddress
import logging
import os
import re
import secrets
import socket
from pathlib import Path
from urllib.parse import urlsplit

from paceline.config import ConfigError
from paceline.frontend.params import RequestError
from paceline.frontend.settings import read_text
from paceline.server.settings import ServerConfig

log = logging.getLogger("paceline")

Headers = dict[bytes, bytes]

PRIVATE_SUFFIXES = (".localhost", ".internal", ".svc", ".cluster.local")  # nobody can register these
PROXY_HEADERS = (
    b"forwarded",
    b"via",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-real-ip",
)
_COMMENT = re.compile(r"(^|\s)#.*")


def load_api_keys(path: Path) -> list[str]:
    """Return the keys in a file, one a line. A missing file is first created with a random key."""
    try:
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secrets.token_urlsafe(32) + "\n")
    except FileExistsError:
        pass
    except OSError as error:
        raise ConfigError(f"--api-key-file {path} cannot be created: {error.strerror}") from None
    keys = [key for line in read_text(path).splitlines() if (key := _COMMENT.sub("", line).strip())]
    if not keys:
        raise ConfigError(f"--api-key-file {path} holds no key")
    log.info("Requests need the API key in %s", path)
    return keys


class AccessControl:
    """Checks a request's headers before anything acts on it."""

    def __init__(self, config: ServerConfig) -> None:
        self._keys = [key.encode() for key in config.api_key]
        self._allowed_origins = config.allowed_origins
        self._host = config.host
        self._allowed_hosts = {
            name.lower().removesuffix(".")
            for name in (*config.allowed_hosts, config.host, socket.gethostname())
        }

    def check(self, headers: Headers, scheme: str, method: str) -> str:
        """Raise a 401 or a 403 unless the request may go on.

        Return the API key that it carries, or "" on a server that has none.
        """
        host = headers.get(b"host", b"").decode("latin-1")
        own_origin = f"{scheme}://{host}"
        if b"origin" in headers:
            self._check_origin(headers, own_origin)
        elif method == "GET" and not self._keys:  # a browser sends an origin with any method that acts
            self._check_host(headers, own_origin)
        return self._check_key(headers) if self._keys else ""

    def check_control(self) -> None:
        """Raise a 403 unless this server may take orders that replace its weights or stop it serving."""
        if not (self._keys or _is_loopback(self._host)):
            raise RequestError("This route needs --api-key on a server that is not on loopback.", status=403)

    def _check_key(self, headers: Headers) -> str:
        """OpenAI's clients send a bearer token, and Anthropic's that or `x-api-key`."""
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        for given in (token if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"")):
            if any(hmac.compare_digest(given, key) for key in self._keys):
                return given.decode()
        raise RequestError("The API key is missing or wrong.", status=401)

    def _check_origin(self, headers: Headers, own_origin: str) -> None:
        """CORS only hides a reply: any page can still send a POST, and it always bears the page's origin."""
        origin = headers[b"origin"].decode("latin-1")
        # Browsers send this header only over HTTPS and to localhost, where no name can be rebound.
        vouched_for = headers.get(b"sec-fetch-site") == b"same-origin"
        is_own = origin == own_origin and not _may_be_rebound(_host_name(origin))
        if not (vouched_for or is_own or self._is_allowed(origin)):
            message = f"Requests from the origin {origin[:200]!r} are refused. See --allowed-origins."
            raise RequestError(message, status=403)

    def _check_host(self, headers: Headers, own_origin: str) -> None:
        """Refuse DNS rebinding, where a page points its own name at this server and its GETs bear no origin.

        Programs such as Prometheus may use any name. On loopback, only a reverse proxy has cause to.
        """
        name = _host_name(own_origin)
        is_listed = name in self._allowed_hosts or "*" in self._allowed_hosts
        if is_listed or self._is_allowed(own_origin) or not _may_be_rebound(name):
            return
        is_direct_to_loopback = _is_loopback(self._host) and headers.keys().isdisjoint(PROXY_HEADERS)
        if _is_browser_on_plain_http(headers) or is_direct_to_loopback:
            raise RequestError(
                f"A server with no API key does not answer this GET to the name {name[:200]!r}. "
                "List it in --allowed-hosts, use localhost or an IP address, or set --api-key.",
                status=403,
            )

    def _is_allowed(self, origin: str) -> bool:
        return origin in self._allowed_origins or "*" in self._allowed_origins


def _is_browser_on_plain_http(headers: Headers) -> bool:
    """A page can change the value of Accept-Language, but not leave it out, nor add a Sec- header.

    Sec-Fetch-Mode comes from a browser only over HTTPS, where no name can be rebound, and from Node.js.
    """
    is_browser = b"accept-language" in headers or headers.get(b"user-agent", b"").startswith(b"Mozilla/5.0 (")
    return is_browser and b"sec-fetch-mode" not in headers


def _host_name(origin: str) -> str:
    try:
        return (urlsplit(origin).hostname or "").removesuffix(".")
    except ValueError:
        raise RequestError("The Host header is not a valid host and port.") from None


def _may_be_rebound(name: str) -> bool:
    """Return whether a stranger could own this host name, and so choose its address."""
    is_private = "." not in name or name.endswith(PRIVATE_SUFFIXES)
    is_ipv4_address = name.replace(".", "").isdecimal()
    return not (is_private or is_ipv4_address)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
