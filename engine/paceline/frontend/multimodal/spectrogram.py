"""Whisper's feature extractor: cuts audio into windows, and makes each one's log-mel spectrogram."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

CUT_SEARCH_SECONDS = 5  # a window is cut within this of its greatest length
PAUSE_SECONDS = 0.2  # longer than the silence inside a word


@dataclass(frozen=True)
class Spectrogram:
    """The fields are those of preprocessor_config.json."""

    sampling_rate: int = 16_000
    chunk_length: int = 30  # seconds in a window
    feature_size: int = 80  # mel bands
    n_fft: int = 400
    hop_length: int = 160

    def windows(self, samples: np.ndarray) -> list[tuple[int, int]]:
        """Return the sample at which each window starts and ends. Cuts fall in pauses, to split no word."""
        window = self.chunk_length * self.sampling_rate
        pause = int(PAUSE_SECONDS * self.sampling_rate)
        search = min(CUT_SEARCH_SECONDS * self.sampling_rate, window // 2)
        cuts = [0]
        while len(samples) - cuts[-1] > window:
            # Stay clear of the end: Whisper invents words for a last window that holds next to nothing.
            start = min(cuts[-1] + window, len(samples) - search // 2) - search
            energy = np.cumsum(np.square(samples[start : start + search], dtype=np.float64))
            quietest = int(np.argmin(energy[pause:] - energy[:-pause]))
            cuts.append(start + quietest + pause // 2)
        return list(pairwise([*cuts, len(samples)]))

    def __call__(self, window: np.ndarray) -> np.ndarray:
        """Return a window's features, of shape (mel bands, frames)."""
        padded = np.pad(window, (0, self.chunk_length * self.sampling_rate - len(window)))
        centred = np.pad(padded, self.n_fft // 2, "reflect")
        frames = sliding_window_view(centred, self.n_fft)[:: self.hop_length][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.n_fft + 1)[:-1])) ** 2
        log_mel = np.log10(np.maximum(self._mel_filters() @ power.T, 1e-10))
        return (np.maximum(log_mel, log_mel.max() - 8) + 4) / 4

    def _mel_filters(self) -> np.ndarray:
        """Return equal-area triangles up to 8 kHz, on Slaney's scale: linear to 1 kHz, then logarithmic."""
        log_step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / log_step, self.feature_size + 2)
        edges_hz = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
        bins_hz = np.fft.rfftfreq(self.n_fft, 1 / self.sampling_rate)
        return np.stack(
            [
                np.interp(bins_hz, (low, peak, high), (0, 2 / (high - low), 0))
                for low, peak, high in sliding_window_view(edges_hz, 3)
            ]
        )
