"""`/v1/chat/completions`."""

from paceline.frontend.chat.messages import text_in
from paceline.frontend.chat.parser import ReplyParser
from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import LEAST_LOGPROB, prompt_logprob_tables
from paceline.frontend.params import INT64, RequestError, check_number
from paceline.server.openai.conversation import admit_conversation
from paceline.server.openai.reply import ChoicesReply
from paceline.server.openai.schemas import ChatRequest, Json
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
        sequences, markup = admit_conversation(service, body, body.messages, params)
        super().__init__(service, body, request_id, sequences)
        self._body = body
        self._parsers = [ReplyParser(markup) for _ in sequences] if markup.markers else []
        self._announced_calls: set[str] = set()  # the ids of the tool calls whose name has been sent
        self.text_only &= not self._parsers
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
        first, fields = self.sequences[0], Json()
        if self.with_token_ids:
            fields["prompt_token_ids"] = first.request.prompt
        if self.params.prompt_logprobs is not None:
            fields["prompt_logprobs"] = prompt_logprob_tables(self.tokenizer, first)
        return fields

    def choice(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        text, choice = "".join(sequence.texts[start:]), Json(logprobs=self._logprobs(sequence, start))
        message: Json = (
            self._parse(self._parsers[index], text, sequence) if self._parsers else {"content": text}
        )
        if not start:
            content = self._echo + message.get("content", "") if self._echo else message.get("content")
            message["content"] = content
            if not self.first_events:  # which have given the role already
                message["role"] = "assistant"
        if self.streaming:
            choice["delta"] = message
        else:  # clients expect these keys even when they are null
            choice["message"] = {"reasoning": None, "reasoning_content": None, "refusal": None} | message
        called = self._parsers and self._parsers[index].calls
        # As at OpenAI, a call that the request named ends with "stop".
        if called and sequence.finish_reason == "stop" and not isinstance(self._body.tool_choice, dict):
            choice["finish_reason"] = "tool_calls"
        return choice

    def _parse(self, parser: ReplyParser, text: str, sequence: Sequence) -> Json:
        """Split new text into a message's content, reasoning and tool calls."""
        message: Json = {}
        for part in parser.feed(text, last=sequence.finish_reason is not None):
            if call := part.call:
                entry: Json = {"index": call.index} if self.streaming else {}
                entry["function"] = {"arguments": part.text}
                if call.id not in self._announced_calls:
                    self._announced_calls.add(call.id)
                    entry |= {"id": call.id, "type": "function"}
                    entry["function"]["name"] = call.name
                message.setdefault("tool_calls", []).append(entry)
            elif part.kind == "content":
                message["content"] = message.get("content", "") + part.text
            elif self._body.include_reasoning:
                # Some clients read `reasoning`, and others `reasoning_content`.
                message["reasoning"] = message["reasoning_content"] = part.text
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
