"""Turns a prompt's videos into placeholder tokens and encoder inputs, as the model's own processor does.

A Qwen tower sees a video in temporal patches of two frames, and attends only within one. So each is an
encoder input of its own: a long video is encoded as the steps of its prefill reach it, never all at once.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np

from paceline.config import ConfigError
from paceline.frontend.multimodal.media import as_media
from paceline.frontend.multimodal.placeholders import split_at_placeholders
from paceline.frontend.multimodal.qwen_frame_sampling import (
    Qwen2VLFrameSampler,
    Qwen3VLFrameSampler,
    QwenFrameSampler,
    QwenVideoSettings,
)
from paceline.frontend.multimodal.video_clip import VideoClip
from paceline.frontend.multimodal.video_options import (
    pixel_bounds,
    prompt_video_options,
    startup_video_options,
)
from paceline.frontend.multimodal.videos import VideoMetadata, open_video, refuse_video
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import MAX_VIDEO_TIME, EngineInfo, Media
from paceline.weights.files import read_json

VISION_START, VISION_END = "<|vision_start|>", "<|vision_end|>"


class VideoProcessor(ABC):
    token = "<|video_pad|>"  # a chat template writes it once for each video
    sampler_class: ClassVar[type[QwenFrameSampler]]
    defaults: ClassVar[dict[str, Any]]  # transformers', for the settings that a checkpoint leaves out

    def __init__(
        self, folder: Path, tokenizer: Tokenizer, config: FrontendConfig, model_config: dict[str, Any]
    ) -> None:
        self._config, self._model_config = config, model_config
        self.span_ids = {tokenizer.token_id(self.token)}
        self._options = startup_video_options(config)
        fields = self._with_pixel_bounds(self.defaults, _stored_settings(folder))
        fields = self._with_pixel_bounds(fields, self._options)
        try:
            self._settings = msgspec.convert(fields, QwenVideoSettings)
        except msgspec.ValidationError as error:
            raise ConfigError(
                f"the video settings of {folder} or of the flags are not valid: {error}"
            ) from None

    def _with_pixel_bounds(self, fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """Return `fields` with `changes`, whose `size` may give only one of its bounds."""
        if not isinstance(size := changes.get("size", {}), dict):
            raise ConfigError(f"a video's size must hold shortest_edge and longest_edge, not {size!r:.50}")
        return fields | changes | {"size": fields["size"] | size}

    @abstractmethod
    def _process(self, clip: VideoClip) -> tuple[str, list[Media]]:
        """Return the text that replaces the video's `token`, and an encoder input for each temporal patch."""

    def expand_prompt(
        self, prompt: str, sources: Sequence[Any], mm_processor_kwargs: Mapping[str, Any], info: EngineInfo
    ) -> tuple[str, list[Media]]:
        """Return the prompt with every placeholder, and the encoder inputs of these videos."""
        limit = self._config.max_videos
        text, *texts_after = split_at_placeholders(prompt, self.token, len(sources), limit, "videos")
        media: list[Media] = []
        total_time = 0
        for index, (source, text_after) in enumerate(zip(sources, texts_after, strict=True)):
            options = prompt_video_options(mm_processor_kwargs, index, len(sources))
            settings, metadata = self._for_one_video(options)
            room = info.max_model_len - sum(each.length for each in media)
            sampler = self.sampler_class(settings, info.max_media_length, room)
            placeholders, inputs = self._process(open_video(source, sampler, metadata, self._config))
            total_time += inputs[-1].video_time or 0
            if total_time > MAX_VIDEO_TIME:
                refuse_video(f"a prompt's videos may last {MAX_VIDEO_TIME} of the model's positions in time")
            text += placeholders + text_after
            media += inputs
        return text, media

    def _for_one_video(self, options: dict[str, Any]) -> tuple[QwenVideoSettings, VideoMetadata]:
        """Return how to sample a video, and what the options say of frames that the caller has sampled."""
        fields = msgspec.to_builtins(self._settings) | ({"num_frames": None} if "fps" in options else {})
        try:
            settings = msgspec.convert(fields | options, QwenVideoSettings)
            return settings, msgspec.convert(self._options | options, VideoMetadata)
        except msgspec.ValidationError as error:
            raise RequestError(f"mm_processor_kwargs is not valid: {error}.", "mm_processor_kwargs") from None

    def _temporal_patches(self, clip: VideoClip) -> list[list[int]]:
        """Group the clip's frames, as their places in it. The last frame fills up the last group."""
        count, group = len(clip.frames), self._settings.temporal_patch_size
        return [[min(first + each, count - 1) for each in range(group)] for first in range(0, count, group)]

    def _as_media(self, frames: np.ndarray, video_time: int | None = None) -> Media:
        """Normalise one temporal patch's frames, and cut them into patches, those of each token together."""
        settings = self._settings
        patch, merge = settings.patch_size, settings.merge_size
        rows, columns = (side // settings.token_side for side in frames.shape[1:3])
        mean, std = (np.array(each, np.float32) * 255 for each in (settings.image_mean, settings.image_std))
        pixels = ((frames - mean) / std).reshape(len(frames), rows, merge, patch, columns, merge, patch, 3)
        # A patch's values run over channel, frame, row and column.
        patches = pixels.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(rows * columns * merge**2, -1)
        return as_media(patches, rows * columns, (1, rows * merge, columns * merge), video_time)


class Qwen2VLVideoProcessor(VideoProcessor):
    """A video is one run of tokens. Under M-RoPE, each temporal patch is one position later in time."""

    sampler_class = Qwen2VLFrameSampler
    defaults: ClassVar[dict[str, Any]] = {
        "size": {"shortest_edge": 128 * 28**2, "longest_edge": 768 * 28**2},
        "patch_size": 14,
        "image_mean": (0.48145466, 0.4578275, 0.40821073),
        "image_std": (0.26862954, 0.26130258, 0.27577711),
        "max_video_tokens": 128_000,
    }

    def _with_pixel_bounds(self, fields: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
        """These families also take the bounds by their older names."""
        fields = super()._with_pixel_bounds(fields, changes)
        return super()._with_pixel_bounds(fields, {"size": pixel_bounds(changes)})

    def _time_interval(self, clip: VideoClip) -> float:
        """Return the positions in time from one temporal patch to the next."""
        return 1.0

    def _process(self, clip: VideoClip) -> tuple[str, list[Media]]:
        interval = np.float32(self._time_interval(clip))  # in transformers' precision, as it is rounded down
        media = [
            self._as_media(clip.frames[places], int(np.float32(index) * interval) if index else None)
            for index, places in enumerate(self._temporal_patches(clip))
        ]
        return self.token * sum(each.length for each in media), media


class Qwen25VLVideoProcessor(Qwen2VLVideoProcessor):
    """Positions in time follow the video's own clock, at `tokens_per_second`."""

    def _time_interval(self, clip: VideoClip) -> float:
        sampled_fps = len(clip.indices) / clip.total_num_frames * clip.fps
        seconds = np.float32(self._settings.temporal_patch_size / sampled_fps)
        return seconds * self._model_config.get("vision_config", {}).get("tokens_per_second", 4)


class Qwen3VLVideoProcessor(VideoProcessor):
    """Each temporal patch stands in the prompt as an image does, after its time in seconds as text."""

    sampler_class = Qwen3VLFrameSampler
    defaults: ClassVar[dict[str, Any]] = {
        "size": {"shortest_edge": 128 * 32**2, "longest_edge": 768 * 32**2},
        "patch_size": 16,
        "image_mean": (0.5, 0.5, 0.5),
        "image_std": (0.5, 0.5, 0.5),
        "max_video_tokens": 768,
    }

    def expand_prompt(
        self, prompt: str, sources: Sequence[Any], mm_processor_kwargs: Mapping[str, Any], info: EngineInfo
    ) -> tuple[str, list[Media]]:
        # The template's markers around the whole video give way to those around each temporal patch.
        prompt = prompt.replace(VISION_START + self.token + VISION_END, self.token)
        return super().expand_prompt(prompt, sources, mm_processor_kwargs, info)

    def _process(self, clip: VideoClip) -> tuple[str, list[Media]]:
        texts, media = [], []
        for places in self._temporal_patches(clip):
            seconds = (clip.indices[places[0]] / clip.fps + clip.indices[places[-1]] / clip.fps) / 2
            media.append(self._as_media(clip.frames[places]))
            texts.append(f"<{seconds:.1f} seconds>{VISION_START}{self.token * media[-1].length}{VISION_END}")
        return "".join(texts), media


def _stored_settings(folder: Path) -> dict[str, Any]:
    """Return the checkpoint's settings, from the first of the places where transformers looks for them."""
    stored = (
        read_json(folder / "processor_config.json").get("video_processor")
        or read_json(folder / "video_preprocessor_config.json")
        or read_json(folder / "preprocessor_config.json")
    )
    return {name: value for name, value in stored.items() if value is not None}
