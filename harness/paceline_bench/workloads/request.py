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
    """When it is due: seconds after the start of the pass or, if it `follows`, after what it waits for."""
    follows: bool = False
    """Whether it belongs to the previous request's session. A single request is a session of one turn."""
    after: tuple[int, ...] = ()
    """The requests whose replies it waits for, by their places in its session."""
    turn: int = 0
    """How many turns its agent has had before it. A sub-agent counts its own."""
    session_name: str = ""
    """What a message to the user calls its session."""
    injected: bool = False
    """It arrives in the middle of the test's own load, and is reported apart from it."""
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
