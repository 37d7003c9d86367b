"""Reads a multipart/form-data body."""

import re
from typing import Any

from paceline.frontend.params import RequestError

MAX_FIELDS = 64
_MAX_HEAD_BYTES = 4096
_BOUNDARY = re.compile(rb'multipart/form-data\s*;.*?\bboundary="?([^";]+)', re.IGNORECASE)
_NAME = re.compile(rb'^content-disposition:[^\r]*?;\s*name="?([^";\r]*)', re.IGNORECASE | re.MULTILINE)


def read_form(data: bytes, content_type: bytes) -> dict[str, Any]:
    """Each field's text: a list for `name[]`, and bytes for `file`. A field that is empty is left out."""
    if not (boundary := _BOUNDARY.match(content_type)):
        raise RequestError("This route takes an upload in multipart/form-data.")
    *parts, tail = (b"\r\n" + data).split(b"\r\n--" + boundary[1], MAX_FIELDS + 1)
    if not tail.startswith(b"--"):
        raise RequestError(f"The form is cut short, or has more than {MAX_FIELDS} fields.")
    fields: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    for part in parts[1:]:
        head, _, content = part.partition(b"\r\n\r\n")
        if not (found := _NAME.search(head[:_MAX_HEAD_BYTES])):
            raise RequestError("A field of the form has no name.")
        name = found[1].decode(errors="replace")
        value = content if name == "file" else content.decode(errors="replace")
        if value and name.endswith("[]"):
            lists.setdefault(name[:-2], []).append(value)
        elif value and fields.setdefault(name, value) != value:
            raise RequestError(f"{name[:100]} may have only one value.", name[:100])
    return fields | lists
