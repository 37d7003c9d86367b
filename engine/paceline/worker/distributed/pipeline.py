"""A stage of a pipeline: some of the blocks, between a receive and a send."""

from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from paceline.layers.batch import Batch, upload
from paceline.layers.collectives import carried
from paceline.models import Family, Model
from paceline.step import Limits, SchedulerOutput
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline.worker.distributed.runners import RankRunner
from paceline.worker.sampling.sampler import BareTail

Windows = tuple[int | None, ...]


class Stage:
    """Its hidden states come and go through fixed buffers, so that graphs can replay it."""

    def __init__(self, model: Any, source: Source, tokens: int) -> None:
        self._model, self._shard = model, source.shard
        self.attentions, self.logits = model.attentions, model.logits
        self.inbound, self.outbound = source.empty(2, tokens, model.config.hidden_size).zero_()
        self.groups: list[int] = []  # the block table that each of its cache groups reads

    def forward(self, batch: Batch) -> Tensor:
        model, shard = self._model, self._shard
        batch = replace(batch, groups=[batch.groups[index] for index in self.groups])
        x = self.inbound[: len(batch.ids)].clone() if shard.stage else model.embed(batch)
        for block in model.blocks:
            x = block(x, batch, last=shard.is_last and block is model.blocks[-1])
        return x if shard.is_last else self.outbound[: len(x)].copy_(x)


class StageRunner(RankRunner):
    _sending: dist.Work | None = None

    @torch.inference_mode()
    def forward(self, plan: SchedulerOutput) -> None:
        shard, tokens, stage = self._peers.shard, int(plan.counts.sum()), self._stage
        self._prepare(plan)
        if shard.stage:
            arriving = carried(stage.inbound[:tokens])
            dist.recv(arriving, dist.get_rank() - shard.ranks)
            stage.inbound[:tokens] = arriving
        else:
            assert plan.newest is not None
            rows, positions, ids = upload(np.stack([plan.rows, plan.ends - 1, plan.newest]), stage.inbound)
            self._rows.tokens[rows, positions] = ids.int()
        self._step = plan, self._body.run(plan)
        if not shard.is_last:
            if self._sending:
                self._sending.wait()
            self._sending = dist.isend(
                carried(stage.outbound[:tokens].clone()), dist.get_rank() + shard.ranks
            )

    def _choose_limits(self, context: int) -> Limits:
        return replace(super()._choose_limits(context), stages=self._peers.shard.stages)

    def _build_model(self, family: Family, config: ModelConfig, source: Source) -> Model:
        self._stage = Stage(super()._build_model(family, config, source), source, self.limits.step_tokens)
        return self._stage

    def _agree_on_windows(self, own: Windows) -> Windows:
        """There are as many block tables for each kind of layer as any one stage has groups of it."""
        windows = tuple(reduce(or_, map(Counter, self._peers.exchange(own, Windows))).elements())
        self._stage.groups = [windows.index(each) + own[:at].count(each) for at, each in enumerate(own)]
        return windows

    def _make_tail(self, model: Model, source: Source, hidden: Tensor) -> BareTail:
        if source.shard.is_last:
            return super()._make_tail(model, source, hidden)
        return BareTail(self._rows, self._body.inputs)  # a later plan brings the tokens
