"""Decodes a video file with PyAV, in a helper process. Needs the `video` extra.

FFmpeg also reads playlists and scripts, which name other files and addresses. So it gets the file from
memory, may use only the containers and codecs below, and is allowed no protocol at all.
"""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import av
import numpy as np
from av.video.stream import VideoStream
from PIL import Image

from paceline.frontend.multimodal.images import check_image_size
from paceline.frontend.multimodal.video_clip import FrameSampler, VideoClip, resize_frame

# FFmpeg's name for each, and the user's.
CONTAINERS = {"mov": "MP4, MOV", "matroska": "WebM, MKV", "avi": "AVI", "mpegts": "MPEG-TS", "gif": "GIF"}
DECODERS = ("h264", "hevc", "vp8", "vp9", "libdav1d", "mpeg4", "mpeg2video", "mjpeg", "prores", "ffv1", "gif")
_OPTIONS = {
    "format_whitelist": ",".join(CONTAINERS),
    "codec_whitelist": ",".join(DECODERS),
    "protocol_whitelist": "none",  # no protocol has this name
}
# A tag need not be UTF-8. PyAV 19 allows for that by itself, and refuses the argument.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
_RATE_TOLERANCE = 0.05  # how far the header's frame rate may be from what the frames' own times give


def decode_video(data: bytes, sampler: FrameSampler, max_pixels: int) -> VideoClip:
    """Return the frames that `sampler` chooses, upright and resized. Raise a ValueError for a bad file."""
    with _open(data) as stream:
        check_image_size(stream.codec_context.width or 1, stream.codec_context.height or 1, max_pixels)
        total, fps = _count_frames(stream)
    # A packet may yield no frame, as before the first key frame. The second try then has the true count.
    for _ in range(2):
        if not total:
            break
        indices = sampler.frame_indices(total, fps)
        with _open(data) as stream:
            frames, num_decoded = _read_frames(stream, indices, sampler, max_pixels)
        if num_decoded == total:
            return VideoClip(np.stack([frames[index] for index in indices]), indices, total, fps)
        total = num_decoded
    raise ValueError("it has no frames that can be decoded")


@contextmanager
def _open(data: bytes) -> Iterator[VideoStream]:
    try:
        container = av.open(io.BytesIO(data), "r", container_options=dict(_OPTIONS), **_ANY_TAGS)
    except (av.FFmpegError, OSError, ValueError):
        raise ValueError(
            f"it is damaged, or its format is none of {', '.join(CONTAINERS.values())}"
        ) from None
    with container:
        stream = container.streams.best("video")
        if not isinstance(stream, VideoStream):
            raise ValueError("it has no video track")
        if stream.codec_context is None or stream.codec_context.name not in DECODERS:
            raise ValueError("its codec is not supported; H.264, H.265, VP9 and AV1 are among those that are")
        stream.codec_context.thread_count = 1  # each further thread's stack counts against the memory limit
        try:
            yield stream
        except av.FFmpegError as error:
            raise ValueError(f"it is damaged: {error.strerror}") from None


def _packets(stream: VideoStream) -> Iterator[av.Packet]:
    assert isinstance(stream.container, av.container.InputContainer)
    return stream.container.demux(stream)


def _count_frames(stream: VideoStream) -> tuple[int, float]:
    """Return the number of frames and their rate. A header may lack either, as in a browser's recording."""
    count, start, end = 0, math.inf, -math.inf
    for packet in _packets(stream):
        if packet.size and not packet.is_discard:  # an edit list can hide frames
            count += 1
            if packet.pts is not None:
                start, end = min(start, packet.pts), max(end, packet.pts)
    stated = float(stream.average_rate or 0)
    if end <= start or not stream.time_base:
        return count, stated or 1.0
    measured = (count - 1) / float((end - start) * stream.time_base)
    # The stated rate is exact, where the times are rounded.
    return count, stated if math.isclose(stated, measured, rel_tol=_RATE_TOLERANCE) else measured


def _read_frames(
    stream: VideoStream, indices: list[int], sampler: FrameSampler, max_pixels: int
) -> tuple[dict[int, np.ndarray], int]:
    """Decode every frame. Return the wanted ones by index, and how many there were in all."""
    wanted, frames, count = set(indices), {}, 0
    size: tuple[int, int] | None = None
    for packet in _packets(stream):
        for frame in stream.decode(packet):
            check_image_size(frame.width, frame.height, max_pixels)  # the size may change within a stream
            if count in wanted:
                # A phone stores its frames as the sensor lies, with the angle to turn them by.
                pixels = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                image = Image.fromarray(pixels)
                size = size or sampler.frame_size(len(indices), *image.size)
                frames[count] = resize_frame(image, size)
            count += 1
    return frames, count
