"""One request, before it is written for any server."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Request:
    token_ids: Any = None
    """A NumPy array, with the tokens that the tokenizer adds, such as BOS."""
    output_len: int = 1
    text: str | None = None
    """Sent in place of the ids, when set."""
    input_len: int = 0
    """What the server should count, apart from a chat template; 0 if unknown."""
    messages: list[dict[str, Any]] | None = None
    at_s: float = 0
    """Its time in a trace, or its pause after the previous turn."""
    follows: bool = False
    """The next turn of the previous request's conversation."""
    adapter: str | None = None
    """Sent as the model's name."""
    priority: int | None = None
    json_schema: dict[str, Any] | None = None
    images: list[str] = field(default_factory=list)
    documents: list[str] = field(default_factory=list)
    audio: tuple[str, bytes] | None = None
    """A file's name and contents."""
    audio_s: float = 0
