"""The device's copy of the running requests. The host sends only what has changed."""

from collections.abc import Iterable, Iterator
from copy import copy
from math import prod

import numpy as np
import torch

from paceline.layers.copies import upload
from paceline.messages import MAX_LOGIT_BIASES, LogitsProcessors
from paceline.step import MAX_OPEN_SNAPSHOTS, KVCacheGroup, Limits, NewRequest, SchedulerOutput, run_offsets
from paceline.worker.kv_cache import BlockTableId
from paceline_kernels.slots import NUM_COMPUTED, STATE_WIDTH, slot_state

_NO_PROCESSORS = LogitsProcessors()

Write = tuple[int, np.ndarray | list[int]]  # values for the buffer, and where they start


class DeviceSlots:
    """Every slot's state, tokens, logit biases and block tables, in one buffer: any change is one scatter."""

    def __init__(
        self,
        limits: Limits,
        groups: tuple[KVCacheGroup, ...],
        table_ids: Iterable[BlockTableId],
        device: torch.device,
    ) -> None:
        self.scratch = limits.max_num_seqs  # the slot that padding belongs to; it never advances
        num_slots = _aligned(limits.max_num_seqs + 1)
        longest = max([limits.max_model_len, *(group.span for group in groups if group.kind == "cross")])
        # A drafter reads a group's plain block numbers, whatever strides the model's own layers have.
        paged = [index for index, group in enumerate(groups) if group.kind != "recurrent"]
        table_ids = sorted({*table_ids, *map(BlockTableId, paged)})
        state_span = sum(group.span for group in groups if group.kind == "recurrent")
        shapes = [
            (num_slots, STATE_WIDTH),
            (num_slots, _aligned(limits.max_model_len + 1)),
            (num_slots, 2, MAX_LOGIT_BIASES),
            (len(table_ids), num_slots, _aligned(-(-longest // limits.block_size))),
            (num_slots, 1 + MAX_OPEN_SNAPSHOTS, state_span),
            (num_slots, MAX_OPEN_SNAPSHOTS),
        ]
        sizes = list(map(prod, shapes))
        self._buffer = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        parts = [part.view(shape) for part, shape in zip(self._buffer.split(sizes), shapes, strict=True)]
        self.state, self.tokens, self.biases, tables, self.state_blocks, self.snapshot_positions = parts
        self.block_tables = dict(zip(table_ids, tables, strict=True))
        self.state[self.scratch] = torch.tensor(slot_state(num_tokens=1))
        # For each group's tables: where it starts in the buffer, its width, and its `BlockTableId.stride`.
        self._tables: list[list[tuple[int, int, int]]] = [[] for _ in groups]
        state_tables = {
            BlockTableId(index): self.state_blocks for index in range(len(groups)) if index not in paged
        }
        for (group, stride), table in (self.block_tables | state_tables).items():
            self._tables[group].append((int(table.storage_offset()), table.stride(0), stride))
        self._derived_tables: list[BlockTableId] = []

    def add_tables(self, table_ids: Iterable[BlockTableId]) -> None:
        """Add the tables of a drafter whose strides no layer of the model has. They follow the plain ones."""
        for table_id in set(table_ids) - self.block_tables.keys():
            self.block_tables[table_id] = torch.zeros_like(self.block_tables[BlockTableId(table_id.group)])
            self._derived_tables.append(table_id)

    def with_own_state(self) -> "DeviceSlots":
        """Return a view of the same tokens and block tables, in which a drafter can run ahead."""
        view = copy(self)
        view.state = self.state.clone()
        view.snapshot_positions = torch.zeros_like(self.snapshot_positions)  # a drafter takes none
        return view

    def apply(self, step: SchedulerOutput) -> None:
        """Write the step's new requests and blocks."""
        writes: list[Write] = []
        for group, slot, start, blocks in step.new_blocks:
            for table_start, width, stride in self._tables[group]:
                pages = blocks if stride == 1 else [block * stride for block in blocks]
                writes.append((table_start + slot * width + start, pages))
        for new in step.new_requests:
            writes += self._describe(new)
        if step.state_updates:
            first = int(self.snapshot_positions.storage_offset())
            for slot, positions in step.state_updates.snapshot_positions.items():
                writes.append((first + slot * MAX_OPEN_SNAPSHOTS, positions))
        if not writes:
            return
        starts, lengths = np.array([(start, len(values)) for start, values in writes]).T
        # PyTorch does not reuse pinned memory until the copy out of it has run.
        changes = torch.empty(2, lengths.sum(), dtype=torch.int64, pin_memory=self._buffer.is_cuda)
        indices, values = changes.numpy()
        indices[:] = starts.repeat(lengths) + run_offsets(lengths)
        np.concatenate([each for _, each in writes], out=values)
        on_device = changes.to(self._buffer.device, non_blocking=True)
        self._buffer.scatter_(0, on_device[0], on_device[1].int())
        for table_id in self._derived_tables:
            plain = self.block_tables[BlockTableId(table_id.group)]
            torch.mul(plain, table_id.stride, out=self.block_tables[table_id])

    def add_computed(self, slots: np.ndarray, counts: np.ndarray) -> None:
        """Change the slots' numbers of computed tokens."""
        changes = upload(np.stack([slots, counts]).astype(np.int32), self.state)
        self.state[:, NUM_COMPUTED].index_add_(0, *changes)

    def _describe(self, new: NewRequest) -> Iterator[Write]:
        sampling, processors = new.request.sampling, new.request.logits_processors or _NO_PROCESSORS
        state = slot_state(
            num_tokens=len(new.tokens),
            num_computed=new.num_computed_tokens,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            min_p=sampling.min_p,
            seed=sampling.seed,
            prompt_len=len(new.request.prompt),
            num_top_logprobs=-1 if sampling.logprobs is None else sampling.logprobs,
            repetition_penalty=processors.repetition_penalty,
            frequency_penalty=processors.frequency_penalty,
            presence_penalty=processors.presence_penalty,
            num_biases=len(processors.logit_bias),
        )
        yield new.slot * STATE_WIDTH, state
        yield int(self.tokens.storage_offset()) + new.slot * self.tokens.stride(0), new.tokens
        if biases := processors.logit_bias:
            assert len(biases) <= MAX_LOGIT_BIASES
            start = int(self.biases.storage_offset()) + new.slot * self.biases.stride(0)
            yield start, list(biases)
            yield start + MAX_LOGIT_BIASES, np.fromiter(biases.values(), np.float32).view(np.int32)


def _aligned(size: int) -> int:
    return -(-size // 16) * 16
