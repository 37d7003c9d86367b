"""`/v1/messages` and `/v1/messages/count_tokens`."""

from hashlib import sha256

import msgspec

from paceline.frontend.params import ContextLengthError, RequestError
from paceline.server.anthropic.errors import anthropic_error
from paceline.server.anthropic.request import CountTokensRequest, MessagesRequest
from paceline.server.conversation import admit_conversation, prompt_token_ids
from paceline.server.items import Item, ItemsReply
from paceline.server.openai.schemas import Json
from paceline.server.service import Service

# For each kind of item, the type of its deltas and the field that holds their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


def count_tokens(service: Service, body: CountTokensRequest, request_id: str) -> Json:
    chat = body.as_chat_request()
    return {"input_tokens": len(prompt_token_ids(service, chat, chat.messages))}


class MessagesReply(ItemsReply):
    def __init__(self, service: Service, body: MessagesRequest, request_id: str) -> None:
        request = body.as_chat_request()
        params = request.sampling_params(service.input_processor.assets)
        try:
            # Clients must give max_tokens, and ask for far more than they expect.
            turn = admit_conversation(service, request, request.messages, params, clip_output=True)
        except ContextLengthError as error:  # in the words on which agents compact their history
            raise RequestError(f"prompt is too long: {error}", "messages") from None
        super().__init__(turn, streaming=bool(body.stream), with_reasoning=True)
        self._common_fields = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": service.name_in_reply(body.model),
        }

    def on_start(self) -> None:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        self.add_event("message_start", message=self._common_fields | unfinished | {"usage": self._usage(0)})

    def on_open(self, item: Item) -> None:
        self.add_event("content_block_start", index=item.index, content_block=_block(item))

    def on_text(self, item: Item, text: str) -> None:
        delta_type, field = _DELTAS[item.kind]
        self.add_event("content_block_delta", index=item.index, delta={"type": delta_type, field: text})

    def on_close(self, item: Item, *, was_cut: bool) -> None:
        if item.kind == "reasoning":
            delta = {"type": "signature_delta", "signature": _signature(item.text)}
            self.add_event("content_block_delta", index=item.index, delta=delta)
        self.add_event("content_block_stop", index=item.index)

    def on_finish(self) -> Json:
        stop_reason = self._stop_reason()
        stop_sequence = self.sequence.stop_reason if stop_reason == "stop_sequence" else None
        ending = {"stop_reason": stop_reason, "stop_sequence": stop_sequence}
        usage = self._usage(len(self.sequence.token_ids))
        self.add_event("message_delta", delta=ending, usage=usage)
        self.add_event("message_stop")
        return self._common_fields | {"content": list(map(_block, self.items)), **ending, "usage": usage}

    def error_events(self, error: Json) -> bytes:
        self.add_event("error", error=anthropic_error(error)["error"])
        return self.take_events()

    def _stop_reason(self) -> str:
        sequence = self.sequence
        if sequence.finish_reason != "stop":
            was_clipped = sequence.request.max_tokens < (sequence.params.max_tokens or 0)
            return "model_context_window_exceeded" if was_clipped else "max_tokens"
        if isinstance(sequence.stop_reason, str):
            return "stop_sequence"
        return "tool_use" if self.parser.has_ready_calls else "end_turn"

    def _usage(self, output_tokens: int) -> Json:
        """Here `input_tokens` leaves out the cached ones: the three counts of input add up to the prompt."""
        cached = self.sequence.started.cached_tokens
        return {
            "input_tokens": len(self.sequence.request.prompt) - cached,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
        }


def _block(item: Item) -> Json:
    """Return an item's content block, as far as it has come."""
    text = item.text
    if item.call:
        return {"type": "tool_use", "id": item.call.id, "name": item.call.name, "input": _tool_input(text)}
    if item.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": text and _signature(text)}
    return {"type": "text", "text": text}


def _tool_input(arguments: str) -> Json | msgspec.Raw:
    try:
        msgspec.json.decode(arguments, type=dict[str, msgspec.Raw])
    except (RecursionError, ValueError):  # the call was cut short, as `stop_reason` says
        return {}
    return msgspec.Raw(arguments)  # its numbers stay as the model wrote them


def _signature(thinking: str) -> str:
    """Clients send back only the thinking that has a signature. This server never checks one."""
    return sha256(thinking.encode()).hexdigest()
