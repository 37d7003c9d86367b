"""Encodes the images and video frames that a step reaches, whose embeddings replace their placeholders."""

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from paceline.layers.batch import ImageEmbeddings
from paceline.layers.copies import upload
from paceline.messages import EngineInfo, Media, Request
from paceline.step import Limits, NewRequest, SchedulerOutput
from paceline.worker.multimodal.encoder_cache import EncoderCache
from paceline.worker.multimodal.encoder_runner import EncoderRunner


class ImageEncoderRunner(EncoderRunner):
    """Under M-RoPE, all tokens after a request's last image have their positions shifted by one amount.

    That shift stays on the device, so a step that only decodes sends nothing.
    """

    def __init__(self, cache: EncoderCache, limits: Limits, hidden: Tensor) -> None:
        super().__init__(cache)
        encoder = cache.encoder
        self._merge_size, num_tokens = encoder.merge, limits.max_num_batched_tokens  # 0 without M-RoPE
        self._images = ImageEmbeddings(
            replaced=hidden.new_zeros(num_tokens, 1, dtype=torch.bool),
            vectors=hidden.new_zeros(num_tokens, encoder.num_features * hidden.shape[1]),
            shifts=hidden.new_zeros(num_tokens, 3, dtype=torch.int64),  # in addition to the slot's own
            lookahead=hidden.new_zeros(num_tokens, dtype=torch.int32) if encoder.bidirectional else None,
        )
        self._images_are_clear = True
        self._slot_shifts = hidden.new_zeros(limits.max_num_seqs + 1, 1, dtype=torch.int64)
        self._media_ends = np.zeros(limits.max_num_seqs, np.int64)  # by slot, where its last image ends
        self._unfinished: dict[int, tuple[Request, np.ndarray]] = {}  # by slot, with each token's shifts

    def describe(self, info: EngineInfo) -> EngineInfo:
        info = super().describe(info)
        if self._images.lookahead is None:
            return info
        # An image with bidirectional attention must fit in one step.
        return replace(info, max_media_length=min(info.max_media_length, len(self._images.lookahead)))

    def prepare(self, step: SchedulerOutput) -> None:
        for new in step.new_requests:
            self._add_request(new)
        if not self._images_are_clear:
            self._images.replaced.zero_()
            self._images.shifts.zero_()
            if self._images.lookahead is not None:
                self._images.lookahead.zero_()
            self._images_are_clear = True
        if self._unfinished:
            self._fill_images(step)

    def image_embeddings(self, token_slots: Tensor) -> ImageEmbeddings:
        replaced, vectors, shifts, lookahead = self._images
        tokens = slice(len(token_slots))
        shifts = shifts[tokens]
        if self._merge_size:
            shifts = shifts + self._slot_shifts.index_select(0, token_slots)
        return ImageEmbeddings(
            replaced[tokens], vectors[tokens], shifts, None if lookahead is None else lookahead[tokens]
        )

    def dummy_run(self) -> None:
        self._cache.dummy_run()

    def _add_request(self, new: NewRequest) -> None:
        shifts = _mrope_shifts(new.request.media, self._merge_size)
        if self._merge_size:
            self._slot_shifts[new.slot].fill_(int(shifts[-1, 0]))
        self._unfinished.pop(new.slot, None)
        self._media_ends[new.slot] = len(shifts) - 1
        if new.num_computed_tokens < self._media_ends[new.slot]:
            self._unfinished[new.slot] = new.request, shifts - shifts[-1]

    def _fill_images(self, step: SchedulerOutput) -> None:
        starts, query_starts = step.seq_lens - step.query_lens, step.query_starts
        items, destinations = [], []
        for index in (starts < self._media_ends[step.slots]).nonzero()[0].tolist():
            slot, query_start = int(step.slots[index]), int(query_starts[index])
            start, end = int(starts[index]), int(step.seq_lens[index])
            request, shifts = self._unfinished[slot]
            self._images_are_clear = False
            if self._merge_size:
                own = upload(shifts[start:end], self._images.shifts)
                self._images.shifts[query_start : query_start + len(own)] = own
            for item in request.media:
                if item.overlaps(start, end):
                    items.append((request.cache_salt, item))
                    reached = range(max(start, item.start), min(end, item.start + item.length))
                    tokens = slice(query_start + reached.start - start, query_start + reached.stop - start)
                    self._mark_image(request, item, reached, tokens)
                    destinations.append(
                        (tokens, slice(reached.start - item.start, reached.stop - item.start))
                    )
            if end >= self._media_ends[slot]:
                del self._unfinished[slot]
        for embeddings, (tokens, rows) in zip(self._cache.fetch(items), destinations, strict=True):
            self._images.vectors[tokens] = embeddings[rows]

    def _mark_image(self, request: Request, item: Media, reached: range, tokens: slice) -> None:
        """Mark as an image's the step's `tokens`, which are the prompt's positions `reached`."""
        replaced, _, _, lookahead = self._images
        # Only copies of an image's first token are placeholders. Mistral ends each row with a text token.
        is_placeholder = np.equal(request.prompt[reached.start : reached.stop], request.prompt[item.start])
        replaced[tokens, 0] = upload(is_placeholder, replaced)
        if lookahead is not None:
            if reached.stop < item.start + item.length:
                raise RuntimeError("a step ends inside an image whose tokens attend to each other")
            lookahead[tokens] = torch.arange(len(reached) - 1, -1, -1, device=lookahead.device)


def _mrope_shifts(media: tuple[Media, ...], merge_size: int) -> np.ndarray:
    """Return M-RoPE positions minus plain ones, as [tokens, 3], up to the token after the last item.

    An item's tokens share one time, and count along its sides. An item that goes on with a video counts from
    where that video began. Text resumes past the greatest position on any axis.
    """
    shifts = np.zeros((media[-1].start + media[-1].length + 1 if media else 1, 3), np.int64)
    end = text_shift = origin = 0
    for item in media if merge_size else ():
        shifts[end : item.start] = text_shift
        if item.video_time is None:
            origin = item.start + text_shift
        sides, end = (1, item.grid[1] // merge_size, item.grid[2] // merge_size), item.start + item.length
        positions = origin + np.indices(sides).reshape(3, -1).T + (item.video_time or 0, 0, 0)
        shifts[item.start : end] = positions - np.arange(item.start, end)[:, None]
        text_shift = positions.max() + 1 - end
    shifts[end:] = text_shift
    return shifts
