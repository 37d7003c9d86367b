"""`/v1/responses`, without stored state."""

from secrets import token_hex
from time import time
from typing import Any, NamedTuple

from msgspec.json import encode

from paceline.frontend.chat.parser import Part, ReplyParser
from paceline.frontend.output_processor import Sequence
from paceline.frontend.params import INT64, RequestError, check_number
from paceline.server.openai.conversation import admit_conversation
from paceline.server.openai.reply import StreamableReply
from paceline.server.openai.schemas import Json, NamedSchema, ResponseFormat, ResponsesRequest
from paceline.server.service import Service


class _ItemNames(NamedTuple):
    id_prefix: str
    type: str
    event_prefix: str


# What the API calls the output item for each kind of parsed part.
_ITEMS = {
    "reasoning": _ItemNames("rs", "reasoning", "reasoning_text"),
    "content": _ItemNames("msg", "message", "output_text"),
    "call": _ItemNames("fc", "function_call", "function_call_arguments"),
}


class ResponsesReply(StreamableReply):
    """Builds the output as a list of events. Without streaming, the body is the last event's response."""

    def __init__(self, service: Service, body: ResponsesRequest, request_id: str) -> None:
        echoed = {
            "tools": [{"strict": None, "parameters": None} | tool for tool in body.tools or []],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            **{name: getattr(body, name) for name in ("instructions", "max_output_tokens", "metadata")},
        }
        _as_chat_request(body)
        params = body.sampling_params(service.input_processor.assets)
        self.sequences, markup = admit_conversation(service, body, _messages(body), params)
        self.streaming = bool(body.stream)
        self._common_fields = echoed | {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time()),
            "model": service.name_in_reply(body.model),
            "temperature": params.temperature,
            "top_p": params.top_p,
        }
        self._parser = ReplyParser(markup)
        self._with_reasoning = body.include_reasoning
        self._output: list[Json] = []
        self._open_item: Part | None = None  # the last item, while it may grow
        self._open_texts: list[str] = []  # the pieces of its text so far
        self._events: list[Json] = []
        self._num_parsed_tokens = self._num_sent_events = self._reasoning_tokens = 0
        for kind in ("created", "in_progress"):
            self._add_event(kind, response=self._common_fields | {"status": "in_progress", "output": []})

    def response_body(self) -> Json:
        self._advance(self.sequences[0])
        return self._events[-1]["response"]

    def events(self, sequence: Sequence) -> bytes:
        self._advance(sequence)
        return self.last_events()

    def last_events(self) -> bytes:
        events, self._events = self._events, []
        self._num_sent_events += len(events)
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event)) for event in events
        )

    def error_events(self, error: Json) -> bytes:
        failure = {"code": "server_error", "message": error["error"]["message"]}
        self._add_event(
            "failed", response=self._common_fields | {"status": "failed", "output": [], "error": failure}
        )
        return self.last_events()

    def _advance(self, sequence: Sequence) -> None:
        # Parse a token at a time, so that the reasoning tokens can be counted.
        for text in sequence.texts[self._num_parsed_tokens :]:
            self._num_parsed_tokens += 1
            last = sequence.finish_reason is not None and self._num_parsed_tokens == len(sequence.texts)
            for part in self._parser.feed(text, last):
                if part.kind == "reasoning":
                    self._reasoning_tokens = self._num_parsed_tokens
                if part.kind != "reasoning" or self._with_reasoning:
                    self._append_part(part)
        if sequence.finish_reason:
            self._finish(sequence)

    def _append_part(self, part: Part) -> None:
        if not self._open_item or (self._open_item.kind, self._open_item.call) != (part.kind, part.call):
            self._close_item("completed")
            self._open_item, self._open_texts = Part(part.kind, "", part.call), []
            self._output.append({"id": f"{_ITEMS[part.kind].id_prefix}_{token_hex(12)}"})
            self._add_event(
                "output_item.added", output_index=len(self._output) - 1, item=self._item("in_progress")
            )
            if not part.call:
                self._add_item_event("content_part.added", part=_content(self._open_item))
        self._open_texts.append(part.text)
        self._add_item_event(f"{_ITEMS[part.kind].event_prefix}.delta", delta=part.text)

    def _close_item(self, status: str) -> None:
        if not (part := self._open_item):
            return
        part.text = "".join(self._open_texts)
        done = f"{_ITEMS[part.kind].event_prefix}.done"
        if part.call:
            self._add_item_event(done, name=part.call.name, arguments=part.text)
        else:
            self._add_item_event(done, text=part.text)
            self._add_item_event("content_part.done", part=_content(part))
        self._output[-1] = self._item(status)
        self._add_event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])
        self._open_item = None

    def _item(self, status: str) -> Json:
        part = self._open_item
        assert part
        item = {"id": self._output[-1]["id"], "type": _ITEMS[part.kind].type, "status": status}
        if part.call:
            return item | {"call_id": part.call.id, "name": part.call.name, "arguments": part.text}
        own: Json = {"role": "assistant"} if part.kind == "content" else {"summary": []}
        return item | own | {"content": [_content(part)] if part.text else []}

    def _finish(self, sequence: Sequence) -> None:
        status = "completed" if sequence.finish_reason == "stop" else "incomplete"
        self._close_item(status)
        prompt, output = len(sequence.request.prompt), len(sequence.token_ids)
        usage = {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": sequence.started.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens},
            "total_tokens": prompt + output,
        }
        details = {"reason": "max_output_tokens"} if status == "incomplete" else None
        ending = {"status": status, "incomplete_details": details, "output": self._output, "usage": usage}
        self._add_event(status, response=self._common_fields | ending)

    def _add_item_event(self, kind: str, **fields: Any) -> None:
        if not kind.startswith("function"):
            fields["content_index"] = 0
        if kind.startswith("output_text"):
            fields["logprobs"] = []
        self._add_event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _add_event(self, kind: str, **fields: Any) -> None:
        number = self._num_sent_events + len(self._events)
        self._events.append({"type": f"response.{kind}", "sequence_number": number, **fields})


