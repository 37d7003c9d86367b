"""From an audio file to Whisper's input: windows of log-mel spectrogram. Needs the `audio` extra."""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
from scipy.signal import resample_poly

from paceline.frontend.params import RequestError

MAX_SAMPLE_RATE = 384_000
FULL_LENGTH_RATE = 48_000  # above it the limit on length shrinks, since a tiny file can unpack to gigabytes
SEARCH_SECONDS = 5  # a window is cut within this of its end
QUIET_SECONDS = 0.2  # longer than the silence inside a word


def read_sound(data: bytes, rate: int, max_seconds: int) -> np.ndarray:
    """One channel at `rate` samples a second."""
    # Read from memory, a damaged file would raise inside the library's callbacks, which print tracebacks.
    with TemporaryDirectory(prefix="paceline-") as folder:
        (path := Path(folder, "upload")).write_bytes(data)
        sound, own_rate = _decode(path, max_seconds)
    return resample_poly(sound, rate, own_rate)


def _decode(path: Path, max_seconds: int) -> tuple[np.ndarray, int]:
    blocks: list[np.ndarray] = []
    try:
        with soundfile.SoundFile(path) as file:
            if file.samplerate > MAX_SAMPLE_RATE:
                raise RequestError(f"The audio's sample rate may be at most {MAX_SAMPLE_RATE}.", "file")
            # Counted while decoding, as a header need not be true.
            left = most = max_seconds * min(file.samplerate, FULL_LENGTH_RATE)
            while len(block := file.read(2**16, "float32", always_2d=True)):
                if (left := left - len(block)) < 0:
                    limit = f"{most / file.samplerate:g} s at {file.samplerate} Hz"
                    raise RequestError(f"The audio is longer than the limit of {limit}.", "file")
                if not (np.abs(block) <= 2**15).all():
                    raise RequestError("The audio holds samples that are far out of range.", "file")
                blocks.append(block.mean(1))
    except soundfile.LibsndfileError as error:
        cause = f"file cannot be read as WAV, FLAC, Ogg or MP3 audio: {error.error_string}"
        raise RequestError(cause, "file") from None
    if not blocks:
        raise RequestError("The audio is empty.", "file")
    return np.concatenate(blocks), file.samplerate


@dataclass(frozen=True)
class Spectrogram:
    """The fields are those of preprocessor_config.json."""

    sampling_rate: int = 16_000
    chunk_length: int = 30  # seconds in a window
    feature_size: int = 80
    n_fft: int = 400
    hop_length: int = 160

    def windows(self, sound: np.ndarray) -> list[tuple[int, int]]:
        """Where each window starts and ends. Cuts fall at quiet points, so as to split no word."""
        size, quiet = self.chunk_length * self.sampling_rate, int(QUIET_SECONDS * self.sampling_rate)
        search, cuts = min(SEARCH_SECONDS * self.sampling_rate, size // 2), [0]
        while len(sound) - cuts[-1] > size:
            # Whisper invents words for a last window that holds next to nothing.
            start = min(cuts[-1] + size, len(sound) - search // 2) - search
            energy = np.cumsum(np.square(sound[start : start + search], dtype=np.float64))
            cuts.append(start + int(np.argmin(energy[quiet:] - energy[:-quiet])) + quiet // 2)
        return list(pairwise([*cuts, len(sound)]))

    def __call__(self, window: np.ndarray) -> np.ndarray:
        padded = np.pad(window, (0, self.chunk_length * self.sampling_rate - len(window)))
        centred = np.pad(padded, self.n_fft // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, self.n_fft)[:: self.hop_length][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.n_fft + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters() @ power.T, 1e-10))
        return (np.maximum(levels, levels.max() - 8) + 4) / 4

    def _filters(self) -> np.ndarray:
        """Triangles of equal area up to 8 kHz, on Slaney's scale: linear to 1 kHz, then logarithmic."""
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / step, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
        hertz = np.fft.rfftfreq(self.n_fft, 1 / self.sampling_rate)
        corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
        return np.stack([np.interp(hertz, own, [0, 2 / (own[2] - own[0]), 0]) for own in corners])
