"""The bytes behind an image's URL. Anything but a data URL must be on the operator's allow-list."""

import binascii
import http.client
import os
from contextlib import closing
from pathlib import Path
from time import monotonic
from typing import NoReturn
from urllib.parse import unquote, urljoin, urlsplit

from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig

FETCH_SECONDS = 10
MAX_REDIRECTS = 3
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


def refuse_image(cause: str) -> NoReturn:
    raise RequestError(f"An image cannot be used: {cause}.", "messages") from None


def fetch(url: str, config: FrontendConfig) -> bytes:
    read = {"data:": _decode, "file:": _read_file}.get(url[:5].lower(), _download)
    try:
        data = read(url, config)
    except RequestError:
        raise
    except (OSError, ValueError, http.client.HTTPException) as error:
        refuse_image(f"{url[:100]!r} cannot be read: {getattr(error, 'strerror', None) or error!s:.200}")
    if len(data) > config.max_image_bytes:
        refuse_image(f"it is larger than the limit of {config.max_image_bytes} bytes")
    return data


def _decode(url: str, config: FrontendConfig) -> bytes:
    head, _, content = url.partition(",")
    if not head.lower().endswith(";base64"):
        refuse_image("a data URL must be in base64")
    # Unless it is strict, it skips what it cannot read.
    return binascii.a2b_base64("".join(content.split()), strict_mode=True)


def _read_file(url: str, config: FrontendConfig) -> bytes:
    if not config.allowed_local_media_path:
        refuse_image("a local file needs --allowed-local-media-path")
    parts = urlsplit(url)
    path = Path(os.path.realpath(unquote(parts.path)))
    inside = path.is_relative_to(os.path.realpath(config.allowed_local_media_path))
    # One message, so that it does not tell what exists outside. A pipe would never end.
    if parts.netloc not in ("", "localhost") or not inside or not path.is_file():
        refuse_image(f"{url[:100]!r} is no file under --allowed-local-media-path")
    with path.open("rb") as file:
        return file.read(config.max_image_bytes + 1)


def _download(url: str, config: FrontendConfig) -> bytes:
    """Connects to the very host that was checked, and checks each redirect's again."""
    deadline = monotonic() + FETCH_SECONDS
    for _ in range(MAX_REDIRECTS + 1):
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname:
            refuse_image("its URL must start with data:, file://, http:// or https://")
        if parts.hostname not in map(str.lower, config.allowed_media_domains):
            refuse_image(f"the host {parts.hostname[:100]!r} is not in --allowed-media-domains")
        kind = _CONNECTIONS[parts.scheme]
        with closing(kind(parts.hostname, parts.port or kind.default_port, timeout=FETCH_SECONDS)) as host:
            target = parts._replace(scheme="", netloc="", fragment="").geturl()
            host.request("GET", target, headers={"User-Agent": "paceline"})
            with host.getresponse() as response:
                if response.status == 200:
                    return _read_body(response, config.max_image_bytes, deadline)
                if response.status // 100 != 3 or "location" not in response.headers:
                    refuse_image(f"{url[:100]!r} answered with status {response.status}")
                url = urljoin(url, response.headers["location"])
    refuse_image(f"its URL redirects more than {MAX_REDIRECTS} times")


def _read_body(response: http.client.HTTPResponse, limit: int, deadline: float) -> bytes:
    data = bytearray()
    while len(data) <= limit and (more := response.read1(2**16)):
        if monotonic() > deadline:
            raise TimeoutError(f"it takes more than {FETCH_SECONDS} s")
        data += more
    return bytes(data)
