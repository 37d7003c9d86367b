"""The frames of a video that a model sees, and the interface of the rule that chooses them."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class VideoClip:
    frames: np.ndarray  # [frames, height, width, RGB] in bytes, sampled and resized
    indices: list[int]  # of those frames, in the whole video
    total_num_frames: int
    fps: float  # of the whole video


class FrameSampler(Protocol):
    """A model's rule for which frames it sees, and at what size. It is sent to the helper process."""

    def frame_indices(self, total_num_frames: int, fps: float) -> list[int]:
        """Return the frames to take, in order. One may repeat."""

    def frame_size(self, num_frames: int, width: int, height: int) -> tuple[int, int]:
        """Return the width and height to resize so many frames to. Raise a ValueError if they cannot fit."""


def resize_frame(frame: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """Resize with the antialiased bicubic filter, as transformers' video processors do."""
    return np.asarray(frame.resize(size, Image.Resampling.BICUBIC))
