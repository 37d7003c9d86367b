"""Reads files from S3 or a compatible object store, in ranges and with bounded retries. Imports no torch.

boto3 finds the endpoint, the region and the credentials as every AWS tool does.
"""

import hashlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

from paceline.config import ConfigError
from paceline_kernels.user_cache import user_cache_folder

log = logging.getLogger("paceline")

Result = TypeVar("Result")

SCHEME = "s3://"
DEFAULT_CONCURRENCY = 16  # requests in flight
REQUEST_BYTES = 16 << 20
MAX_ATTEMPTS = 5
FIRST_DELAY_SECONDS = 0.25  # before a retry; each later one waits twice as long
CONNECT_SECONDS, READ_SECONDS = 5, 30


class MissingObjectError(ConfigError):
    """The object does not exist, or may not be read. Without the right to list, S3 does not say which."""


def is_bucket_url(path: str) -> bool:
    return path.startswith(SCHEME)


class Bucket:
    """The connections of one load. Once a request has used up its attempts, all others fail with it."""

    def __init__(self, concurrency: int = DEFAULT_CONCURRENCY) -> None:
        try:
            import boto3
            from botocore import UNSIGNED
            from botocore.config import Config
            from botocore.exceptions import BotoCoreError
            from botocore.session import get_session
        except ImportError:
            raise ConfigError("an s3:// path needs an extra: pip install 'paceline[s3]'") from None
        # A start script for Run:ai's streamer may set only its own name for the endpoint.
        endpoint = None if os.getenv("AWS_ENDPOINT_URL") else os.getenv("RUNAI_STREAMER_S3_ENDPOINT")
        try:
            core_session = get_session()
            core_session.register_component("data_loader", _api_descriptions())
            session = boto3.Session(botocore_session=core_session)
            config = Config(
                retries={"total_max_attempts": 1},  # its own retries would not cover a body that is cut
                max_pool_connections=2 * concurrency,
                connect_timeout=CONNECT_SECONDS,
                read_timeout=READ_SECONDS,
                signature_version=None if session.get_credentials() else UNSIGNED,  # for a public bucket
            )
            self._client = session.client("s3", endpoint_url=endpoint or None, config=config)
        except (BotoCoreError, ValueError) as error:
            raise ConfigError(f"the settings for S3 are not valid: {error}") from None
        self.endpoint: str = self._client.meta.endpoint_url
        self.threads = ThreadPoolExecutor(concurrency, "bucket")
        self._failure: ConfigError | None = None

    def request(self, url: str, read: Callable[[Callable[..., Any]], Result]) -> Result:
        """Call `read` until it succeeds. Its argument is `get_object`, with the bucket and the key bound."""
        from botocore import exceptions
        from urllib3.exceptions import HTTPError

        cut = (exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError)
        name, _, key = url.removeprefix(SCHEME).partition("/")
        for attempt in range(1, MAX_ATTEMPTS + 1):
            if self._failure:
                break
            try:
                return read(partial(self._client.get_object, Bucket=name, Key=key))
            except exceptions.ClientError as error:
                cause: Exception = error
                _raise_unless_transient(url, error)
            except (*cut, HTTPError) as error:
                cause = error
            except exceptions.BotoCoreError as error:
                raise ConfigError(f"cannot read {url}: {' '.join(str(error).split())}") from None
            if attempt == MAX_ATTEMPTS:
                self._failure = ConfigError(f"cannot read {url} in {MAX_ATTEMPTS} attempts: {cause}")
            else:
                log.warning("reading %s failed, and is tried again: %s", url, cause)
                time.sleep(FIRST_DELAY_SECONDS * 2 ** (attempt - 1))
        raise ConfigError(str(self._failure))


class BucketFile:
    """One version of an object. If another replaces it meanwhile, reading fails, and never mixes the two."""

    def __init__(self, bucket: Bucket, url: str) -> None:
        self._bucket, self.name = bucket, url
        response = bucket.request(url, lambda get: get(Range="bytes=0-0"))
        response["Body"].close()
        self.size, self._etag = int(response["ContentRange"].rpartition("/")[2]), response["ETag"]

    def read_ranges(self, ranges: Sequence[tuple[int, memoryview]]) -> None:
        """Fill each buffer with the bytes from its offset on, with many requests at once."""
        parts = [
            (offset + start, buffer[start : start + REQUEST_BYTES])
            for offset, buffer in ranges
            for start in range(0, len(buffer), REQUEST_BYTES)
        ]
        list(self._bucket.threads.map(lambda part: self._read(*part), parts))

    def _read(self, offset: int, buffer: memoryview) -> None:
        done = 0

        def read_rest(get: Callable[..., Any]) -> None:
            nonlocal done  # a retry goes on from where the last attempt was cut
            response = get(Range=f"bytes={offset + done}-{offset + len(buffer) - 1}", IfMatch=self._etag)
            if response["ContentLength"] != len(buffer) - done:
                raise ConfigError(f"cannot read {self.name}: the store did not send the range that was asked")
            for chunk in response["Body"].iter_chunks(1 << 20):
                buffer[done : done + len(chunk)] = chunk
                done += len(chunk)

        self._bucket.request(self.name, read_rest)


def fetch_small_files(url: str, names: Sequence[str]) -> Path:
    """Copy those of the named files that lie under `url`, such as configs, to a folder, and return that.

    They are fetched at every start, since a bucket has no revisions to tell a stale copy by.
    """
    bucket, url = Bucket(), url.rstrip("/")
    root = user_cache_folder("buckets")
    folder = root / hashlib.sha256(f"{bucket.endpoint} {url}".encode()).hexdigest()[:32]

    def fetch(name: str) -> MissingObjectError | None:
        if not (path := (folder / name).resolve()).is_relative_to(folder.resolve()):
            raise ConfigError(f"{url} names the file {name}, which lies outside it")
        try:
            content = bucket.request(f"{url}/{name}", lambda get: get()["Body"].read())
        except MissingObjectError as error:
            path.unlink(missing_ok=True)
            return error
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
        Path(file.name).replace(path)  # another worker may be reading it
        return None

    try:
        errors = list(bucket.threads.map(fetch, names))
    except OSError as error:
        raise ConfigError(f"cannot keep the small files of {url} in {folder}: {error.strerror}") from None
    if errors[0] and all(errors):
        raise errors[0]
    return folder


@cache
def _api_descriptions() -> Any:
    """Shared among clients, since each would otherwise parse megabytes of JSON again."""
    from botocore.loaders import create_loader

    return create_loader()


def _raise_unless_transient(url: str, error: Any) -> None:
    code, status = error.response["Error"].get("Code"), error.response["ResponseMetadata"]["HTTPStatusCode"]
    if code == "NoSuchKey":
        raise MissingObjectError(f"{url} does not exist") from None
    if code == "AccessDenied":
        raise MissingObjectError(f"{url} does not exist, or these AWS credentials may not read it") from None
    causes = {"PreconditionFailed": "it was replaced while it was being read", "InvalidRange": "it is empty"}
    if status < 500 and status not in (408, 429):
        cause = causes.get(code) or f"{error.response['Error'].get('Message')} ({code})"
        raise ConfigError(f"cannot read {url}: {cause}") from None
