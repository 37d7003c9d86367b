"""Fetches a model's files from the Hugging Face Hub by name.

No repository is ever listed, so an offline cache and a mirror that serves only files both work.
"""

from collections.abc import Iterable
from pathlib import Path

from paceline_bench.errors import BadInput


class HubUnavailable(BadInput):
    """The hub gave no answer about a file: the model is gated, unknown or out of reach."""


def hub_file(model: str, name: str, download: bool = True, revision: str | None = None) -> Path | None:
    """Return a file from the cache or else from the hub, or None if the model has no such file."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        cached = try_to_load_from_cache(model, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is not None or not download:  # The cache also remembers files that do not exist.
            return None
        return Path(hf_hub_download(model, name, revision=revision))
    except errors.GatedRepoError:
        raise HubUnavailable(
            f"{model} is gated: accept its terms on its Hugging Face page, and set HF_TOKEN to a token of "
            "that account"
        ) from None
    except errors.RepositoryNotFoundError:
        raise HubUnavailable(
            f"{model} is neither a folder nor a public Hugging Face model: check the name, or set HF_TOKEN "
            "if it is private or gated"
        ) from None
    except ValueError:
        raise HubUnavailable(f"{model} is neither a folder nor the name of a Hugging Face model") from None
    except OSError as error:
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404:
            return None
        if status in (401, 403):
            reason = "the hub refuses access to it: if it is gated, set HF_TOKEN to a token that may read it"
        else:
            reason = f"it could not be downloaded: {str(cause or error).partition(chr(10))[0]}"
        raise HubUnavailable(f"{model} is not a folder, its {name} is not cached, and {reason}") from None


def fetch_beside(model: str, cached_file: Path, names: Iterable[str]) -> None:
    """Fetch those of the files that exist into the snapshot that holds `cached_file`.

    They are optional, so the cache has to do once the hub proves to be out of reach.
    """
    for name in names:
        try:
            hub_file(model, name, revision=cached_file.parent.name)
        except HubUnavailable:
            return
