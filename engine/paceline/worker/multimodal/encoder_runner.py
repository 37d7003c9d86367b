"""Before a step's body runs, put what its images or audio became where the model reads it."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from paceline.layers.attention.cross import CrossAttention
from paceline.layers.batch import Inserts, upload
from paceline.messages import Media, Request
from paceline.step import Limits, SchedulerOutput
from paceline.worker.multimodal.encoder_cache import EncoderCache
from paceline.worker.slots import DeviceRows


class Feed(Protocol):
    def prepare(self, plan: SchedulerOutput) -> None: ...

    def inserts(self, token_rows: Tensor) -> Inserts | None:
        """Part of the body's graph, so it reads only fixed buffers."""

    def rehearse(self) -> None:
        """Do the largest piece of work, to compile its kernels and to measure its memory."""


class AudioFeed:
    """A row's cross-attention cache is filled whenever it is seated."""

    def __init__(self, cache: EncoderCache, layers: list[CrossAttention], rows: DeviceRows) -> None:
        self._cache, self._layers, self._rows = cache, layers, rows

    def prepare(self, plan: SchedulerOutput) -> None:
        if plan.admissions:
            items = [(request.cache_salt, request.media[0]) for _, request, _, _ in plan.admissions]
            for admission, encoded in zip(plan.admissions, self._cache.fetch(items), strict=True):
                self._store(admission.row, encoded)

    def inserts(self, token_rows: Tensor) -> None:
        return None

    def rehearse(self) -> None:
        self._store(self._rows.scratch, self._cache.rehearse().contiguous())

    def _store(self, row: int, encoded: Tensor) -> None:
        rows = encoded.new_full((len(encoded),), row, dtype=torch.int32)
        for layer in self._layers:
            layer.store(encoded, rows, self._rows.block_tables)


class ImageFeed:
    """Past its last image a row needs only one shift, kept on the device, so decoding sends nothing."""

    def __init__(self, cache: EncoderCache, merge: int, limits: Limits, hidden: Tensor) -> None:
        self._cache, self._merge, tokens = cache, merge, limits.step_tokens
        self._step = Inserts(
            hidden.new_zeros(tokens, 1, dtype=torch.bool),
            hidden.new_zeros(tokens, hidden.shape[1]),
            hidden.new_zeros(tokens, 3, dtype=torch.int64),  # beyond the row's own
        )
        self._is_clear = True
        self._row_shifts = hidden.new_zeros(limits.rows + 1, 1, dtype=torch.int64)
        self._media_ends = np.zeros(limits.rows, np.int64)
        self._unfinished: dict[int, tuple[Request, np.ndarray]] = {}  # by row, with each token's shifts

    def prepare(self, plan: SchedulerOutput) -> None:
        for row, request, _, computed in plan.admissions:
            self._admit(row, request, computed)
        if not self._is_clear:
            self._step.replaced.zero_()
            self._step.shifts.zero_()
            self._is_clear = True
        if self._unfinished:
            self._fill(plan)

    def inserts(self, token_rows: Tensor) -> Inserts:
        replaced, vectors, shifts = (part[: len(token_rows)] for part in self._step)
        if self._merge:
            shifts = shifts + self._row_shifts.index_select(0, token_rows)
        return Inserts(replaced, vectors, shifts)

    def rehearse(self) -> None:
        self._cache.rehearse()

    def _admit(self, row: int, request: Request, computed: int) -> None:
        shifts = _grid_shifts(request.media, self._merge)
        if self._merge:
            self._row_shifts[row].fill_(int(shifts[-1, 0]))
        self._unfinished.pop(row, None)
        self._media_ends[row] = len(shifts) - 1
        if computed < self._media_ends[row]:
            self._unfinished[row] = request, shifts - shifts[-1]

    def _fill(self, plan: SchedulerOutput) -> None:
        starts, firsts = plan.ends - plan.counts, plan.counts.cumsum() - plan.counts
        items, places = [], []
        for index in (starts < self._media_ends[plan.rows]).nonzero()[0].tolist():
            row, start, end, first = (int(column[index]) for column in (plan.rows, starts, plan.ends, firsts))
            request, shifts = self._unfinished[row]
            self._is_clear = False
            if self._merge:
                own = shifts[start:end]
                self._step.shifts[first : first + len(own)] = upload(own, self._step.shifts)
            for item in request.media:
                if item.overlaps(start, end):
                    items.append((request.cache_salt, item))
                    places.append(
                        (first + max(item.start - start, 0), max(start - item.start, 0), end - item.start)
                    )
            if end >= self._media_ends[row]:
                del self._unfinished[row]
        for vectors, (at, low, high) in zip(self._cache.fetch(items), places, strict=True):
            part = vectors[low:high]
            self._step.vectors[at : at + len(part)] = part
            self._step.replaced[at : at + len(part)].fill_(True)


def _grid_shifts(media: tuple[Media, ...], merge: int) -> np.ndarray:
    """Rotary positions less plain ones, [tokens, 3], up to the token after the last image.

    An image's tokens share one time and count along its sides. Text resumes past the longer side.
    """
    shifts = np.zeros((media[-1].start + media[-1].length + 1 if media else 1, 3), np.int64)
    for item in media if merge else ():
        sides, end = (1, item.grid[1] // merge, item.grid[2] // merge), item.start + item.length
        shifts[item.start : end] += (np.indices(sides).reshape(3, -1) - np.arange(item.length)).T
        shifts[end:] += max(sides) - item.length
    return shifts
