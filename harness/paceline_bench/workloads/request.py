"""A request of a workload, before it is encoded for any kind of server."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(slots=True)
class Request:
    token_ids: Any = None
    """The prompt as a NumPy array, with special tokens such as BOS."""
    output_len: int = 1
    text: str | None = None
    """The prompt as text. When set, it is sent in place of the ids."""
    input_len: int = 0
    """The prompt tokens that the server should count, apart from a chat template's; 0 if unknown."""
    messages: list[dict[str, Any]] | None = None
    """The prompt as a conversation. When set, the chat route sends it in place of the text."""
    tools: list[Any] | None = None
    """The tool definitions that go with `messages`."""
    at_s: float = 0
    """When it is due, in seconds from the start of the pass, or from the previous reply if it `follows`."""
    follows: bool = False
    """Whether it is the next turn of the previous request's conversation."""
    adapter: str | None = None
    """A LoRA adapter, whose name is sent as the model's."""
    priority: int | None = None
    json_schema: dict[str, Any] | None = None
    images: list[str] = field(default_factory=list)
    """As data URLs."""
    documents: list[str] = field(default_factory=list)
    """The texts of an embeddings or rerank request."""
    audio: tuple[str, bytes] | None = None
    """An audio file's name and contents."""
    audio_s: float = 0
