"""Which frames of a video the Qwen families see, and at what size, as transformers' processors choose."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Annotated

import msgspec
import numpy as np

from paceline.frontend.multimodal.images import check_aspect_ratio
from paceline.frontend.multimodal.videos import FrameCount, FrameRate

DEFAULT_SAMPLING_FPS = 2.0

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**40)]


class PixelBounds(msgspec.Struct, frozen=True):
    """The fewest and the most pixels, despite the names: of a frame, or from Qwen3-VL on of all frames."""

    shortest_edge: Positive
    longest_edge: Positive


class QwenVideoSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings of transformers' video processor, by its names."""

    size: PixelBounds
    patch_size: Positive
    merge_size: Positive = 2
    temporal_patch_size: Positive = 2
    image_mean: tuple[float, float, float]
    image_std: tuple[float, float, float]
    fps: FrameRate | None = None
    num_frames: FrameCount | None = None  # an exact number, in place of `fps`
    min_frames: FrameCount = 4
    max_frames: FrameCount = 768
    cap_pixels_per_frame: bool = False
    max_video_tokens: Positive

    @property
    def token_side(self) -> int:
        """The pixels along one token's side."""
        return self.patch_size * self.merge_size


@dataclass(frozen=True)
class QwenFrameSampler(ABC):
    settings: QwenVideoSettings
    max_frame_tokens: int  # the most that the encoder takes at once
    max_tokens: int  # what is left of the context

    @abstractmethod
    def frame_indices(self, total_num_frames: int, fps: float) -> list[int]: ...

    @abstractmethod
    def _fit(self, num_frames: int, width: int, height: int) -> tuple[int, int]:
        """Return the width and height that the family's processor gives the frames."""

    def frame_size(self, num_frames: int, width: int, height: int) -> tuple[int, int]:
        check_aspect_ratio(width, height)
        width, height = self._fit(num_frames, width, height)
        frame_tokens = width * height // self.settings.token_side**2
        tokens = frame_tokens * math.ceil(num_frames / self.settings.temporal_patch_size)
        advice = "--mm-processor-kwargs can lower its frame rate and size"
        if frame_tokens > self.max_frame_tokens:
            raise ValueError(
                f"a frame takes {frame_tokens} tokens, of {self.max_frame_tokens} allowed; {advice}"
            )
        if tokens > self.max_tokens:
            room = f"the maximum context length leaves room for {self.max_tokens}"
            raise ValueError(f"its {num_frames} frames take {tokens} tokens, and {room}; {advice}")
        return width, height

    def _scale(self, width: int, height: int, count: int, least: int, most: int) -> tuple[int, int]:
        """Round the sides to whole tokens, scaled so that `count` frames have `least` to `most` pixels."""
        unit, pixels = self.settings.token_side, count * width * height
        columns, rows = round(width / unit), round(height / unit)
        if count * columns * rows * unit**2 > most:
            shrink = math.sqrt(pixels / most)
            columns, rows = (max(math.floor(side / shrink / unit), 1) for side in (width, height))
        elif count * columns * rows * unit**2 < least:
            grow = math.sqrt(least / pixels)
            columns, rows = (math.ceil(side * grow / unit) for side in (width, height))
        return columns * unit, rows * unit


class Qwen2VLFrameSampler(QwenFrameSampler):
    """Takes the first frame of each of some equal stretches. The bounds on pixels apply to each frame."""

    def frame_indices(self, total_num_frames: int, fps: float) -> list[int]:
        settings, group = self.settings, self.settings.temporal_patch_size
        if settings.num_frames:
            num_groups = round(settings.num_frames / group)
        else:
            at_rate = total_num_frames / fps * (settings.fps or DEFAULT_SAMPLING_FPS)
            count = min(max(at_rate, settings.min_frames), settings.max_frames, total_num_frames)
            num_groups = math.floor(count / group)
        count = max(num_groups, 1) * group
        starts = np.arange(count) * (total_num_frames / count)
        # transformers has them in float32, which decides the side of a whole number that one falls on.
        return starts.astype(np.float32).astype(int).clip(max=total_num_frames - 1).tolist()

    def _fit(self, num_frames: int, width: int, height: int) -> tuple[int, int]:
        settings = self.settings
        least, most = settings.size.shortest_edge, settings.size.longest_edge
        if settings.cap_pixels_per_frame:
            budget = int(settings.max_video_tokens * settings.token_side**2 * 0.9)
            most = max(min(most, budget * settings.temporal_patch_size // num_frames), int(least * 1.05))
        return self._scale(width, height, 1, least, most)


class Qwen3VLFrameSampler(QwenFrameSampler):
    """Spreads the frames evenly from the first to the last. The bounds on pixels apply to all together."""

    def frame_indices(self, total_num_frames: int, fps: float) -> list[int]:
        settings = self.settings
        at_rate = int(total_num_frames / fps * (settings.fps or DEFAULT_SAMPLING_FPS))
        count = settings.num_frames or min(
            max(at_rate, settings.min_frames), settings.max_frames, total_num_frames
        )
        return np.linspace(0, total_num_frames - 1, count).round().astype(int).tolist()

    def _fit(self, num_frames: int, width: int, height: int) -> tuple[int, int]:
        settings = self.settings
        least, most = settings.size.shortest_edge, settings.size.longest_edge
        if settings.cap_pixels_per_frame:
            frame_cap = settings.max_video_tokens * settings.token_side**2
            most = num_frames * max(min(frame_cap, most // num_frames), int(least * 1.05))
        if min(width, height) < settings.token_side:
            grow = settings.token_side / min(width, height)
            width, height = int(width * grow), int(height * grow)
        padded = num_frames + -num_frames % settings.temporal_patch_size
        return self._scale(width, height, padded, least, most)
