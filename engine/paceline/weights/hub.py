"""Find a model's files in a folder, in a bucket, on the Hugging Face Hub or in its cache. Imports no torch.

Files are requested by name. Nothing lists the repository, so a mirror that only serves files works, and so
does a cache that holds only the files that we read.
"""

import logging
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http import HTTPStatus
from pathlib import Path

from paceline.config import ConfigError, first_line
from paceline.weights.bucket import fetch_small_files, is_bucket_url

log = logging.getLogger("paceline")

DOWNLOAD_THREADS = 8


def fetch_files(model: str, revision: str | None, names: Sequence[str]) -> Path:
    """Return a folder that holds those of the named files that `model` has.

    A local folder is returned as it is. A Hub repository must have at least one of the files, so put the
    one that is most certain to exist first. If the Hub cannot be used, the cached files are.
    """
    if os.path.isdir(model):  # noqa: PTH112 (Path.is_dir raises for a name that is too long)
        return Path(model)
    if is_bucket_url(model):
        return fetch_small_files(model, names)
    if os.path.isfile(model):  # noqa: PTH113
        raise ConfigError(f"{model} is a file: name the folder that holds it")
    from huggingface_hub.errors import HFValidationError

    try:
        first = next((name for name in names if _is_on_hub(model, revision, name)), None)
    except HFValidationError:
        raise _not_found(model, "no folder has that path") from None
    except Exception as error:  # the HTTP client's errors share no base class with the Hub's
        return _cached_folder(model, revision, names, error)
    if first is None:
        raise _not_found(model, f"the Hub has no {names[0]} under that name")
    # One file fixes the commit, so that a push during the download cannot mix two versions.
    folder = _snapshot_of(_download(model, revision, first), first)
    with ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
        list(threads.map(partial(_download_if_present, model, folder.name), names[names.index(first) + 1 :]))
    return folder


def _is_on_hub(model: str, revision: str | None, name: str) -> bool:
    """Ask the Hub itself. `hf_hub_download` would hide a failure behind the cache, or retry for long."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import HfHubHTTPError

    try:
        url = hf_hub_url(model, name, revision=revision)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HfHubHTTPError as error:
        if _means_no_such_file(error):
            return False
        raise
    return True


def _download(model: str, revision: str | None, name: str) -> str:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return hf_hub_download(model, name, revision=revision)
    except Exception as error:
        # This error says only that the cache could not stand in for the request that failed.
        cause = (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error
        raise ConfigError(f"cannot download {name} of {model}: {first_line(cause)}") from cause


def _download_if_present(model: str, commit: str, name: str) -> None:
    try:
        _download(model, commit, name)
    except ConfigError as error:
        if not _means_no_such_file(error.__cause__):
            raise


def _means_no_such_file(error: BaseException | None) -> bool:
    from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError, RevisionNotFoundError

    return (
        isinstance(error, HfHubHTTPError)
        and not isinstance(error, RepositoryNotFoundError | RevisionNotFoundError)
        and error.response.status_code == HTTPStatus.NOT_FOUND
    )


def _cached_folder(model: str, revision: str | None, names: Sequence[str], hub_error: Exception) -> Path:
    """Return the cached snapshot, unless it is known to lack a file that the repository has."""
    from huggingface_hub import try_to_load_from_cache

    # The cache gives a path, a marker for a file that the Hub said it lacks, or None if it cannot tell.
    cached = {name: try_to_load_from_cache(model, name, revision=revision) for name in names}
    folders = [_snapshot_of(path, name) for name, path in cached.items() if isinstance(path, str)]
    if not folders:
        raise _explain(model, revision, hub_error) from None
    unknown = [name for name, path in cached.items() if path is None]
    listing = _cached_listing(model, revision) if unknown else set()
    if listing is None:
        log.warning("the Hub cannot be used, so %s is taken to have no %s", model, ", ".join(unknown))
    elif missing := [name for name in unknown if name in listing]:
        raise ConfigError(
            f"the cached copy of {model} lacks {', '.join(missing)}, "
            f"and the Hub cannot be used: {first_line(hub_error)}"
        ) from None
    return folders[0]


def _cached_listing(model: str, revision: str | None) -> set[str] | None:
    """Return the names of all the repository's files, if an earlier download left a list of them."""
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return {file.path for file in get_cached_repo_tree(model, revision=revision)}
    except CachedRepoTreeNotFoundError:
        return None


def _snapshot_of(path: str, name: str) -> Path:
    """Return the snapshot folder, which is named after its commit, from the path of the file `name` in it."""
    return Path(path).parents[name.count("/")]


def _explain(model: str, revision: str | None, error: Exception) -> ConfigError:
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    if isinstance(error, GatedRepoError):
        return ConfigError(
            f"{model} is a gated model: request access on its Hugging Face page, "
            "and set HF_TOKEN to a token of the account that was given access"
        )
    if isinstance(error, RepositoryNotFoundError):
        return _not_found(model, "the Hub has no public model of that name, and a private one needs HF_TOKEN")
    if isinstance(error, RevisionNotFoundError):
        return ConfigError(f"{model} has no revision {revision or 'main'}")
    return _not_found(model, first_line(error))


def _not_found(model: str, cause: str) -> ConfigError:
    return ConfigError(f"{model} is neither a folder nor a Hugging Face model within reach: {cause}")
