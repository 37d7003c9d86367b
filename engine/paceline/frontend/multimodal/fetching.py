"""Fetches the file at the URL of an image or a video. All but data URLs must be on an allow-list."""

import binascii
import http.client
import os
from contextlib import closing
from pathlib import Path
from time import monotonic
from urllib.parse import unquote, urljoin, urlsplit

from paceline.frontend.settings import FrontendConfig

MAX_REDIRECTS = 3
_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


class FetchError(Exception):
    """A URL may not or cannot be read. The message is a clause that says why."""


def fetch(url: str, config: FrontendConfig) -> bytes:
    read = {"data:": _decode_data_url, "file:": _read_file}.get(url[:5].lower(), _download)
    try:
        data = read(url, config)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise FetchError(
            f"{url[:100]!r} cannot be read: {getattr(error, 'strerror', None) or error!s:.200}"
        ) from None
    if len(data) > config.max_image_bytes:
        raise FetchError(f"it is larger than the limit of {config.max_image_bytes} bytes (--max-image-bytes)")
    return data


def _decode_data_url(url: str, config: FrontendConfig) -> bytes:
    head, _, content = url.partition(",")
    if not head.lower().endswith(";base64"):
        raise FetchError("a data URL must be in base64")
    # Without strict_mode, characters that are not base64 would be skipped in silence.
    return binascii.a2b_base64("".join(content.split()), strict_mode=True)


def _read_file(url: str, config: FrontendConfig) -> bytes:
    if not config.allowed_local_media_path:
        raise FetchError("a local file needs --allowed-local-media-path")
    parts = urlsplit(url)
    path = Path(os.path.realpath(unquote(parts.path)))
    inside = path.is_relative_to(os.path.realpath(config.allowed_local_media_path))
    # One message for every case, so as not to reveal what exists outside. is_file also rules out a pipe.
    if parts.netloc not in ("", "localhost") or not inside or not path.is_file():
        raise FetchError(f"{url[:100]!r} is no file under --allowed-local-media-path")
    with path.open("rb") as file:
        return file.read(config.max_image_bytes + 1)


def _download(url: str, config: FrontendConfig) -> bytes:
    """Connect only to the host that passed the allow-list, with no proxy, and check each redirect anew."""
    timeout = config.image_fetch_timeout
    deadline = monotonic() + timeout
    for _ in range(MAX_REDIRECTS + 1):
        parts = urlsplit(url)
        if parts.scheme not in _CONNECTIONS or not parts.hostname:
            raise FetchError("its URL must start with data:, file://, http:// or https://")
        if parts.hostname not in map(str.lower, config.allowed_media_domains):
            raise FetchError(f"the host {parts.hostname[:100]!r} is not in --allowed-media-domains")
        connect = _CONNECTIONS[parts.scheme]
        with closing(connect(parts.hostname, parts.port or connect.default_port, timeout=timeout)) as host:
            target = parts._replace(scheme="", netloc="", fragment="").geturl()
            host.request("GET", target, headers={"User-Agent": "paceline"})
            with host.getresponse() as response:
                if response.status == 200:
                    return _read_body(response, config, deadline)
                if response.status // 100 != 3 or "location" not in response.headers:
                    raise FetchError(f"{url[:100]!r} answered with status {response.status}")
                if not config.media_url_allow_redirects:
                    raise FetchError(f"{url[:100]!r} redirects, which --no-media-url-allow-redirects forbids")
                url = urljoin(url, response.headers["location"])
    raise FetchError(f"its URL redirects more than {MAX_REDIRECTS} times")


def _read_body(response: http.client.HTTPResponse, config: FrontendConfig, deadline: float) -> bytes:
    data = bytearray()
    while len(data) <= config.max_image_bytes and (more := response.read1(2**16)):
        if monotonic() > deadline:
            raise TimeoutError(f"it takes more than {config.image_fetch_timeout:g} s")
        data += more
    if response.length and len(data) <= config.max_image_bytes:  # part of a video would still decode
        raise ConnectionError(f"the download ended {response.length} bytes early")
    return bytes(data)
