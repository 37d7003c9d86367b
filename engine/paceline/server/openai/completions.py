"""`/v1/completions`."""

from itertools import accumulate
from typing import Any

from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import LEAST_LOGPROB, prompt_logprob_tables
from paceline.frontend.params import RequestError
from paceline.messages import TokenLogprobs
from paceline.server.openai.reply import ChoicesReply
from paceline.server.openai.schemas import CompletionRequest, Json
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
        sequences = service.input_processor.admit(
            prompts,
            params,
            add_special_tokens=body.add_special_tokens is not False,
            priority=body.priority or 0,
            cache_salt=body.cache_salt,
        )
        super().__init__(service, body, request_id, sequences)
        self._offsets = [0] * len(sequences)
        self._echoes = list(map(self._echo_text, prompts, sequences[:: params.n])) if body.echo else []
        self.check_echo(*self._echoes)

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

    def _prompt_offsets(self, index: int) -> list[int]:
        """Return each prompt token's offset in the echoed text."""
        # Count back from the end, since the prompt may start with a token that the text does not show.
        end = self._offsets[index] = len(self._echoes[index // self.params.n])
        lengths = map(self._num_characters, reversed(self.sequences[index].request.prompt))
        return [max(end - behind, 0) for behind in accumulate(lengths)][::-1]

    def _num_characters(self, token_id: int) -> int:
        """Return how many UTF-8 characters begin in the token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.tokenizer.token_bytes(token_id))

    def _logprobs(self, index: int, start: int) -> Json:
        sequence = self.sequences[index]
        token_ids, offsets = sequence.token_ids[start:], []
        scores: list[TokenLogprobs | None] = [*(sequence.logprobs or [])[start:]]
        if self._body.echo and not start:
            token_ids, offsets = sequence.request.prompt + token_ids, self._prompt_offsets(index)
            unscored = [None] * (len(sequence.request.prompt) - 1)  # if it was aborted before its first token
            scores = [None, *(sequence.started.prompt_logprobs or unscored), *scores]
        for id in sequence.token_ids[start:]:
            offsets.append(self._offsets[index])
            if not (self.params.skip_special_tokens and id in self.tokenizer.special_ids):
                # An encoder-decoder's output continues no text, so its first word may lose its space.
                begins_text = sequence.request.encoder_prompt and not self._offsets[index]
                length = len(self.tokenizer.decode([id])) if begins_text else self._num_characters(id)
                self._offsets[index] += length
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
