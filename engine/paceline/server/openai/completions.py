"""`/v1/completions`."""

from typing import Any

from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import LEAST_LOGPROB, prompt_logprob_tables
from paceline.frontend.params import RequestError
from paceline.messages import TokenLogprobs
from paceline.server.openai.reply import ChoicesReply
from paceline.server.openai.schemas import CompletionRequest, Json
from paceline.server.openai.text_offsets import CharacterCounter, prompt_offsets
from paceline.server.service import Service


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, service: Service, body: CompletionRequest, request_id: str) -> None:
        self._body = body
        prompts = split_prompts(body.prompt, "prompt")
        params = body.sampling_params(service.input_processor.assets, logprobs=body.logprobs)
        if body.echo and body.logprobs is not None:
            params.prompt_logprobs = max(body.logprobs, body.prompt_logprobs or 0)
        add_special_tokens = body.add_special_tokens is not False
        sequences = service.input_processor.admit(
            prompts,
            params,
            add_special_tokens=add_special_tokens,
            priority=body.priority or 0,
            cache_salt=body.cache_salt,
        )
        super().__init__(service, body, request_id, sequences)
        firsts = sequences[:: params.n]
        self._echoes = list(map(self._echo_text, prompts, firsts)) if body.echo else [""] * len(prompts)
        self.check_echo(*self._echoes)
        self._counters = [CharacterCounter(len(echo)) for echo in self._echoes for _ in range(params.n)]
        self._prompt_offsets = [
            prompt_offsets(self.tokenizer, first.request.prompt, echo, add_special_tokens)
            for first, echo in zip(firsts, self._echoes, strict=True)
            if body.echo and body.logprobs is not None
        ]

    def text_fields(self, text: str) -> Json:
        return {"text": text, "logprobs": None}

    def choice(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        choice = self.text_fields(sequence.text_from(start))
        if not start:
            if self._body.echo:
                choice["text"] = self._echoes[index // self.params.n] + choice["text"]
            if self._body.prompt_logprobs is not None:
                choice["prompt_logprobs"] = prompt_logprob_tables(self.tokenizer, sequence)
            if self.with_token_ids:
                choice["prompt_token_ids"] = sequence.request.prompt
        if sequence.logprobs is not None:
            choice["logprobs"] = self._logprobs(index, start)
        return choice

    def _echo_text(self, prompt: str | list[int], sequence: Sequence) -> str:
        if isinstance(prompt, str) and self.params.truncate_prompt_tokens is None:
            return prompt
        return self.tokenizer.decode(list(sequence.request.encoder_prompt or sequence.request.prompt))

    def _logprobs(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        token_ids, offsets = sequence.token_ids[start:], []
        scores: list[TokenLogprobs | None] = [*(sequence.logprobs or [])[start:]]
        if self._body.echo and not start:
            token_ids, offsets = (
                sequence.request.prompt + token_ids,
                [*self._prompt_offsets[index // self.params.n]],
            )
            unscored = [None] * (len(sequence.request.prompt) - 1)  # if it was aborted before its first token
            scores = [None, *(sequence.started.prompt_logprobs or unscored), *scores]
        counter = self._counters[index]
        for id in sequence.token_ids[start:]:
            offsets.append(counter.count)
            if not (self.params.skip_special_tokens and id in self.tokenizer.special_ids):
                data = self.tokenizer.token_bytes(id)
                # An encoder-decoder's output continues no text, so its first word may lose its space.
                if sequence.request.encoder_prompt and not counter.count and data.startswith(b" "):
                    data = self.tokenizer.decode([id]).encode()
                counter.add(data)
        return {
            "tokens": [self.token_name(id) for id in token_ids],
            "token_logprobs": [score and max(score.logprob, LEAST_LOGPROB) for score in scores],
            "top_logprobs": [
                score and self._top_logprobs(id, score) for id, score in zip(token_ids, scores, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top_logprobs(self, token_id: int, scores: TokenLogprobs) -> dict[str, float]:
        likeliest = list(zip(scores.top_ids, scores.top_logprobs, strict=True))[: self.params.logprobs]
        top: dict[str, float] = {}
        for id, logprob in [*likeliest, (token_id, scores.logprob)]:
            top.setdefault(self.token_name(id), max(logprob, LEAST_LOGPROB))
        return top


def split_prompts(prompt: Any, field: str) -> list[str | list[int]]:
    """Return the prompts in a field that holds one or a list. The input processor checks their token ids."""
    if isinstance(prompt, str) or not prompt or isinstance(prompt[0], int):
        return [prompt]
    if any(isinstance(each, int) for each in prompt):
        raise RequestError(f"{field} must be text, token ids, or a list of those.", field)
    return prompt
