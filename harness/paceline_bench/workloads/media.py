"""Pictures and sound. Each is drawn anew, since servers cache media by its contents."""

import base64
import io
import wave
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path
from typing import cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.userfiles import checked_size
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.source import Source, check_size

SAMPLE_RATE = 16_000


def picture(rng: np.random.Generator, size: tuple[int, int]) -> str:
    """Smooth patches of colour, which compress about as a photograph does."""
    from PIL import Image

    patches = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
    buffer = io.BytesIO()
    patches.resize(size, Image.Resampling.BICUBIC).save(buffer, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def tones(rng: np.random.Generator, seconds: float) -> Request:
    pitches = np.repeat(rng.uniform(100, 1000, int(seconds * 5) + 1), SAMPLE_RATE // 5)
    phase = 2 * np.pi * np.cumsum(pitches[: int(seconds * SAMPLE_RATE)]) / SAMPLE_RATE
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(phase)).astype("<i2").tobytes())
    return Request(audio=("clip.wav", buffer.getvalue()), audio_s=seconds, output_len=0)


def audio(source: Source) -> list[Request]:
    """The user's WAV files in turn, or else tones."""
    path, count, seconds = source.workload.path, cast(int, source.count), cast(float, source.workload.audio_s)
    if path is None:
        check_size(int(count * seconds * SAMPLE_RATE) // 4)
        return [tones(source.content, seconds) for _ in range(count)]
    files = sorted(path.glob("*.[wW][aA][vV]"))[:count] if path.is_dir() else [path]
    if not files:
        raise BadInput(f"{path} has no .wav file")
    check_size(sum(map(checked_size, files)) * count // len(files) // 8)
    return [replace(clip) for clip in islice(cycle(map(_clip, files)), count)]


def _clip(file: Path) -> Request:
    try:
        with wave.open(str(file)) as sound:
            seconds = sound.getnframes() / sound.getframerate()
        return Request(audio=("clip.wav", file.read_bytes()), audio_s=seconds, output_len=0)
    except (wave.Error, EOFError, OSError, ZeroDivisionError) as error:
        raise BadInput(f"{file} is not a PCM WAV file: {error}") from None
