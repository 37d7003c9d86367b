"""Packs an image, video or audio processor's output for the engine, with the hash that caches use."""

from hashlib import sha256

import numpy as np

from paceline.messages import Media


def as_media(
    values: np.ndarray, length: int, grid: tuple[int, ...] = (), video_time: int | None = None
) -> Media:
    """Return the encoder input `values`, whose encoding has `length` vectors."""
    data = values.astype(np.float32, copy=False).tobytes()
    key = sha256(repr((values.shape, grid, video_time)).encode())
    key.update(data)
    return Media(
        key=key.digest(),
        start=0,
        length=length,
        shape=values.shape,
        values=data,
        grid=grid,
        video_time=video_time,
    )
