"""Finds markers in text that arrives in pieces."""

from collections.abc import Collection


def split_at_marker(text: str, markers: Collection[str], past: int = 0) -> tuple[str, str | None, str]:
    """Split `text` around the marker that ends first, so that how it was cut into pieces does not matter.

    A marker counts only if it ends beyond the first `past` characters. With none, the last part is the end of
    `text` that a later piece could make into one.
    """
    found = [
        (at + len(marker), at, marker)
        for marker in markers
        if (at := text.find(marker, past and max(past - len(marker) + 1, 0))) >= 0
    ]
    if found:
        end, start, marker = min(found)
        return text[:start], marker, text[end:]
    held = len(text)
    for marker in markers:
        at = text.find(marker[0], max(0, len(text) - len(marker) + 1), held)
        while at >= 0 and not marker.startswith(text[at:]):
            at = text.find(marker[0], at + 1, held)
        if at >= 0:
            held = at
    return text[:held], None, text[held:]
