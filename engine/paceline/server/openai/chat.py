"""`/v1/chat/completions`."""

from paceline.frontend.chat.events import Event
from paceline.frontend.chat.messages import text_in
from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import LEAST_LOGPROB
from paceline.frontend.params import INT64, RequestError, check_number
from paceline.server.conversation import admit_conversation
from paceline.server.openai.reply import ChoicesReply
from paceline.server.openai.schemas import ChatRequest, Json
from paceline.server.sequence_parser import SequenceParser
from paceline.server.service import Service


class ChatReply(ChoicesReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, service: Service, body: ChatRequest, request_id: str) -> None:
        input_processor = service.input_processor
        if body.top_logprobs:
            check_number(
                "top_logprobs", body.top_logprobs, True, 0, input_processor.assets.config.max_logprobs
            )
            if not body.logprobs:
                raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        if body.max_completion_tokens is not None:
            check_number("max_completion_tokens", body.max_completion_tokens, True, 0, INT64)
            body.max_tokens = body.max_completion_tokens
        logprobs = (body.top_logprobs or 0) if body.logprobs else None
        params = body.sampling_params(input_processor.assets, logprobs=logprobs)
        turn = admit_conversation(service, body, body.messages, params)
        super().__init__(service, body, request_id, turn.sequences)
        self._body = body
        self._names_a_tool = turn.names_a_tool
        if not turn.is_plain_text:
            self.parsers = tuple(map(SequenceParser, turn.sequences, turn.parsers))
        self.text_only &= not self.parsers
        last = body.messages[-1]
        self._echo = text_in(last) if body.echo and last["role"] == "assistant" else ""
        self.check_echo(self._echo)
        # Open each choice with an empty chunk: OpenAI's client counts the log-probabilities in the first
        # chunk of any choice but the first twice.
        if self.streaming and params.n > 1:
            self.open_choices({"delta": {"role": "assistant", "content": ""}, "logprobs": None})

    def text_fields(self, text: str) -> Json:
        return {"delta": {"content": text}, "logprobs": None}

    def prompt_fields(self) -> Json:
        return self.prompt_ids_and_logprobs(self.with_token_ids)

    def usage(self) -> Json:
        reasoning_tokens = sum(parser.num_reasoning_tokens for parser in self.parsers)
        return super().usage() | {"completion_tokens_details": {"reasoning_tokens": reasoning_tokens}}

    def choice(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        choice = Json(logprobs=self._logprobs(sequence, start))
        parser = self.parsers[index] if self.parsers else None
        message = self._message(parser.new_events()) if parser else Json(content=sequence.text_from(start))
        if not start:
            content = self._echo + message.get("content", "") if self._echo else message.get("content")
            message["content"] = content
            if not self.first_events:  # which have given the role already
                message["role"] = "assistant"
        if self.streaming:
            choice["delta"] = message
        else:  # clients expect these keys even when they are null
            choice["message"] = {"reasoning": None, "reasoning_content": None, "refusal": None} | message
        called = parser and parser.has_ready_calls
        # As at OpenAI, a call that the request named ends with "stop".
        if called and sequence.finish_reason == "stop" and not self._names_a_tool:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _message(self, events: list[Event]) -> Json:
        """Return the fields of a message, or of a delta, for the events of its text."""
        message: Json = {}
        reasoning = "".join([event.text for event in events if event.kind == "reasoning"])
        if reasoning and self._body.include_reasoning:
            # Some clients read `reasoning`, and others `reasoning_content`.
            message["reasoning"] = message["reasoning_content"] = reasoning
        calls: dict[int, Json] = {}  # by index
        for event in events:
            if event.kind == "text":
                message["content"] = message.get("content", "") + event.text
            elif event.call and event.kind == "call_start":
                function = {"name": event.call.name, "arguments": ""}
                calls[event.call.index] = {"id": event.call.id, "type": "function", "function": function}
            elif event.call and event.kind == "arguments":
                entry = calls.setdefault(event.call.index, {"function": {"arguments": ""}})
                entry["function"]["arguments"] += event.text
        if calls:
            message["tool_calls"] = [
                {"index": index} | entry if self.streaming else entry for index, entry in calls.items()
            ]
        return message

    def _logprobs(self, sequence: Sequence, start: int) -> Json | None:
        if sequence.logprobs is None:
            return None
        content = [
            self._logprob_entry(id, scores.logprob)
            | {"top_logprobs": list(map(self._logprob_entry, scores.top_ids, scores.top_logprobs))}
            for id, scores in zip(sequence.token_ids[start:], sequence.logprobs[start:], strict=True)
        ]
        return {"content": content}

    def _logprob_entry(self, token_id: int, logprob: float) -> Json:
        data = list(self.tokenizer.token_bytes(token_id))
        return {"token": self.token_name(token_id), "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}
