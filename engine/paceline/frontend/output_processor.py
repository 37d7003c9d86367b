"""Turns the engine's step outputs into each sequence's tokens, text and finish reason."""

from asyncio import AbstractEventLoop
from collections.abc import Callable
from concurrent.futures import Future
from time import monotonic

from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.markers import split_at_marker
from paceline.frontend.params import SamplingParams, as_strings
from paceline.frontend.structured_output.constraints import Constraint
from paceline.frontend.structured_output.output_check import output_error, start_output_check
from paceline.messages import Request, Started, StepOutput, TokenLogprobs

_NOT_STARTED = Started(0, None)


class Sequence:
    """The front end's state for one choice of one prompt.

    `token_ids`, `texts` and `logprobs` each gain one entry for each token.
    """

    def __init__(
        self,
        request: Request,
        params: SamplingParams,
        detokenizer: Detokenizer,
        constraint: Constraint | None = None,
    ) -> None:
        self.request = request
        self.params = params
        self.constraint = constraint
        self.token_ids: list[int] = []
        self.texts: list[str] = []  # the text that became final with each token
        self.logprobs: list[TokenLogprobs] | None = None if params.logprobs is None else []
        self.vector = b""  # a pooling request's result, in float32
        self.started = _NOT_STARTED
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None
        self.error: str | None = None  # why it failed, if `finish_reason` is "error"
        self.arrived_at = self.queued_at = self.first_token_at = self.last_token_at = monotonic()
        self.on_token: Callable[[Sequence], None] | None = None
        self.on_finish: Callable[[Sequence], None] | None = None
        self._detokenizer = detokenizer
        self._stop_strings = as_strings(params.stop)
        self._held_text = ""  # held back because it may be the start of a stop string
        self._stop_token_text = ""
        self._text_at_abort = ""  # what was held back until then, and so came with no token

    @property
    def text(self) -> str:
        return "".join(self.texts)

    def text_from(self, start: int) -> str:
        """Return the text that is new to a reader who has seen `start` tokens."""
        return "".join(self.texts[start:]) if start < len(self.texts) else self._text_at_abort

    def push(self, token_id: int, logprobs: TokenLogprobs | None) -> None:
        """Append a token, and finish if it meets a stop condition."""
        params = self.params
        if params.max_tokens == 0:  # the engine always makes one token
            return self.finish("length")
        self.token_ids.append(token_id)
        if self.logprobs is not None and logprobs is not None:
            self.logprobs.append(logprobs)
        if token_id in self.request.stop_token_ids:
            if params.include_stop_str_in_output:
                self._stop_token_text = self._detokenizer.step(token_id)
            self.texts.append(self._held_text + self._stop_token_text)
            self._held_text = ""
            rules = self.request.logits_processors
            if rules and rules.forced_last and len(self.token_ids) == self.request.max_tokens:
                return self.finish("length")  # the model did not choose to stop
            return self.finish("stop", token_id if token_id in (params.stop_token_ids or ()) else None)
        text = self._detokenizer.step(token_id)
        self.texts.append(self._apply_stop_strings(text) if self._stop_strings else text)
        if len(self.token_ids) == self.request.max_tokens and not self.finish_reason:
            self.finish("length")
        return None

    def finish(self, reason: str, stop_reason: int | None = None) -> None:
        self.finish_reason, self.stop_reason = reason, stop_reason
        if self.texts:
            rest, self._held_text = self._held_text + self._detokenizer.flush(), ""
            self.texts[-1] += rest
            self._text_at_abort = rest if reason == "abort" else ""

    def fail(self, message: str) -> None:
        self.finish("error")
        self.error = message

    @property
    def reached_grammar_end(self) -> bool:
        """Whether its last token is an end-of-sequence token, which a grammar allows only once satisfied."""
        processors = self.request.logits_processors
        return bool(processors and processors.grammar and self.token_ids[-1] in processors.grammar.eos_ids)

    @property
    def constrained_text(self) -> str:
        """The text that the constraint applies to."""
        return self.text.removesuffix(self._stop_token_text) if self.reached_grammar_end else self.text

    def _apply_stop_strings(self, text: str) -> str:
        """Return the text that is now final, and finish if a stop string has appeared."""
        # A stop string that ends within the first min_tokens does not count.
        is_too_early = len(self.token_ids) <= self.params.min_tokens
        searched = len(self._held_text) + (len(text) if is_too_early else 0)
        text, stop, rest = split_at_marker(self._held_text + text, self._stop_strings, searched)
        self._held_text = "" if stop else rest
        if not stop:
            return text
        self.finish_reason, self.stop_reason = "stop", stop
        return text + stop if self.params.include_stop_str_in_output else text


