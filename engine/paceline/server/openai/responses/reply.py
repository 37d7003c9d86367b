"""`/v1/responses` and `/v1/responses/input_tokens`."""

from itertools import count
from secrets import token_hex
from time import time
from typing import Any, NamedTuple

from paceline.server.conversation import admit_conversation, prompt_token_ids
from paceline.server.items import Item, ItemsReply
from paceline.server.openai.responses import history
from paceline.server.openai.responses.encrypted_content import pack_reasoning
from paceline.server.openai.responses.request import as_messages, fill_chat_fields
from paceline.server.openai.responses.tools import CustomInputDecoder
from paceline.server.openai.responses.truncation import admit_truncated, truncated_token_ids
from paceline.server.openai.schemas import InputTokensRequest, Json, ResponsesRequest
from paceline.server.service import Service

_ECHOED_FIELDS = ("instructions", "max_output_tokens", "metadata", "previous_response_id")


class _ItemNames(NamedTuple):
    """What the API calls one type of output item."""

    type: str
    id_prefix: str
    event_prefix: str
    text_field: str


_REASONING = _ItemNames("reasoning", "rs", "reasoning_text", "text")
_MESSAGE = _ItemNames("message", "msg", "output_text", "text")
_FUNCTION_CALL = _ItemNames("function_call", "fc", "function_call_arguments", "arguments")
_CUSTOM_CALL = _ItemNames("custom_tool_call", "ctc", "custom_tool_call_input", "input")


def count_input_tokens(service: Service, body: InputTokensRequest, request_id: str) -> Json:
    body.refuse_unsupported()
    items = history.input_items(service, body)
    fill_chat_fields(body, items)
    tokenize = truncated_token_ids if body.truncation == "auto" else prompt_token_ids
    token_ids = tokenize(service, body, as_messages(body.instructions, items))
    return {"object": "response.input_tokens", "input_tokens": len(token_ids)}


class ResponsesReply(ItemsReply):
    def __init__(self, service: Service, body: ResponsesRequest, request_id: str) -> None:
        echoed = {
            "tools": [_echoed_tool(tool) for tool in body.tools or []],
            "tool_choice": body.tool_choice or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            **{name: getattr(body, name) for name in _ECHOED_FIELDS},
        }
        self._service = service
        self._packs_reasoning = "reasoning.encrypted_content" in (body.include or ())
        self._input_items = history.input_items(service, body)
        self._toolbox = fill_chat_fields(body, self._input_items)
        params = body.sampling_params(service.input_processor.assets)
        messages = as_messages(body.instructions, self._input_items)
        admit = admit_truncated if body.truncation == "auto" else admit_conversation
        turn = admit(service, body, messages, params)
        super().__init__(turn, streaming=bool(body.stream), with_reasoning=body.include_reasoning)
        self._common_fields = echoed | {
            # Not from X-Request-Id: a proxy may repeat that, and the id must name one stored response.
            "id": f"resp_{body.request_id or token_hex(16)}",
            "object": "response",
            "created_at": int(time()),
            "model": service.name_in_reply(body.model),
            "temperature": params.temperature,
            "top_p": params.top_p,
            "store": body.store is not False,
        }
        self._output: list[Json] = []
        self._names = _MESSAGE  # of the open item
        self._custom_input = CustomInputDecoder()
        self._sequence_numbers = count()
        for name in ("created", "in_progress"):
            self._add(name, response=self._common_fields | {"status": "in_progress", "output": []})
        self.first_events = self.take_events()

    def on_open(self, item: Item) -> None:
        own_fields: Json
        if item.call:
            tool = self._toolbox.client_tool(item.call.name)
            self._names = _CUSTOM_CALL if tool.is_custom else _FUNCTION_CALL
            self._custom_input = CustomInputDecoder()
            own_fields = {"call_id": item.call.id, "name": tool.name, self._names.text_field: ""}
            if tool.namespace:
                own_fields["namespace"] = tool.namespace
        elif item.kind == "reasoning":
            self._names, own_fields = _REASONING, {"summary": [], "content": []}
        else:
            self._names, own_fields = _MESSAGE, {"role": "assistant", "content": []}
        item_id = f"{self._names.id_prefix}_{token_hex(12)}"
        self._output.append({"id": item_id, "type": self._names.type, "status": "in_progress"} | own_fields)
        self._add("output_item.added", output_index=item.index, item=self._output[-1])
        if not item.call:
            self._add_for_item(item, "content_part.added", part=_content_part(item))

    def on_text(self, item: Item, text: str) -> None:
        if self._names is _CUSTOM_CALL:
            text = self._custom_input.feed(text)
        if text:
            self._add_for_item(item, f"{self._names.event_prefix}.delta", delta=text)

    def on_close(self, item: Item, *, was_cut: bool) -> None:
        names, output_item = self._names, self._output[-1]
        text = CustomInputDecoder().feed(item.text) if names is _CUSTOM_CALL else item.text
        done_fields = {names.text_field: text}
        if names is _FUNCTION_CALL:
            done_fields["name"] = output_item["name"]
        self._add_for_item(item, f"{names.event_prefix}.done", **done_fields)
        if item.call:
            output_item[names.text_field] = text
        else:
            output_item["content"] = [_content_part(item)]
            self._add_for_item(item, "content_part.done", part=_content_part(item))
        if names is _REASONING and self._packs_reasoning:
            output_item["encrypted_content"] = pack_reasoning(text)
        output_item["status"] = "incomplete" if was_cut else "completed"
        self._add("output_item.done", output_index=item.index, item=output_item)

    def on_finish(self) -> Json:
        has_stopped = self.sequence.finish_reason == "stop"
        status = "completed" if has_stopped and not self.parser.has_cut_call else "incomplete"
        reason = None if has_stopped else "max_output_tokens"  # the API has no word for a stop string
        response = self._common_fields | {
            "status": status,
            "incomplete_details": {"reason": reason} if status == "incomplete" else None,
            "output": self._output,
            "usage": self._usage(),
        }
        # Before the client hears of the end, since its next request may go to another front end at once.
        if response["store"] and self.sequence.finish_reason != "abort":
            response["store"] = history.save(self._service, self._input_items, response)
        self._add(status, response=response)
        return response

    def error_events(self, error: Json) -> bytes:
        failure = {"code": "server_error", "message": error["error"]["message"]}
        self._add(
            "failed", response=self._common_fields | {"status": "failed", "output": [], "error": failure}
        )
        return self.take_events()

    def _usage(self) -> Json:
        prompt, output = len(self.sequence.request.prompt), len(self.sequence.token_ids)
        return {
            "input_tokens": prompt,
            "input_tokens_details": {
                "cached_tokens": self.sequence.started.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": self.parser.num_reasoning_tokens},
            "total_tokens": prompt + output,
        }

    def _add_for_item(self, item: Item, name: str, /, **fields: Any) -> None:
        if not item.call:
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        self._add(name, item_id=self._output[-1]["id"], output_index=item.index, **fields)

    def _add(self, name: str, /, **fields: Any) -> None:
        self.add_event(f"response.{name}", sequence_number=next(self._sequence_numbers), **fields)


def _echoed_tool(tool: Json) -> Json:
    return {"strict": None, "parameters": None} | tool if tool.get("type") == "function" else tool


def _content_part(item: Item) -> Json:
    if item.kind == "reasoning":
        return {"type": "reasoning_text", "text": item.text}
    return {"type": "output_text", "text": item.text, "annotations": []}
