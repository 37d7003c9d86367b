"""The failures that `bench` reports in a sentence, with no traceback."""

import difflib
from collections import Counter
from collections.abc import Iterable

FORMAT_VERSION = 1
"""Of suites, gates and every stored file."""
NO_SUCH_ROUTE = (404, 405, 501)
REFUSALS = (400, 422, *NO_SUCH_ROUTE)
"""Statuses by which a server says that it does not do what was asked."""


class BadInput(ValueError):
    """A file, field or option that the user must mend. Exit status 2."""


class ServerError(RuntimeError):
    """A server that did not start, or did not answer as it should."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


def check_version(version: object, where: object) -> None:
    """Comes first, since a later format would otherwise be refused for its new keys."""
    if isinstance(version, int | float) and version > FORMAT_VERSION:
        raise BadInput(
            f"{where} has version {version}, and this paceline reads {FORMAT_VERSION}: upgrade paceline"
        )


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, uses in Counter(names).items() if uses > 1]


def refuse_slips(keys: Iterable[str], known: Iterable[str]) -> None:
    """For vLLM's formats, which gain keys: one close to a known key is a slip, and any other may pass."""
    for key in sorted(set(keys).difference(known := list(known))):
        if close := difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.75):
            raise BadInput(f"unknown key {key!r}; did you mean {close[0]!r}?")


def nearest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    known = list(known)
    close = difflib.get_close_matches(name.lower().replace("-", "_"), known, n=1)
    return f"; did you mean {close[0]!r}?" if close else f"; the choices are {', '.join(known)}"