def _content(part: Part) -> Json:
    if part.kind == "reasoning":
        return {"type": "reasoning_text", "text": part.text}
    return {"type": "output_text", "text": part.text, "annotations": []}


def _as_chat_request(body: ResponsesRequest) -> None:
    """Move each field to where a chat request has it."""
    if body.top_logprobs or body.n not in (None, 1):
        name = "top_logprobs" if body.top_logprobs else "n"
        raise RequestError(f"{name} is not supported on this route.", name)
    if "message.output_text.logprobs" in (body.include or ()):
        raise RequestError("include cannot ask for logprobs on this route.", "include")

    def nested(tool: Json) -> Json:
        return {"type": tool.get("type"), "function": {key: tool[key] for key in tool if key != "type"}}

    check_number("max_output_tokens", body.max_output_tokens or 0, True, 0, INT64)
    body.max_tokens = body.max_output_tokens
    body.tools = list(map(nested, body.tools or []))
    if isinstance(body.tool_choice, dict):
        body.tool_choice = nested(body.tool_choice)
    if body.reasoning:
        body.reasoning_effort = body.reasoning.effort
    if body.truncation == "auto":
        body.truncate_prompt_tokens = -1
    if body.text and (form := body.text.format):
        body.response_format = ResponseFormat(
            form.type, None if form.schema is None else NamedSchema(form.schema)
        )


def _messages(body: ResponsesRequest) -> list[Json]:
    """Convert `instructions` and the input items to chat messages."""
    messages: list[Json] = [{"role": "system", "content": body.instructions}] if body.instructions else []
    for item in [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input:
        match item.get("type", "message"):
            case "message":
                messages.append({"role": item.get("role"), "content": item.get("content")})
            case "function_call":
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                function = {"name": item.get("name"), "arguments": item.get("arguments")}
                call = {"id": item.get("call_id"), "type": "function", "function": function}
                messages[-1].setdefault("tool_calls", []).append(call)
            case "function_call_output":
                messages.append(
                    {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
                )
            case "reasoning":
                pass  # an earlier turn's reasoning is not sent to the model
            case other:
                raise RequestError(f"input cannot hold an item of type {other!r:.200}.", "input")
    return messages
