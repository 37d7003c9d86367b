"""Finds markers, such as stop strings and tool-call tags, in text that arrives in pieces."""

import re
from collections.abc import Collection
from functools import lru_cache


def split_at_marker(text: str, markers: Collection[str], searched: int = 0) -> tuple[str, str | None, str]:
    """Return the text before the first marker, that marker, and the text after it.

    The first marker is the one that ends first, so the result does not depend on how the text was cut into
    pieces. One that ends within the first `searched` characters does not count. If there is none, the marker
    is None, and the third part is the end of `text` that a later piece could complete into one.
    """
    found = [
        (start + len(marker), start, marker)
        for marker in markers
        if (start := text.find(marker, searched and max(searched - len(marker) + 1, 0))) >= 0
    ]
    if found:
        end, start, marker = min(found)
        return text[:start], marker, text[end:]
    held_from = len(text)
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1), held_from)
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1, held_from)
        if start >= 0:
            held_from = start
    return text[:held_from], None, text[held_from:]


@lru_cache(maxsize=1024)
def markup_pieces(markup: str) -> tuple[str, ...]:
    """Split a format's markup where whitespace is optional: at line breaks, and at a space on either end."""
    return tuple(re.split(r"\s*\n\s*|^ +| +$", markup))
