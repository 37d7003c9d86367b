"""The engine's main loop. The host schedules one step while the device runs another."""

from collections import deque
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, Protocol

from paceline.core.scheduler import Scheduler
from paceline.messages import Adapter, EngineInfo, EngineStats, Request, StepOutput
from paceline.step import PendingDrafts, PendingOutput, SchedulerOutput, TokenMasks

IDLE_WAIT_SECONDS = 0.002  # while every request waits for its grammar, how long a new one may go unseen


class Executor(Protocol):
    """Runs steps in the order given, each as a `forward` and a `sample`. Neither waits for the device."""

    def forward(self, step: SchedulerOutput) -> PendingDrafts | None:
        """Start the model's forward pass. If the step has both drafts and masks, return the drafts."""

    def sample(self, masks: TokenMasks | None) -> PendingOutput:
        """Start sampling for the last `forward`. `masks` is None unless that step has masked sequences."""

    def call_workers(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of every worker's `WorkerControl`, and return their results."""

    def start_profile(self) -> None: ...

    def stop_profile(self, path: Path) -> None: ...


class EngineCore:
    def __init__(self, scheduler: Scheduler, executor: Executor, info: EngineInfo) -> None:
        self.info = info
        self.wake: Callable[[], None] = lambda: None  # set by whoever sleeps while the engine is not busy
        self.device_bytes: Callable[[], int] = lambda: 0
        self.can_sleep = False
        self.has_peer = False  # whether it exchanges KV cache blocks with another instance
        self._scheduler = scheduler
        self._executor = executor
        self._in_flight: deque[tuple[SchedulerOutput, PendingOutput]] = deque()
        self._num_steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.sequences or self._in_flight)

    @property
    def request_ids(self) -> Collection[int]:
        """The requests that are running or waiting."""
        return self._scheduler.sequences.keys()

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    def load_adapter(self, adapter: Adapter, *kept: str) -> None:
        """Register a LoRA adapter. Drop every other that is neither among the `kept` keys nor in use."""
        self._scheduler.load_adapter(adapter, kept)

    def step(self) -> StepOutput:
        """Launch steps until the queue is full, then wait for the oldest and return what it produced."""
        scheduler, output, num_steps = self._scheduler, StepOutput(), self._num_steps
        if scheduler.masks.paused:
            scheduler.resume_paused(output)
        while len(self._in_flight) < scheduler.limits.queue_depth and (step := scheduler.schedule()):
            self._execute(step, output)
            if self._num_steps > num_steps:  # its masks needed the earlier steps' output
                return output
        if self._in_flight:
            self._finish_oldest(output)
        elif not output.finished:
            scheduler.masks.wait_for_progress(IDLE_WAIT_SECONDS)
        return output

    def finish_steps(self, output: StepOutput) -> None:
        """Wait for the steps in flight, and add what they produced to `output`."""
        while self._in_flight:
            self._finish_oldest(output)

    def preempt_all(self) -> None:
        self._scheduler.preempt_all()

    def call_workers(self, method: str, *arguments: Any) -> list[Any]:
        return self._executor.call_workers(method, *arguments)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        pool, drafts, totals = scheduler.kv_cache.pool, scheduler.drafts, scheduler.totals
        num_running = len(scheduler.slots.sequences)
        return EngineStats(
            running=num_running,
            waiting=len(scheduler.sequences) - num_running,
            used_blocks=pool.num_blocks - pool.num_free_blocks,
            total_blocks=pool.num_blocks,
            steps=self._num_steps,
            preemptions=totals.preemptions,
            prefix_queried_tokens=totals.prefix_queried_tokens,
            prefix_hit_tokens=totals.prefix_hit_tokens,
            draft_rounds=drafts.num_rounds if drafts else 0,
            draft_tokens=drafts.num_drafted if drafts else 0,
            accepted_drafts=tuple(drafts.num_accepted_by_position.tolist()) if drafts else (),
            external_queried_tokens=totals.external_queried_tokens,
            external_hit_tokens=totals.external_hit_tokens,
            device_bytes=self.device_bytes(),
        )

    def reset_prefix_cache(self) -> None:
        self._scheduler.kv_cache.pool.reset_prefix_cache()

    def start_profile(self) -> None:
        self._executor.start_profile()

    def stop_profile(self, path: str | Path) -> None:
        """Write what ran since `start_profile` as a Chrome trace."""
        self._executor.stop_profile(Path(path))

    def _execute(self, step: SchedulerOutput, output: StepOutput) -> None:
        try:
            drafts = self._executor.forward(step)
        except BaseException:
            self.reset_prefix_cache()  # the step's blocks are published, and were never written
            raise
        masks = None
        if step.masked:
            # A mask depends on the tokens before it. The device is busy with the forward pass meanwhile.
            # In a pipeline, a request is scheduled only once its tokens are known.
            while self._in_flight and self._scheduler.limits.pipeline_stages == 1:
                self._finish_oldest(output)
            masks = self._scheduler.masks.collect(step, drafts)
        self._in_flight.append((step, self._executor.sample(masks)))

    def _finish_oldest(self, output: StepOutput) -> None:
        step, pending = self._in_flight.popleft()
        self._num_steps += 1
        self._scheduler.update(step, pending(), output)
