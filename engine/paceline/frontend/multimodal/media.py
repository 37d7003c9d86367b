"""Wraps what an image or sound processor made for the step loop."""

from hashlib import sha256

import numpy as np

from paceline.messages import Media


def as_media(values: np.ndarray, length: int, grid: tuple[int, ...] = ()) -> Media:
    data = values.astype(np.float32, copy=False).tobytes()
    key = sha256(repr((values.shape, grid)).encode())
    key.update(data)
    return Media(key.digest(), 0, length, values.shape, data, grid)
