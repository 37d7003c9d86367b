"""The errors that `bench` reports in one sentence with no traceback, and helpers that word them."""

import difflib
import re
from collections import Counter
from collections.abc import Iterable

FORMAT_VERSION = 1
"""The latest version of suites and gates that this release reads. A stored file's model states its own."""
NO_SUCH_ROUTE = (404, 405, 501)
REFUSALS = (400, 422, *NO_SUCH_ROUTE)
"""The HTTP statuses by which a server says that it does not support a request."""


class BadInput(ValueError):
    """A file, field or option that the user must correct. `bench` exits with status 2."""


class ServerError(RuntimeError):
    """A server that did not start, or did not answer as it should."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def check_version(version: object, where: object) -> None:
    """Refuse a later format. Call it before validation, which would only complain of the new keys."""
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise BadInput(
            f"{where} has version {version}, and this paceline reads {FORMAT_VERSION}: upgrade paceline"
        )


def select_pattern(text: str) -> re.Pattern[str]:
    """Compile the value of `--select`."""
    try:
        return re.compile(text)
    except (re.error, OverflowError, RecursionError) as error:
        raise BadInput(f"--select {text} is not a regular expression: {error}") from None


def repeated(names: Iterable[str]) -> list[str]:
    """Return the names that occur more than once."""
    return [name for name, uses in Counter(names).items() if uses > 1]


def refuse_typos(keys: Iterable[str], known: Iterable[str], cutoff: float = 0.75) -> None:
    """Refuse a key that is close to a known one. Other unknown keys pass, since vLLM's formats gain keys."""
    for key in sorted(set(keys).difference(known := list(known))):
        if close := difflib.get_close_matches(key.lower().replace("-", "_"), known, n=1, cutoff=cutoff):
            raise BadInput(f"unknown key {key!r}; did you mean {close[0]!r}?")


def nearest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown name: the closest known name, or else all of them."""
    known = list(dict.fromkeys(known))
    close = difflib.get_close_matches(name.lower().replace("-", "_"), known, n=1)
    return f"; did you mean {close[0]!r}?" if close else f"; the choices are {', '.join(known)}"
