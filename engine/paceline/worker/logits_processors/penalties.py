"""Repetition, frequency and presence penalties, computed from the device's own tokens."""

import numpy as np
import torch
from torch import Tensor

from paceline.layers.batch import upload
from paceline.messages import LogitsProcessors
from paceline.step import Admission
from paceline.worker.slots import DeviceRows
from paceline_kernels.slots import LENGTH

_NO_PENALTIES = (1.0, 0.0, 0.0)
# Counting takes a vocabulary's worth of memory for each row.
_ROWS_AT_ONCE = 256


class Penalties:
    def __init__(self, rows: DeviceRows) -> None:
        self._rows = rows
        self._strengths = np.zeros((len(rows.state), 3), np.float32)
        self._prompt_lengths = np.zeros(len(rows.state), np.int64)

    def admit(self, admission: Admission, logits_processors: LogitsProcessors) -> None:
        self._strengths[admission.row] = (
            logits_processors.repetition_penalty,
            logits_processors.frequency_penalty,
            logits_processors.presence_penalty,
        )
        self._prompt_lengths[admission.row] = len(admission.request.prompt)

    def apply(
        self, logits: Tensor, places: np.ndarray, rows: np.ndarray, lengths: np.ndarray, depths: np.ndarray
    ) -> None:
        """Penalise `logits[places]`, which belong to `rows`. `lengths` are upper bounds, drafts included."""
        penalised = (self._strengths[rows] != _NO_PENALTIES).any(1).nonzero()[0]
        for first in range(0, len(penalised), _ROWS_AT_ONCE):
            part = penalised[first : first + _ROWS_AT_ONCE]
            self._penalise(logits, places[part], rows[part], depths[part], int(lengths[part].max()))

    def _penalise(
        self, logits: Tensor, host_places: np.ndarray, host_rows: np.ndarray, depths: np.ndarray, longest: int
    ) -> None:
        indices = np.stack([host_places, host_rows, self._prompt_lengths[host_rows], depths])
        places, rows, prompt_lengths, drafts = upload(indices, logits)[:, :, None]
        repetition, frequency, presence = upload(self._strengths[host_rows], logits).T[:, :, None]
        positions = torch.arange(longest, device=logits.device)
        known = positions < self._rows.state[rows, LENGTH] + drafts
        # Padding repeats the row's first token. Every copy of a token then writes the same value.
        tokens = self._rows.tokens[rows, positions * known].long()
        generated = (known & (positions >= prompt_lengths)).int()
        counts = (
            generated.new_zeros(len(rows), logits.shape[1])
            .scatter_add_(1, tokens, generated)
            .gather(1, tokens)
        )
        scores = logits[places, tokens].float()
        scores = torch.where(scores > 0, scores / repetition, scores * repetition)
        scores -= frequency * counts + presence * (counts > 0)
        most = torch.finfo(logits.dtype).max
        logits[places, tokens] = scores.clamp_(-most, most).to(logits.dtype)
