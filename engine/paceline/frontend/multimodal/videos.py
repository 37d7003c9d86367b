"""Reads a video from a URL or from the caller's own frames. A file is decoded in a helper process."""

from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Annotated, Any, NoReturn

import msgspec
import numpy as np
from PIL import Image

from paceline.frontend.isolation import IsolatedPool, LimitError, ResourceLimits
from paceline.frontend.multimodal.fetching import FetchError, fetch
from paceline.frontend.multimodal.images import open_image
from paceline.frontend.multimodal.video_clip import FrameSampler, VideoClip, resize_frame
from paceline.frontend.params import RequestError
from paceline.frontend.settings import FrontendConfig

DECODE_SECONDS = 60
MAX_FRAMES = 2**12  # that a model may be shown
JPEG_FRAMES_URL = "data:video/jpeg;base64,"  # vLLM's form for a list of frames, with commas between them
# The rates of frames that come with none: transformers' guess for an array, and vLLM's for that URL.
DEFAULT_FPS, JPEG_FRAMES_FPS = 24.0, 1.0
_PEAK_BYTES_PER_PIXEL = 64  # a decoder keeps up to 16 earlier frames
_SAMPLED_FRAMES_BYTES = 2**32
_helpers = IsolatedPool(8)

FrameRate = Annotated[float, msgspec.Meta(ge=1e-4, le=1e4)]
FrameCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_FRAMES)]


class VideoMetadata(msgspec.Struct):
    """Where a caller's frames lie in their video. The names are transformers'."""

    fps: FrameRate | None = None
    total_num_frames: Annotated[float, msgspec.Meta(ge=1, le=2**40)] | None = None
    frames_indices: list[Annotated[int, msgspec.Meta(ge=0, le=2**40)]] | None = None
    do_sample_frames: bool | None = None


def refuse_video(cause: str) -> NoReturn:
    raise RequestError(f"A video cannot be used: {cause}.", "messages") from None


def open_video(source: Any, sampler: FrameSampler, given: VideoMetadata, config: FrontendConfig) -> VideoClip:
    """Return the frames of a URL's file, of a list or array of frames, or of a pair (frames, metadata).

    `given` is what the settings say of frames whose own metadata does not say it.
    """
    try:
        if not isinstance(source, str):
            return _from_frames(*_frames_and_metadata(source, given), sampler, config)
        if source[: len(JPEG_FRAMES_URL)].lower() != JPEG_FRAMES_URL:
            return _decode(fetch(source, config), sampler, config)
        parts = source[len(JPEG_FRAMES_URL) :].split(",", MAX_FRAMES)
        metadata = msgspec.structs.replace(given, fps=given.fps or JPEG_FRAMES_FPS)
        return _from_frames([f"data:image/jpeg;base64,{part}" for part in parts], metadata, sampler, config)
    except RequestError:
        raise
    except (FetchError, LimitError, ValueError, msgspec.ValidationError) as error:
        refuse_video(str(error))


def _decode(data: bytes, sampler: FrameSampler, config: FrontendConfig) -> VideoClip:
    try:
        from paceline.frontend.multimodal.video_decoding import decode_video
    except ImportError:
        refuse_video("a file needs an extra on the server: pip install 'paceline[video]'")
    memory_bytes = _SAMPLED_FRAMES_BYTES + _PEAK_BYTES_PER_PIXEL * config.max_image_pixels
    limits = ResourceLimits(cpu_seconds=DECODE_SECONDS, memory_bytes=memory_bytes)
    return _helpers.call(limits, decode_video, data, sampler, config.max_image_pixels)


def _frames_and_metadata(source: Any, given: VideoMetadata) -> tuple[Sequence[Any], VideoMetadata]:
    frames: Any = source
    metadata: Mapping[str, Any] = {}
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping | None):
        frames, metadata = source[0], source[1] or {}
    if not isinstance(frames, list | tuple) and getattr(frames, "ndim", 0) != 4:
        refuse_video("it must be given as a URL, a list of frames, or an array of them with four dimensions")
    # NumPy's and PyTorch's numbers become Python's.
    own = {name: np.asarray(value).tolist() for name, value in metadata.items() if value is not None}
    return frames, msgspec.convert(msgspec.structs.asdict(given) | own, VideoMetadata)


def _from_frames(
    frames: Sequence[Any], metadata: VideoMetadata, sampler: FrameSampler, config: FrontendConfig
) -> VideoClip:
    """Use every frame, since the caller has chosen them, unless `do_sample_frames` is set."""
    if not len(frames):
        refuse_video("it has no frames")
    fps, total = metadata.fps or DEFAULT_FPS, len(frames)
    if metadata.do_sample_frames:
        indices = chosen = sampler.frame_indices(total, fps)
    else:
        indices = chosen = list(range(total))
        if metadata.frames_indices is not None:
            indices = metadata.frames_indices
            if len(indices) != len(frames):
                refuse_video(f"it has {len(frames)} frames, but {len(indices)} frames_indices")
            total = round(metadata.total_num_frames or max(indices) + 1)
    if len(chosen) > MAX_FRAMES:
        refuse_video(f"it has more than the limit of {MAX_FRAMES} frames")
    size: tuple[int, int] | None = None
    resized, deadline = [], monotonic() + DECODE_SECONDS
    for index in chosen:
        if isinstance(frames[index], str) and monotonic() > deadline:  # each URL has only an image's limits
            refuse_video(f"reading its frames takes more than {DECODE_SECONDS} s")
        image = open_image(_as_image(frames[index]), config)
        size = size or sampler.frame_size(len(chosen), *image.size)
        resized.append(resize_frame(image, size))
    return VideoClip(np.stack(resized), indices, total, fps)


def _as_image(frame: Any) -> str | Image.Image:
    """Convert an array or a tensor of values from 0 to 255, whose three channels come first or last."""
    if isinstance(frame, str | Image.Image):
        return frame
    pixels = np.asarray(frame.cpu() if hasattr(frame, "cpu") else frame)
    if pixels.ndim != 3 or 3 not in (pixels.shape[0], pixels.shape[2]) or pixels.dtype.kind not in "iuf":
        refuse_video(f"a frame must be an image or an RGB array, not {pixels.dtype} of shape {pixels.shape}")
    if pixels.dtype != np.uint8:
        if pixels.dtype.kind == "f" and 0 < pixels.max() <= 1 and (pixels % 1).any():
            refuse_video("its frames' values must run from 0 to 255, not to 1")
        pixels = pixels.round().clip(0, 255).astype(np.uint8)
    return Image.fromarray(pixels if pixels.shape[2] == 3 else pixels.transpose(1, 2, 0))
