"""Images and audio for requests. Each is generated anew, since servers cache media by its contents."""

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
from paceline_bench.workloads.factory import RequestFactory, check_total_tokens
from paceline_bench.workloads.request import Request

SAMPLE_RATE = 16_000
# Audio counts towards the limit on a pass's tokens by the memory that it takes.
SAMPLES_PER_TOKEN, FILE_BYTES_PER_TOKEN = 4, 8


def random_image(rng: np.random.Generator, size: tuple[int, int]) -> str:
    """Return a JPEG data URL of smooth patches of colour, which compress about as a photograph does."""
    from PIL import Image

    patches = Image.fromarray(rng.integers(256, size=(16, 16, 3), dtype=np.uint8))
    buffer = io.BytesIO()
    patches.resize(size, Image.Resampling.BICUBIC).save(buffer, "JPEG")
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()


def tones(rng: np.random.Generator, seconds: float) -> Request:
    """Return a transcription request for a WAV clip whose pitch changes five times a second."""
    pitches = np.repeat(rng.uniform(100, 1000, int(seconds * 5) + 1), SAMPLE_RATE // 5)
    phase = 2 * np.pi * np.cumsum(pitches[: int(seconds * SAMPLE_RATE)]) / SAMPLE_RATE
    buffer = io.BytesIO()
    with wave.open(buffer, "wb") as file:
        file.setparams((1, 2, SAMPLE_RATE, 0, "NONE", ""))
        file.writeframes((8000 * np.sin(phase)).astype("<i2").tobytes())
    return Request(audio=("clip.wav", buffer.getvalue()), audio_s=seconds, output_len=0)


def audio(factory: RequestFactory) -> list[Request]:
    """Cycle through the user's WAV files, or generate tones if the workload names none."""
    path, count = factory.workload.path, cast(int, factory.count)
    if path is None:
        seconds = cast(float, factory.workload.audio_s)
        check_total_tokens(int(count * seconds * SAMPLE_RATE) // SAMPLES_PER_TOKEN)
        return [tones(factory.content_rng, seconds) for _ in range(count)]
    files = wav_files(path)[:count]
    if not files:
        raise BadInput(f"{path} has no .wav file")
    check_total_tokens(sum(map(checked_size, files)) * count // len(files) // FILE_BYTES_PER_TOKEN)
    return [replace(clip) for clip in islice(cycle(map(_clip, files)), count)]


def wav_files(path: Path) -> list[Path]:
    """Return the file itself, or the WAV files of a folder, without hidden ones such as `._clip.wav`."""
    return sorted(path.glob("[!.]*.[wW][aA][vV]")) if path.is_dir() else [path]


def _clip(file: Path) -> Request:
    try:
        with wave.open(str(file)) as sound:
            seconds = sound.getnframes() / sound.getframerate()
        return Request(audio=("clip.wav", file.read_bytes()), audio_s=seconds, output_len=0)
    except (wave.Error, EOFError, OSError, ZeroDivisionError) as error:
        raise BadInput(f"{file} is not a PCM WAV file: {error}") from None
