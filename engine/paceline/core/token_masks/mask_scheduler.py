"""Computes token masks on threads, so that a slow grammar delays its own request and no other.

A mask depends on the token before it. Usually a step's masks are computed in one batch while the device runs
the forward pass, and the sampler waits a few milliseconds for them. The step goes on without the requests
whose masks take longer, and those are paused. A request that has held up a batch runs by itself for a while.
While its masks are slow, it stays out of the steps until each is ready, and is never waited for.
"""

import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from llguidance import LLMatcher

from paceline.core.sequence import Sequence
from paceline.core.slots import RequestSlots
from paceline.core.token_masks.jobs import MaskBatch, MaskJob
from paceline.core.token_masks.masker import TokenMasker, needs_mask
from paceline.matchers import compile_matcher, grammar_threads
from paceline.messages import Grammar
from paceline.step import PendingDrafts, SchedulerOutput, TokenMasks

# A step waits this long for its masks, and a little longer for each one.
WAIT_SECONDS, WAIT_SECONDS_PER_MASK = 0.003, 0.00025
MAX_AWAITED_FIRST_MASKS = 32  # so that a call with many choices cannot stall the running requests
STUCK_BATCH_SECONDS = 0.05  # after this long, the requests of a batch replay their output on new matchers
NUM_THREADS = 16
STEP_THREADS = 2  # for jobs outside the batch. Most take microseconds, so more would only wait for the GIL
BACKGROUND_NICENESS = 5  # where cores are few, the model's threads come first


@dataclass(eq=False, slots=True)
class MaskedRequest:
    masker: TokenMasker
    compiled: Future[LLMatcher] | None = None
    is_slow: bool = False  # as of its last mask
    alone_until: int = 0  # it stays out of batches until its output is this long
    num_delays: int = 0

    def note_delay(self) -> None:
        """Keep it out of batches for a while, and for longer each time: one delay may be the machine's."""
        self.num_delays += 1
        self.alone_until = len(self.masker.output) + 4**self.num_delays


