"""The work of computing masks, as it runs on threads: for one request, or for a batch of plain grammars."""

import os
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cache

import numpy as np
from llguidance import LLExecutor, LLMatcher

from paceline.core.token_masks.masker import MaskError, TokenMasker, mask_bytes
from paceline.host import available_cores
from paceline.matchers import STACK_BYTES

SLOW_MASK_SECONDS = 0.002  # of CPU time
MAX_MASK_SECONDS = 2  # llguidance's own limits let an ambiguous grammar's masks grow ever slower
MAX_BATCH_THREADS = 8


@dataclass(eq=False, slots=True)
class MaskJob:
    """Appends a request's new tokens and computes its masks. The results may be read once `done` is set."""

    masker: TokenMasker
    new_tokens: list[int]
    drafts: list[int] = field(default_factory=list)
    compiled: Future[LLMatcher] | None = None  # if set, the masker starts from a copy of this
    batch: "MaskBatch | None" = None  # if set, that runs it
    masks: list[np.ndarray] | None = None
    error: str | None = None
    is_slow: bool = False
    done: bool = False

    def run(self) -> None:
        try:
            if self.compiled:
                self.masker.matcher = self.compiled.result().deep_copy()
            self.masker.append(self.new_tokens)
            started = time.thread_time()
            masks = self.masker.masks(self.drafts)
            seconds_per_mask = (time.thread_time() - started) / (1 + len(self.drafts))
            if seconds_per_mask > MAX_MASK_SECONDS:
                raise MaskError(
                    f"The grammar failed: one token's mask took more than {MAX_MASK_SECONDS} s. "
                    "It may be ambiguous."
                )
            self.masks, self.is_slow = masks, seconds_per_mask > SLOW_MASK_SECONDS
        except BaseException as error:  # a panic in llguidance is not an Exception
            self.error = _describe(error)
        self.done = True


class MaskBatch:
    """Runs the jobs of many plain grammars in one parallel call, which costs less than a call for each."""

    def __init__(self, jobs: list[MaskJob], vocab_size: int) -> None:
        self.jobs, self.started_at = jobs, time.monotonic()
        self._masks = np.zeros((len(jobs), mask_bytes(vocab_size)), np.uint8)
        for job in jobs:
            job.batch = self

    def run(self) -> None:
        masks, failure = self._masks, None
        try:
            for job in self.jobs:
                job.masker.append(job.new_tokens)
            matchers = [(job.masker.matcher, row) for row, job in enumerate(self.jobs) if job.masker.matcher]
            _batch_executor().unsafe_compute_mask_ptr(matchers, masks.ctypes.data, masks.shape[1], len(masks))
        except BaseException as error:
            failure = _describe(error)
        for job, mask in zip(self.jobs, masks, strict=True):
            try:
                job.masker.set_grammar_mask(mask)
                job.masks, job.error = None if failure else [mask], failure
            except MaskError as error:
                job.error = failure or str(error)
            job.batch, job.done = None, True

    def unfinished(self) -> list[MaskJob]:
        """Return the jobs whose mask has not been written yet. No finished mask is all zeros."""
        return [job for job, written in zip(self.jobs, self._masks.max(1), strict=True) if not written]


def _describe(error: BaseException) -> str:
    return str(error) if isinstance(error, MaskError) else f"The grammar failed: {error!s:.200}"


@cache
def _batch_executor() -> LLExecutor:
    os.environ.setdefault("RUST_MIN_STACK", str(STACK_BYTES))  # the only way to size its threads' stacks
    return LLExecutor(min(MAX_BATCH_THREADS, available_cores()))
