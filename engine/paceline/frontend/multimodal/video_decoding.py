"""Decodes a video file with PyAV, in a helper process. Needs the `video` extra.

FFmpeg also reads playlists and scripts, which name other files and addresses. So it gets the file from
memory, may use only the containers and codecs below, and is allowed no protocol at all.
"""

import io
import math
from bisect import bisect_right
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
_EBML_ID, _SEGMENT_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"  # Matroska's header, and its body
_RATE_TOLERANCE = 0.05  # how far the header's frame rate may be from what the frames' own times give


def decode_video(data: bytes, sampler: FrameSampler, max_pixels: int) -> VideoClip:
    """Return the frames that `sampler` chooses, upright and resized. Raise a ValueError for a bad file."""
    if len(data) < _stated_size(data):  # FFmpeg would take the part for the whole
        raise ValueError("it is damaged: the file is cut short")
    with _open(data) as stream:
        check_image_size(stream.codec_context.width or 1, stream.codec_context.height or 1, max_pixels)
        times, fps = _frame_times(stream)
    # A packet may yield no frame, as before the first key frame. The second try then has the true count.
    for _ in range(2):
        if not (total := len(times)):
            break
        indices = sampler.frame_indices(total, fps)
        shown = _frames_on_screen(times, indices)
        with _open(data) as stream:
            frames, num_decoded = _read_frames(stream, shown, sampler, max_pixels)
        if num_decoded == total:
            return VideoClip(np.stack([frames[index] for index in shown]), indices, total, fps)
        times = times[total - num_decoded :] if num_decoded < total else list(range(num_decoded))
    raise ValueError("it has no frames that can be decoded")


def _stated_size(data: bytes) -> int:
    """Return the size that the header of an AVI, WebM or MKV file gives it, or else 0."""
    if data.startswith(b"RIFF"):
        start, size, unknown = 8, int.from_bytes(data[4:8], "little"), 2**32 - 1
    elif data.startswith(_EBML_ID) and (at := data.find(_SEGMENT_ID, 0, 128) + 4) > 4:
        width = 9 - int.from_bytes(data[at : at + 1]).bit_length()  # the first set bit marks it
        unknown = 2 ** (7 * width) - 1
        start, size = at + width, int.from_bytes(data[at : at + width]) & unknown
    else:
        return 0
    return 0 if size == unknown else start + size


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
        # An audio file's cover counts as a video stream.
        if not isinstance(stream, VideoStream) or stream.disposition & av.stream.Disposition.attached_pic:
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


def _frame_times(stream: VideoStream) -> tuple[list[int], float]:
    """Return each frame's time, in any unit, and their mean rate.

    A header may lack their number and their rate, as in a browser's recording.
    """
    # An edit list can hide frames.
    stamps = [packet.pts for packet in _packets(stream) if packet.size and not packet.is_discard]
    times, evenly = sorted(each for each in stamps if each is not None), list(range(len(stamps)))
    stated = float(stream.average_rate or 0)
    if not (times and times[0] < times[-1] and stream.time_base):
        return evenly, stated or 1.0
    measured = (len(stamps) - 1) / float((times[-1] - times[0]) * stream.time_base)
    # The stated rate is exact, where the times are rounded.
    fps = stated if math.isclose(stated, measured, rel_tol=_RATE_TOLERANCE) else measured
    return times if len(times) == len(stamps) else evenly, fps


def _frames_on_screen(times: list[int], indices: list[int]) -> list[int]:
    """Return the frames that are shown when these would be at an even rate.

    They differ in a screen recording, which has no new frame while nothing moves.
    """
    interval = (times[-1] - times[0]) / max(len(times) - 1, 1)
    return [bisect_right(times, times[0] + (index + 0.5) * interval) - 1 for index in indices]


def _read_frames(
    stream: VideoStream, indices: list[int], sampler: FrameSampler, max_pixels: int
) -> tuple[dict[int, np.ndarray], int]:
    """Decode every frame. Return the wanted ones by index, and how many there were in all."""
    wanted, frames, count = set(indices), {}, 0
    size: tuple[int, int] | None = None
    matrix: list[int] = []
    for packet in _packets(stream):
        for frame in stream.decode(packet):
            check_image_size(frame.width, frame.height, max_pixels)  # the size may change within a stream
            if count in wanted:
                matrix = matrix or _display_matrix(frame)
                image = Image.fromarray(_upright(frame.to_ndarray(format="rgb24"), *matrix))
                size = size or sampler.frame_size(len(indices), *image.size)
                frames[count] = resize_frame(image, size)
            count += 1
    return frames, count


def _display_matrix(frame: av.VideoFrame) -> list[int]:
    """Return a, b, c and d, such that the stored pixel (x, y) is shown at (ax + cy, bx + dy)."""
    stored = frame.side_data.get("DISPLAYMATRIX")
    return [1, 0, 0, 1] if stored is None else np.frombuffer(stored, np.int32)[[0, 1, 3, 4]].tolist()


def _upright(pixels: np.ndarray, a: int, b: int, c: int, d: int) -> np.ndarray:
    """A phone stores its frames as the sensor lies, with the turn or the mirroring that shows them."""
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]
