"""Reads a multipart/form-data body."""

from typing import Any

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from paceline.frontend.params import RequestError

MAX_FIELDS = 64


def read_form(data: bytes, content_type: bytes) -> dict[str, Any]:
    """Return the fields by name: bytes for `file`, a list for `name[]`, else text. Skip empty ones."""
    fields: dict[str, Any] = {}
    lists: dict[str, list[Any]] = {}
    for part in _FormReader().read(data, content_type):
        _, options = parse_options_header(part.disposition)
        if b"name" not in options:
            raise RequestError("A field of the form has no name.")
        name, content = options[b"name"].decode(errors="replace"), b"".join(part.pieces)
        value = content if name == "file" else content.decode(errors="replace")
        if value and name.endswith("[]"):
            lists.setdefault(name.removesuffix("[]"), []).append(value)
        elif value and fields.setdefault(name, value) != value:
            raise RequestError(f"{name[:100]} may have only one value.", name[:100])
    return fields | lists


class _Part:
    def __init__(self) -> None:
        self.disposition = b""  # its Content-Disposition header
        self.pieces: list[bytes] = []


class _FormReader:
    """Collects a form's parts in memory, from the callbacks of python-multipart's parser."""

    def __init__(self) -> None:
        self._parts: list[_Part] = []
        self._header_name = b""
        self._complete = False

    def read(self, data: bytes, content_type: bytes) -> list[_Part]:
        media_type, options = parse_options_header(content_type)
        if media_type.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise RequestError("This route takes an upload in multipart/form-data.")
        try:
            parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_part_begin": self._on_part_begin,
                    "on_header_field": self._on_header_name,
                    "on_header_value": self._on_header_value,
                    "on_part_data": self._on_part_data,
                    "on_end": self._on_end,
                },
            )
            parser.write(data)  # all at once, so that no header comes in pieces
        except FormParserError as error:
            raise RequestError(f"The form is not valid: {error}.") from None
        if not self._complete:
            raise RequestError("The form is cut short.")
        return self._parts

    def _on_part_begin(self) -> None:
        if len(self._parts) == MAX_FIELDS:
            raise RequestError(f"The form has more than {MAX_FIELDS} fields.")
        self._parts.append(_Part())

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name = data[start:end].lower()

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        if self._header_name == b"content-disposition":
            self._parts[-1].disposition = data[start:end]

    def _on_part_data(self, data: bytes, start: int, end: int) -> None:
        self._parts[-1].pieces.append(data[start:end])

    def _on_end(self) -> None:
        self._complete = True
