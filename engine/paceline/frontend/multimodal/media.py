"""Packs an image or audio processor's output for the engine, with the hash that caches know it by."""

from hashlib import sha256

import numpy as np

from paceline.messages import Media


def as_media(values: np.ndarray, length: int, grid: tuple[int, ...] = ()) -> Media:
    """Return the encoder input `values`, whose encoding has `length` vectors."""
    data = values.astype(np.float32, copy=False).tobytes()
    key = sha256(repr((values.shape, grid)).encode())
    key.update(data)
    return Media(key=key.digest(), start=0, length=length, shape=values.shape, values=data, grid=grid)
