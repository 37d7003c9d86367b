"""What a drafter is given, and what it does."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline.models import Model
from paceline.step import Limits, SchedulerOutput
from paceline.weights.model_config import ModelConfig
from paceline.worker.cuda_graphs import GraphRecorder
from paceline.worker.forward import Body
from paceline.worker.kv_cache import KvCache
from paceline.worker.slots import DeviceRows


class Target(NamedTuple):
    """The model that is served, as its worker holds it."""

    model: Model
    config: ModelConfig
    rows: DeviceRows
    body: Body
    caches: list[KvCache]  # its own, then a drafter's; they share block numbers
    limits: Limits
    depth: int
    hidden: Tensor


class Drafter(ABC):
    """Whatever it writes is only checked, so a drafter can cost time but never change an output."""

    @abstractmethod
    def propose(self, plan: SchedulerOutput) -> None:
        """Write the plan's drafts into their rows, past the length. Sees every plan."""

    def observe(self) -> None:  # noqa: B027
        """Learn from the step that was just sampled."""

    @abstractmethod
    def rehearse(self, tokens: int) -> None: ...

    def record_graphs(self, recorder: GraphRecorder) -> None:  # noqa: B027
        pass


def drafted_rows(plan: SchedulerOutput, depth: int = 1) -> np.ndarray:
    return plan.rows[:0] if plan.depths is None else plan.rows[plan.depths == depth]
