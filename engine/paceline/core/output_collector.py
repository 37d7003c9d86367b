"""Hands a step's sampled tokens to their requests, and finds the requests that they end."""

import numpy as np

from paceline.core.slots import RequestSlots
from paceline.messages import Request, Started, StepOutput
from paceline.step import ModelRunnerOutput, SchedulerOutput, run_offsets


class OutputCollector:
    def __init__(self, slots: RequestSlots, vocab_size: int, max_drafts: int) -> None:
        self._slots, self._max_drafts = slots, max_drafts
        self._stop_counts = np.zeros(vocab_size, np.int32)  # by token, how many requests it would stop

    def add(self, request: Request) -> None:
        self._stop_counts[list(request.stop_token_ids)] += 1

    def remove(self, request: Request) -> None:
        self._stop_counts[list(request.stop_token_ids)] -= 1

    def append_tokens(
        self, step: SchedulerOutput, result: ModelRunnerOutput, live: np.ndarray, output: StepOutput
    ) -> list[int]:
        """Add the sampled tokens to their requests and to `output`. Return the requests that they finish."""
        slots, finished = self._slots, []
        # These three have an entry for each sampled token.
        owners, kept = step.slots.repeat(result.num_sampled), live.repeat(result.num_sampled)
        positions = slots.num_tokens[owners]
        if step.num_drafts is not None:
            positions += run_offsets(result.num_sampled)
        at_limit = positions + 1 == slots.max_num_tokens[owners]
        for index in (self._stop_counts[result.tokens] | at_limit).nonzero()[0].tolist():
            if kept[index]:
                request = slots.sequences[owners[index]].request
                stops = int(result.tokens[index]) in request.stop_token_ids
                if stops or at_limit[index]:
                    finished.append(request.id)
                    output.finished[request.id] = "stop" if stops else "length"
                    later = slice(index + 1, index + 1 + self._max_drafts)
                    kept[later] &= owners[later] != owners[index]

        owners, positions, tokens = owners[kept], positions[kept], result.tokens[kept]
        slots.tokens[owners, positions] = tokens
        slots.num_tokens[owners] = positions + 1  # where a slot repeats, its last token counts
        if result.logprobs:
            places = (kept.cumsum() - 1 + len(output.tokens)).tolist()
            output.logprobs |= {places[index]: each for index, each in result.logprobs.items() if kept[index]}
        output.ids += slots.request_ids[owners].tolist()
        output.tokens += tokens.tolist()
        if slots.unstarted:
            self._report_starts(slots.unstarted.intersection(owners.tolist()), output)
        return finished

    def _report_starts(self, starting: set[int], output: StepOutput) -> None:
        self._slots.unstarted -= starting
        for slot in starting:
            sequence = self._slots.sequences[slot]
            logprobs = sequence.prompt_logprobs if sequence.needs_prompt_logprobs else None
            started = Started(sequence.num_cached_tokens, logprobs, sequence.scheduled_at)
            output.started[sequence.request.id] = started
            sequence.started, sequence.prompt_logprobs = True, []