class MaskScheduler:
    def __init__(self, slots: RequestSlots, vocab_size: int) -> None:
        # The requests that must not be scheduled, each with its job. None awaits a token still in flight.
        self.paused: dict[Sequence, MaskJob | None] = {}
        self.masked_slots: set[int] = set()
        self._slots, self._vocab_size = slots, vocab_size
        self._requests: dict[Sequence, MaskedRequest] = {}
        self._compiling: dict[Grammar, tuple[Future[LLMatcher], list[MaskJob]]] = {}
        self._running_jobs: set[Future] = set()
        self._new_grammars: list[Future[LLMatcher]] = []  # those of `_compiling` that nothing has waited for

    def add(self, sequence: Sequence) -> None:
        """Follow a new request if it needs masks. One with a grammar is paused until that is compiled."""
        rules = sequence.request.logits_processors
        if not (rules and needs_mask(rules, 0)):
            return
        own = self._requests[sequence] = MaskedRequest(TokenMasker(sequence.request, rules, self._vocab_size))
        if rules.grammar:
            if rules.grammar not in self._compiling:
                self._new_grammars.append(self._submit_in_background(compile_matcher, rules.grammar))
                self._compiling[rules.grammar] = (self._new_grammars[-1], [])
            own.compiled, first_jobs = self._compiling[rules.grammar]
            first_jobs.append(MaskJob(own.masker, [], compiled=own.compiled))
            self.paused[sequence] = first_jobs[-1]

    def remove(self, sequence: Sequence) -> None:
        self._requests.pop(sequence, None)
        self.paused.pop(sequence, None)

    def admit(self, slot: int, sequence: Sequence) -> None:
        if sequence in self._requests:
            self.masked_slots.add(slot)

    def release(self, slot: int) -> None:
        self.masked_slots.discard(slot)

    def is_slow(self, sequence: Sequence) -> bool:
        return self._requests[sequence].is_slow

    def resume_ready(self) -> list[tuple[Sequence, str | None]]:
        """Start the jobs that can start. Return the requests that may run again, each with any error."""
        if self._compiling:
            self._start_first_masks()
        resumed = []
        for sequence, job in list(self.paused.items()):
            own = self._requests[sequence]
            if job is None:
                if not self._slots.has_token_in_flight(sequence):
                    self._start_in_background(sequence, self._next_job(sequence))
            elif job.done:
                del self.paused[sequence]
                own.is_slow = job.is_slow or not job.masks
                if job.is_slow:
                    own.note_delay()
                resumed.append((sequence, job.error))
            elif (batch := job.batch) and time.monotonic() - batch.started_at > STUCK_BATCH_SECONDS:
                own.masker = TokenMasker(sequence.request, own.masker.rules, self._vocab_size)
                replay = self._next_job(sequence)
                replay.compiled = own.compiled
                self._start_in_background(sequence, replay)
        return resumed

    def wait_for_progress(self, seconds: float) -> None:
        """Sleep until some job ends, for an engine that has nothing else to do."""
        if running := self._running_jobs.copy():
            wait(running, seconds, FIRST_COMPLETED)

    def collect(self, step: SchedulerOutput, pending_drafts: PendingDrafts | None) -> TokenMasks:
        """Return the masks of a step. Every earlier token of its masked sequences must have been seen."""
        drafts = pending_drafts() if pending_drafts else [[]] * len(step.masked)
        slots, logits_starts = step.slots.tolist(), step.logits_starts.tolist()
        live = (self._slots.epochs[step.slots] == step.epochs).tolist()  # or it has just finished
        indices, jobs = [], {}
        for index, own_drafts in zip(step.masked, drafts, strict=True):
            if live[index]:
                sequence = self._slots.sequences[slots[index]]
                indices.append(index)
                jobs[sequence] = self._next_job(sequence, own_drafts)
        self._run_until_deadline(jobs)

        logits_rows: list[int] = []
        bitmasks, held_slots = [], []
        for index, (sequence, job) in zip(indices, jobs.items(), strict=True):
            if not (job.done and job.masks):
                held_slots.append(slots[index])
                self.paused[sequence] = job
                continue
            logits_rows += range(logits_starts[index], logits_starts[index] + len(job.masks))
            bitmasks += job.masks
            if job.is_slow or self._requests[sequence].is_slow:
                self.paused[sequence] = None
            elif not needs_mask(job.masker.rules, len(job.masker.output) + 1):
                self.masked_slots.discard(slots[index])
        return TokenMasks(logits_rows, np.concatenate(bitmasks) if bitmasks else None, held_slots)

    def _start_first_masks(self) -> None:
        """Start the first mask of each request whose grammar is compiled.

        A cached grammar and its first mask take microseconds. A short wait for each lets the request into
        the next step, where it would otherwise sit out two, which during prefills can last half a second.
        """
        wait(self._new_grammars, WAIT_SECONDS)
        self._new_grammars.clear()
        started = []
        for grammar, (compiled, first_jobs) in list(self._compiling.items()):
            if compiled.done():
                del self._compiling[grammar]
                started += [self._submit_in_background(first.run) for first in first_jobs]
        wait(started, WAIT_SECONDS + WAIT_SECONDS_PER_MASK * min(len(started), MAX_AWAITED_FIRST_MASKS))

    def _next_job(self, sequence: Sequence, drafts: list[int] | None = None) -> MaskJob:
        masker = self._requests[sequence].masker
        num_seen = len(sequence.request.prompt) + len(masker.output)
        return MaskJob(masker, self._slots.known_tokens(sequence)[num_seen:].tolist(), drafts or [])

    def _run_until_deadline(self, jobs: dict[Sequence, MaskJob]) -> None:
        """Run the jobs, and leave those that take too long to finish on their threads."""
        batched: dict[MaskJob, MaskedRequest] = {}
        alone: deque[MaskJob] = deque()
        for sequence, job in jobs.items():
            own = self._requests[sequence]
            if not (own.compiled and (job.new_tokens or job.drafts)):
                job.run()  # it needs no new mask from a grammar, so it takes microseconds
            elif job.drafts or len(own.masker.output) < own.alone_until or not own.masker.is_batchable:
                alone.append(job)
            else:
                batched[job] = own

        def drain() -> None:
            with suppress(IndexError):
                while True:
                    alone.popleft().run()

        num_masks = len(batched) + sum(1 + len(job.drafts) for job in alone)
        batch = MaskBatch(list(batched), self._vocab_size) if batched else None
        work = [drain] * min(len(alone), STEP_THREADS) + ([batch.run] if batch else [])
        if (
            work
            and wait(list(map(self._submit, work)), WAIT_SECONDS + WAIT_SECONDS_PER_MASK * num_masks).not_done
        ):
            for job in batch.unfinished() if batch else ():
                batched[job].note_delay()
            for _ in range(min(len(alone), NUM_THREADS)):  # so that none waits behind a slow one
                self._submit(drain)

    def _start_in_background(self, sequence: Sequence, job: MaskJob) -> None:
        self.paused[sequence] = job
        self._submit_in_background(job.run)

    def _submit(self, work: Callable[[], None]) -> Future:
        return self._track(self._step_threads.submit(work))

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
