"""The one stream of events that a reply is parsed into, whatever the model's format and the client's API."""

from dataclasses import dataclass
from typing import Any, Literal

EventKind = Literal["reasoning", "text", "call_start", "arguments", "call_end"]


@dataclass(frozen=True)
class Call:
    """A tool call whose name is known."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class Event:
    """More of the reasoning or the text, or a step of one call.

    A call is a `call_start`, any number of `arguments` and a `call_end`, with nothing else between them. Its
    `arguments` add up to a JSON object. A call that was cut short has no `call_end`.
    """

    kind: EventKind
    text: str = ""
    call: Call | None = None


def as_message(events: list[Event]) -> dict[str, Any]:
    """Return a whole reply's events as an assistant message of OpenAI's chat API."""
    message: dict[str, Any] = {"role": "assistant", "content": None}
    for event in events:
        if event.kind in ("reasoning", "text"):
            field = "reasoning" if event.kind == "reasoning" else "content"
            message[field] = (message.get(field) or "") + event.text
        elif event.call and event.kind == "call_start":
            function = {"name": event.call.name, "arguments": ""}
            call = {"id": event.call.id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        else:
            message["tool_calls"][-1]["function"]["arguments"] += event.text
    return message
