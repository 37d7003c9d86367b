"""The front end's record of each sequence: its tokens, its text and why it ended."""

from asyncio import AbstractEventLoop
from collections.abc import Callable
from time import monotonic

from paceline.frontend.markers import split_at_marker
from paceline.frontend.params import SamplingParams, as_strings
from paceline.frontend.tokenizer import Detokenizer
from paceline.messages import Request, Started, StepOutput, TokenLogprobs

_NOT_STARTED = Started(0, None)


class Sequence:
    """One choice of one prompt. `token_ids`, `texts` and `logprobs` grow together."""

    def __init__(self, request: Request, params: SamplingParams, detokenizer: Detokenizer) -> None:
        self.request = request
        self.params = params
        self.token_ids: list[int] = []
        self.texts: list[str] = []  # what each token released
        self.logprobs: list[TokenLogprobs] | None = None if params.logprobs is None else []
        self.vector = b""  # a pooling request's result, in float32
        self.started = _NOT_STARTED
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None  # why it failed, if `finish_reason` is "error"
        self.arrived_at = self.first_token_at = self.last_token_at = monotonic()
        self.on_token: Callable[[Sequence], None] | None = None
        self.on_finish: Callable[[Sequence], None] | None = None
        self._detokenizer = detokenizer
        self._stops = as_strings(params.stop)
        self._held = ""  # may be the start of a stop string

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def push(self, token_id: int, logprobs: TokenLogprobs | None) -> None:
        params = self.params
        if params.max_tokens == 0:  # the core always makes one token
            return self.finish("length")
        self.token_ids.append(token_id)
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.append(logprobs)
        if token_id in self.request.stop_token_ids:
            self.texts.append(self._detokenizer.step(token_id) if params.include_stop_str_in_output else "")
            self.texts[-1], self._held = self._held + self.texts[-1], ""
            return self.finish("stop", token_id if token_id in (params.stop_token_ids or ()) else None)
        text = self._detokenizer.step(token_id)
        self.texts.append(self._before_stop(text) if self._stops else text)
        if len(self.token_ids) == self.request.max_tokens and not self.finish_reason:
            self.finish("length")
        return None

    def finish(self, reason: str, stop_reason: int | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.texts:
            self.texts[-1] += self._held + self._detokenizer.flush()

    def _before_stop(self, text: str) -> str:
        early = len(self.token_ids) <= self.params.min_tokens  # a stop string that ends here does not count
        past = len(self._held) + (len(text) if early else 0)
        text, stop, self._held = split_at_marker(self._held + text, self._stops, past)
        if not stop:
            return text
        self.finish_reason, self.stop_reason = "stop", stop
        return text + stop if self.params.include_stop_str_in_output else text


class Observer:
    """Is told what happens to the open sequences."""

    def opened(self, sequence: Sequence) -> None: ...

    def started(self, sequence: Sequence) -> None: ...

    def stepped(self, now: float, previous_times: list[float]) -> None:
        """A step gave tokens. For each but a sequence's first, this is when the one before it came."""

    def closed(self, sequence: Sequence) -> None: ...


class OpenSequences(dict[int, Sequence]):
    """The sequences that the step loop is working on, by request id."""

    def __init__(
        self,
        abort: Callable[[int], None],
        observer: Observer | None = None,
        event_loop: AbstractEventLoop | None = None,
    ) -> None:
        self._event_loop = event_loop
        self._abort = abort
        self._observer = observer or Observer()

    def add(self, sequence: Sequence) -> None:
        self[sequence.request.id] = sequence
        self._observer.opened(sequence)

    def deliver(self, output: StepOutput) -> None:
        now, find, logprobs, previous_times = monotonic(), self.get, output.logprobs, []
        for id, started in output.started.items():
            if sequence := find(id):
                sequence.started, sequence.first_token_at = started, now
                self._observer.started(sequence)
        for id, vector in output.vectors.items():
            if sequence := find(id):
                sequence.vector = vector
        for place, id in enumerate(output.ids):
            sequence = find(id)
            if sequence is None:  # it has ended, or belongs to another front end
                continue
            if sequence.token_ids:
                previous_times.append(sequence.last_token_at)
            sequence.last_token_at = now
            sequence.push(output.tokens[place], logprobs.get(place) if logprobs else None)
            if sequence.finish_reason:
                self._close(sequence)
                if id not in output.finished:
                    self._abort(id)
            elif sequence.on_token:
                sequence.on_token(sequence)
        for id, reason in output.finished.items():
            if sequence := find(id):
                sequence.finish(reason)
                sequence.error = output.errors.get(id)
                self._close(sequence)
        self._observer.stepped(now, previous_times)

    def abort(self, sequence: Sequence) -> None:
        """Stop work on a sequence, unless it has ended."""
        if sequence.request.id in self:
            sequence.finish("abort")
            self._abort(sequence.request.id)
            self._close(sequence)

    def _close(self, sequence: Sequence) -> None:
        del self[sequence.request.id]
        self._observer.closed(sequence)
        on_finish, sequence.on_finish, sequence.on_token = sequence.on_finish, None, None
        if on_finish:
            on_finish(sequence)
