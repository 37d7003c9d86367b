"""A drafter that decodes with a model of its own.

It works on a copy of the rows' state, so the tokens that it samples land where drafts belong. It draws the
target's noise, and so agrees with the target more often than an independent draw would.
"""

from itertools import count

import numpy as np

from paceline.config import ConfigError, EngineConfig
from paceline.models import Model
from paceline.step import SchedulerOutput
from paceline.weights.checkpoint import open_checkpoint
from paceline.weights.source import Source
from paceline.worker.cuda_graphs import GraphRecorder
from paceline.worker.forward import Body
from paceline.worker.kv_cache import KvCache
from paceline.worker.sampling.sampler import Tail
from paceline.worker.speculation.drafter import Drafter, Target, drafted_rows


class Decoder(Drafter):
    def __init__(self, target: Target, model: Model, hidden_size: int, config: EngineConfig) -> None:
        self._target, self._capturable = target, getattr(model, "capturable", True)
        windows, limits, like = target.caches[0].windows, target.limits, target.hidden
        if None not in windows:
            raise ConfigError(
                "a drafter with a cache needs a model in which some layer has no sliding window"
            )
        # Every layer borrows the block table of one of the target's groups.
        self._group = windows.index(None)
        self._rows = target.rows.shadow(self._group)
        for layer in model.attentions:
            cache = KvCache([layer], limits.block_size, like.dtype, like.device, config.kv_cache_dtype)
            cache.allocate(0)
            target.caches.append(cache)
        self._hidden = like.new_zeros(limits.rows, hidden_size)
        sends = target.depth * (limits.drafts + 1)
        self._body = Body(model, self._rows, cache.planner(False), limits, sends, self._hidden, None)
        self._tail = Tail(model, self._rows, self._body.inputs, self._hidden)

    def propose(self, plan: SchedulerOutput) -> None:
        for depth in count(1):
            if not len(rows := drafted_rows(plan, depth)):
                return
            contexts = plan.ends[plan.depths == depth]
            if depth == 1:
                self._rows.state.copy_(self._target.rows.state)
                self._start(rows, contexts)
            else:
                self._body.run(step_of(rows, contexts))
            self._tail.pick(len(rows))

    def rehearse(self, tokens: int) -> None:
        self._body.rehearse(tokens)  # catching up may fill a step
        self._tail.rehearse(min(tokens, len(self._hidden)))

    def record_graphs(self, recorder: GraphRecorder) -> None:
        if self._capturable:
            self._body.record_graphs(recorder)
            self._tail.record_graphs(recorder)

    def _start(self, rows: np.ndarray, contexts: np.ndarray) -> None:
        """Run the body for each row's first draft."""
        self._body.run(step_of(rows, contexts))


def step_of(
    rows: np.ndarray, contexts: np.ndarray, counts: np.ndarray | None = None, depths: np.ndarray | None = None
) -> SchedulerOutput:
    ones = np.ones_like(rows)
    return SchedulerOutput(rows, ones if counts is None else counts, contexts, ones, ones, [], [], [], depths)


def open_source(target: Target, config: EngineConfig) -> Source:
    return Source(open_checkpoint(config), config, target.hidden.device, target.hidden.dtype)
