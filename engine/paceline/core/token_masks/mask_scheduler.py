"""Computes token masks on threads, so that a slow grammar delays its own request and no other.

A mask depends on the token before it. Usually it is computed while the device runs the forward pass, and the
sampler waits a few milliseconds for it. If it takes longer, the step goes on without that request, which is
paused. A request whose masks are slow stays out of the batch until each is ready, and is never waited for.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from llguidance import LLMatcher

from paceline.core.sequence import Sequence
from paceline.core.slots import RequestSlots
from paceline.core.token_masks.masker import MaskError, TokenMasker, needs_mask
from paceline.matchers import compile_matcher, grammar_threads
from paceline.messages import Grammar
from paceline.step import PendingDrafts, SchedulerOutput, TokenMasks

SLOW_MASK_SECONDS = 0.002  # of CPU time
MAX_MASK_SECONDS = 2  # llguidance's own limits let an ambiguous grammar's masks grow ever slower
# A step waits this long for its masks, and a little longer for each one.
WAIT_SECONDS, WAIT_SECONDS_PER_MASK = 0.003, 0.00025
NUM_THREADS = 16
# Most masks take tens of microseconds, so with more threads they would only wait for the GIL.
MASKS_PER_THREAD, MAX_THREADS_PER_STEP = 16, 4
BACKGROUND_NICENESS = 5  # where cores are few, the model's threads come first


@dataclass(eq=False)
class MaskJob:
    """One call of `TokenMasker.masks`. Its results may be read once `done` is set."""

    masker: TokenMasker
    new_tokens: list[int]
    drafts: list[int] = field(default_factory=list)
    compiled: Future[LLMatcher] | None = None  # for a request's first mask
    masks: list[bytes] | None = None
    error: str | None = None
    is_slow: bool = False
    done: bool = False

    def run(self) -> None:
        try:
            if self.compiled:
                self.masker.matcher = self.compiled.result().deep_copy()
            started = time.thread_time()
            masks = self.masker.masks(self.new_tokens, self.drafts)
            seconds_per_mask = (time.thread_time() - started) / (1 + len(self.drafts))
            if seconds_per_mask > MAX_MASK_SECONDS:
                raise MaskError(
                    f"The grammar failed: one token's mask took more than {MAX_MASK_SECONDS} s. "
                    "It may be ambiguous."
                )
            self.masks, self.is_slow = masks, seconds_per_mask > SLOW_MASK_SECONDS
        except MaskError as error:
            self.error = str(error)
        except BaseException as error:  # a panic in llguidance is not an Exception
            self.error = f"The grammar failed: {error!s:.200}"
        self.done = True


class MaskScheduler:
    def __init__(self, slots: RequestSlots, vocab_size: int) -> None:
        # The requests that must not be scheduled, each with its job. None awaits a token still in flight.
        self.paused: dict[Sequence, MaskJob | None] = {}
        self.masked_slots: set[int] = set()
        self._slots, self._vocab_size = slots, vocab_size
        self._maskers: dict[Sequence, TokenMasker] = {}
        self._slow: set[Sequence] = set()
        self._compiling: dict[Grammar, tuple[Future[LLMatcher], list[MaskJob]]] = {}
        self._running_jobs: set[Future] = set()

    def add(self, sequence: Sequence) -> None:
        """Follow a new request if it has constraints. One with a grammar is paused until that is compiled."""
        rules = sequence.request.logits_processors
        if not (rules and needs_mask(rules, 0)):
            return
        masker = self._maskers[sequence] = TokenMasker(sequence.request, rules, self._vocab_size)
        if rules.grammar:
            if rules.grammar not in self._compiling:
                self._compiling[rules.grammar] = (
                    self._submit_in_background(compile_matcher, rules.grammar),
                    [],
                )
            compiled, jobs = self._compiling[rules.grammar]
            jobs.append(MaskJob(masker, [], compiled=compiled))
            self.paused[sequence] = jobs[-1]

    def remove(self, sequence: Sequence) -> None:
        self._maskers.pop(sequence, None)
        self.paused.pop(sequence, None)
        self._slow.discard(sequence)

    def admit(self, slot: int, sequence: Sequence) -> None:
        if sequence in self._maskers:
            self.masked_slots.add(slot)

    def release(self, slot: int) -> None:
        self.masked_slots.discard(slot)

    def is_slow(self, sequence: Sequence) -> bool:
        return sequence in self._slow

    def resume_ready(self) -> list[tuple[Sequence, str | None]]:
        """Start the jobs that can start. Return the requests that may run again, each with any error."""
        for grammar, (compiled, jobs) in list(self._compiling.items()):
            if compiled.done():
                del self._compiling[grammar]
                for first in jobs:
                    self._submit_in_background(first.run)
        resumed = []
        for sequence, job in list(self.paused.items()):
            if job is None and not self._slots.has_token_in_flight(sequence):
                job = self.paused[sequence] = self._next_job(sequence)
                self._submit_in_background(job.run)
            elif job and job.done:
                del self.paused[sequence]
                if job.is_slow or not job.masks:
                    self._slow.add(sequence)
                else:
                    self._slow.discard(sequence)
                resumed.append((sequence, job.error))
        return resumed

    def wait_for_progress(self, seconds: float) -> None:
        """Sleep until some job ends, for an engine that has nothing else to do."""
        if running := self._running_jobs.copy():
            wait(running, seconds, FIRST_COMPLETED)

    def collect(self, step: SchedulerOutput, pending_drafts: PendingDrafts | None) -> TokenMasks:
        """Return the masks of a step. Every earlier token of its masked sequences must have been seen."""
        drafts = pending_drafts() if pending_drafts else [[]] * len(step.masked)
        jobs: dict[int, tuple[Sequence, MaskJob]] = {}
        for index, own_drafts in zip(step.masked, drafts, strict=True):
            slot = int(step.slots[index])
            if self._slots.epochs[slot] == step.epochs[index]:  # or it has just finished
                sequence = self._slots.sequences[slot]
                jobs[index] = sequence, self._next_job(sequence, own_drafts)
        self._run_until_deadline([job for _, job in jobs.values()])

        masks, logits_starts = TokenMasks([], [], []), step.logits_starts.tolist()
        for index, (sequence, job) in jobs.items():
            slot = int(step.slots[index])
            if not (job.done and job.masks):
                masks.held_slots.append(slot)
                self.paused[sequence] = job
                continue
            masks.logits_rows += range(logits_starts[index], logits_starts[index] + len(job.masks))
            masks.bitmasks += job.masks
            if job.is_slow or sequence in self._slow:
                self.paused[sequence] = None
            elif not needs_mask(job.masker.rules, len(job.masker.output) + 1):
                self.masked_slots.discard(slot)
        return masks

    def _next_job(self, sequence: Sequence, drafts: list[int] | None = None) -> MaskJob:
        masker = self._maskers[sequence]
        num_seen = len(sequence.request.prompt) + len(masker.output)
        return MaskJob(masker, self._slots.known_tokens(sequence)[num_seen:].tolist(), drafts or [])

    def _run_until_deadline(self, jobs: list[MaskJob]) -> None:
        """Run the jobs, and leave those that take too long to finish on their threads."""
        queue: deque[MaskJob] = deque()
        for job in jobs:
            if job.masker.matcher and (job.new_tokens or job.drafts):
                queue.append(job)
            else:  # it takes microseconds
                job.run()

        def drain() -> None:
            with suppress(IndexError):
                while True:
                    queue.popleft().run()

        if queue:
            timeout = WAIT_SECONDS + WAIT_SECONDS_PER_MASK * sum(1 + len(job.drafts) for job in queue)
            num_threads = min(-(-len(queue) // MASKS_PER_THREAD), MAX_THREADS_PER_STEP)
            wait([self._track(self._step_threads.submit(drain)) for _ in range(num_threads)], timeout)
            for _ in range(min(len(queue), NUM_THREADS)):  # so that none waits behind a slow one
                self._track(self._step_threads.submit(drain))

    def _submit_in_background(self, function: Callable[..., Any], *arguments: object) -> Future:
        return self._track(self._background_threads.submit(_run_politely, function, *arguments))

    def _track(self, future: Future) -> Future:
        self._running_jobs.add(future)
        future.add_done_callback(self._running_jobs.discard)
        return future

    @cached_property
    def _step_threads(self) -> ThreadPoolExecutor:
        return grammar_threads(NUM_THREADS, "masks")

    @cached_property
    def _background_threads(self) -> ThreadPoolExecutor:
        return grammar_threads(NUM_THREADS, "grammars")


def _run_politely(function: Callable[..., Any], *arguments: object) -> object:
    if sys.platform == "linux":  # where a thread has a priority of its own
        thread = threading.get_native_id()
        niceness = max(os.getpriority(os.PRIO_PROCESS, thread), BACKGROUND_NICENESS)
        os.setpriority(os.PRIO_PROCESS, thread, niceness)
    return function(*arguments)