class SequenceObserver:
    """Callbacks for the life of each sequence, from which the server keeps its metrics."""

    def opened(self, sequence: Sequence) -> None:
        """The sequence was sent to the engine."""

    def started(self, sequence: Sequence) -> None:
        """Its first token has arrived."""

    def stepped(self, now: float, previous_times: list[float]) -> None:
        """A step's tokens have arrived. `previous_times` says when each one's predecessor did, if any."""

    def closed(self, sequence: Sequence) -> None:
        """It has finished, for any reason."""


class OutputProcessor(dict[int, Sequence]):
    """Holds the unfinished sequences by request id, and applies each step to them."""

    def __init__(
        self,
        abort: Callable[[int], None],
        observer: SequenceObserver | None = None,
        event_loop: AbstractEventLoop | None = None,
    ) -> None:
        """`abort` tells the engine to drop a request.

        With an `event_loop`, a constrained sequence stays open while its output is checked in the background.
        Without one, `deliver` waits for the check.
        """
        self._abort = abort
        self._observer = observer or SequenceObserver()
        self._event_loop = event_loop
        self._checks: dict[int, Future[str | None]] = {}  # by request id, those in the background

    def add(self, sequence: Sequence) -> None:
        self[sequence.request.id] = sequence
        sequence.queued_at = monotonic()
        self._observer.opened(sequence)

    def deliver(self, output: StepOutput) -> None:
        """Apply one step's output. An unknown id has finished, or belongs to another front end."""
        now = monotonic()
        for id, started in output.started.items():
            if sequence := self.get(id):
                sequence.started, sequence.first_token_at = started, now
                self._observer.started(sequence)
        for id, vector in output.vectors.items():
            if sequence := self.get(id):
                sequence.vector = vector
        # Before the tokens, the last of which could end a failed sequence with "stop".
        for id, message in output.errors.items():
            if (sequence := self.get(id)) and id not in self._checks:
                sequence.fail(message)
                self._close(sequence)
        previous_times = self._deliver_tokens(output, now)
        for id, reason in output.finished.items():
            if (sequence := self.get(id)) and id not in self._checks:
                sequence.finish(reason)
                self._close(sequence)
        self._observer.stepped(now, previous_times)

    def abort(self, sequence: Sequence) -> None:
        """Stop work on a sequence, unless it has finished."""
        id = sequence.request.id
        if id not in self:
            return
        sequence.finish("abort")
        if check := self._checks.pop(id, None):
            check.cancel()
        else:
            self._abort(id)
        self._close(sequence)

    def _deliver_tokens(self, output: StepOutput, now: float) -> list[float]:
        """Push each token to its sequence, and return the `previous_times` of `SequenceObserver.stepped`."""
        find, checks, logprobs = self.get, self._checks, output.logprobs  # this loop runs for every token
        previous_times = []
        for index, id in enumerate(output.ids):
            sequence = find(id)
            if sequence is None or id in checks:
                continue
            if sequence.token_ids:
                previous_times.append(sequence.last_token_at)
            sequence.last_token_at = now
            sequence.push(output.tokens[index], logprobs.get(index) if logprobs else None)
            if sequence.finish_reason:
                if id not in output.finished:  # the engine knows nothing of stop strings
                    self._abort(id)
                self._check_and_close(sequence)
            elif sequence.on_token:
                sequence.on_token(sequence)
        return previous_times

    def _check_and_close(self, sequence: Sequence) -> None:
        """Close a finished sequence. A constrained one ends with "stop" only once its output has passed."""
        constraint, id = sequence.constraint, sequence.request.id
        if not constraint or sequence.finish_reason != "stop":
            return self._close(sequence)
        was_cut = not sequence.reached_grammar_end
        if not (was_cut or constraint.always_check):
            return self._close(sequence)
        check = self._checks[id] = start_output_check(constraint, sequence.constrained_text)
        sequence.finish_reason = None  # a stream must not report it yet

        # Closing over `check` would make a cycle, which keeps the sequence and its media until a collection.
        def conclude(done: Future[str | None]) -> None:
            if self._checks.pop(id, None):  # unless it was aborted meanwhile
                sequence.finish_reason = "stop"
                if error := output_error(done, was_cut=was_cut):
                    sequence.fail(error)
                self._close(sequence)

        if not self._event_loop:
            return conclude(check)
        loop = self._event_loop
        return check.add_done_callback(
            lambda done: loop.is_closed() or loop.call_soon_threadsafe(conclude, done)
        )

    def _close(self, sequence: Sequence) -> None:
        del self[sequence.request.id]
        self._observer.closed(sequence)
        on_finish, sequence.on_finish, sequence.on_token = sequence.on_finish, None, None
        if on_finish:
            on_finish(sequence)
