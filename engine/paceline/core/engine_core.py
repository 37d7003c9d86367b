"""The step loop: keep steps in flight, so that the host plans one while the device runs another."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from paceline.core.scheduler import Scheduler
from paceline.messages import Adapter, EngineInfo, EngineStats, Request, StepOutput
from paceline.step import PendingResult, SchedulerOutput


class Executor(Protocol):
    """Runs steps in the order given. Neither call needs to wait for the device."""

    def forward(self, plan: SchedulerOutput) -> None: ...

    def sample(self) -> PendingResult: ...

    def start_profile(self) -> None: ...

    def stop_profile(self, path: Path) -> None: ...


class EngineCore:
    def __init__(self, scheduler: Scheduler, executor: Executor, depth: int, info: EngineInfo) -> None:
        self.info = info
        self.wake: Callable[[], None] = lambda: None  # whoever sleeps while the loop is not busy sets this
        self.device_bytes: Callable[[], int] = lambda: 0
        self._scheduler = scheduler
        self._executor = executor
        self._depth = depth
        self._in_flight: deque[tuple[SchedulerOutput, PendingResult]] = deque()
        self._steps = 0

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.sequences or self._in_flight)

    def add(self, request: Request) -> None:
        self._scheduler.add(request)

    def abort(self, request_id: int) -> None:
        self._scheduler.remove(request_id)

    def load_adapter(self, adapter: Adapter, *kept: str) -> None:
        """Also drops each adapter that is not among the `kept` keys, unless an open request has it."""
        self._scheduler.load_adapter(adapter, kept)

    def step(self) -> StepOutput:
        """Fill the queue, then wait for its oldest step."""
        while len(self._in_flight) < self._depth and (plan := self._scheduler.schedule()):
            self._executor.forward(plan)
            self._in_flight.append((plan, self._executor.sample()))
        if not self._in_flight:
            return StepOutput()
        plan, pending = self._in_flight.popleft()
        self._steps += 1
        return self._scheduler.update(plan, pending())

    def stats(self) -> EngineStats:
        scheduler, pool = self._scheduler, self._scheduler.tables.pool
        drafting = scheduler.drafting
        running = len(scheduler.rows.sequences)
        return EngineStats(
            running=running,
            waiting=len(scheduler.sequences) - running,
            used_blocks=pool.size - pool.free,
            total_blocks=pool.size,
            steps=self._steps,
            preemptions=scheduler.preemptions,
            prefix_queried_tokens=scheduler.prefix_queried_tokens,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            draft_rounds=drafting.rounds if drafting else 0,
            draft_tokens=drafting.drafted if drafting else 0,
            accepted_drafts=tuple(drafting.accepted.tolist()) if drafting else (),
            external_queried_tokens=scheduler.external_queried_tokens,
            external_hit_tokens=scheduler.external_hit_tokens,
            device_bytes=self.device_bytes(),
        )

    def reset_prefix_cache(self) -> None:
        self._scheduler.tables.pool.forget_keys()

    def start_profile(self) -> None:
        self._executor.start_profile()

    def stop_profile(self, path: str | Path) -> None:
        """Write what ran since `start_profile` as a Chrome trace."""
        self._executor.stop_profile(Path(path))
