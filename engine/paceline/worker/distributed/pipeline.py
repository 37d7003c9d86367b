"""One stage of pipeline parallelism: some of the model's blocks, between a receive and a send."""

import numpy as np
import torch.distributed as dist
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.layers.collectives import to_backend_device
from paceline.layers.copies import upload
from paceline.models.interfaces import Model, SupportsPipeline
from paceline.step import Limits, SchedulerOutput
from paceline.weights.source import Source
from paceline.worker.slots import DeviceSlots


class PipelineStage:
    """A `Model` whose hidden states come and go through fixed buffers, so that CUDA graphs can replay it."""

    def __init__(
        self, model: Model, source: Source, slots: DeviceSlots, limits: Limits, hidden_size: int
    ) -> None:
        assert isinstance(model, SupportsPipeline)
        self.attentions, self.logits = model.attentions, model.logits
        self._forward_stage, self._shard, self._slots = model.forward_stage, source.shard, slots
        self._inbound, self._outbound = source.empty(2, limits.max_num_batched_tokens, hidden_size).zero_()
        self._sending: dist.Work | None = None

    def receive(self, step: SchedulerOutput) -> None:
        """Take the previous stage's hidden states. The first stage takes the newly sampled tokens."""
        if self._shard.is_first_stage:
            assert step.last_tokens is not None
            changes = np.stack([step.slots, step.seq_lens - 1, step.last_tokens])
            slots, positions, ids = upload(changes, self._inbound)
            self._slots.tokens[slots, positions] = ids.int()
        else:
            inbound = self._inbound[: step.query_lens.sum()]
            arriving = to_backend_device(inbound)
            dist.recv(arriving, dist.get_rank() - self._shard.tp_size)
            inbound.copy_(arriving)

    def forward(self, batch: Batch) -> Tensor:
        hidden = None if self._shard.is_first_stage else self._inbound[: len(batch.ids)].clone()
        x = self._forward_stage(batch, hidden)
        return x if self._shard.is_last_stage else self._outbound[: len(x)].copy_(x)

    def send(self, step: SchedulerOutput) -> None:
        if not self._shard.is_last_stage:
            if self._sending:
                self._sending.wait()
            outbound = to_backend_device(self._outbound[: step.query_lens.sum()].clone())
            self._sending = dist.isend(outbound, dist.get_rank() + self._shard.tp_size)
