"""Decodes and resamples an audio file, in a helper process. Needs the `audio` extra."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scipy.signal import resample_poly

from paceline.frontend.isolation import IsolatedPool, LimitError, ResourceLimits
from paceline.frontend.params import RequestError

MAX_SAMPLE_RATE = 384_000
FULL_LENGTH_RATE = 48_000  # above it the limit on length shrinks, since a tiny file can unpack to gigabytes
_BLOCK_FRAMES = 2**16
_PEAK_BYTES_PER_SAMPLE = 24
_helpers = IsolatedPool(8)


def read_sound(data: bytes, rate: int, max_seconds: int) -> np.ndarray:
    """Return an audio file as one channel of `rate` samples a second."""
    limits = ResourceLimits(
        cpu_seconds=20 + max_seconds / 20,
        memory_bytes=2**30 + _PEAK_BYTES_PER_SAMPLE * FULL_LENGTH_RATE * max_seconds,
    )
    # Read from memory, a damaged file would raise inside the library's callbacks, which print tracebacks.
    with TemporaryDirectory(prefix="paceline-") as folder:
        path = Path(folder, "upload")
        path.write_bytes(data)
        try:
            return _helpers.call(limits, _decode_and_resample, path, rate, max_seconds)
        except LimitError as error:
            raise RequestError(f"file cannot be decoded: {error}.", "file") from None


def _decode_and_resample(path: Path, rate: int, max_seconds: int) -> np.ndarray:
    try:
        with soundfile.SoundFile(path) as file:
            return resample_poly(_read_mono(file, max_seconds), rate, file.samplerate)
    except soundfile.LibsndfileError as error:
        cause = f"file cannot be read as WAV, FLAC, Ogg or MP3 audio: {error.error_string}"
        raise RequestError(cause, "file") from None


def _read_mono(file: soundfile.SoundFile, max_seconds: int) -> np.ndarray:
    if file.samplerate > MAX_SAMPLE_RATE:
        raise RequestError(f"The audio's sample rate may be at most {MAX_SAMPLE_RATE}.", "file")
    max_frames = max_seconds * min(file.samplerate, FULL_LENGTH_RATE)
    blocks: list[np.ndarray] = []
    frames = 0  # counted while decoding, as a header need not be true
    while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
        frames += len(block)
        if frames > max_frames:
            limit = f"{max_frames / file.samplerate:g} s at {file.samplerate} Hz"
            raise RequestError(f"The audio is longer than the limit of {limit}.", "file")
        if not (np.abs(block) <= 2**15).all():
            raise RequestError("The audio holds samples that are far out of range.", "file")
        blocks.append(block.mean(1))
    if not blocks:
        raise RequestError("The audio is empty.", "file")
    return np.concatenate(blocks)
