"""Whisper's input and output processing: audio windows, the decoder's prompt, and timed segments."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from paceline.config import ConfigError
from paceline.frontend.multimodal.audio import read_sound
from paceline.frontend.multimodal.media import as_media
from paceline.frontend.multimodal.spectrogram import Spectrogram
from paceline.frontend.multimodal.timestamps import TimestampRules
from paceline.frontend.params import RequestError
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import EngineInfo, Media
from paceline.weights.files import read_json

SECONDS_PER_TIMESTAMP = 0.02


@dataclass(frozen=True)
class Window:
    """A stretch of a recording that the encoder takes at once. Times are in seconds."""

    start: float
    end: float
    media: Media


@dataclass(frozen=True)
class Segment:
    """The text between two timestamps. Times are in seconds from the start of the recording."""

    start: float
    end: float
    token_indices: list[int]  # of its text's tokens, in a window's output


class _GenerationConfig(msgspec.Struct):
    decoder_start_token_id: int
    no_timestamps_token_id: int
    eos_token_id: int | list[int]
    max_initial_timestamp_index: int | None = None
    prev_sot_token_id: int | None = None
    is_multilingual: bool = True
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None


class WhisperProcessor:
    def __init__(self, folder: Path, tokenizer: Tokenizer, generation_config: dict[str, Any]) -> None:
        try:
            self._spectrogram = msgspec.convert(read_json(folder / "preprocessor_config.json"), Spectrogram)
            self.config = config = msgspec.convert(generation_config, _GenerationConfig)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{folder} has a bad preprocessor or generation config: {error}") from None
        if config.is_multilingual and not (config.lang_to_id and config.task_to_id):
            raise ConfigError(f"{folder / 'generation_config.json'} needs lang_to_id and task_to_id")
        self._tokenizer = tokenizer
        self._timestamp_begin = config.no_timestamps_token_id + 1
        tokenizer.special_ids |= frozenset(range(self._timestamp_begin, tokenizer.size))  # they are not text
        eos, latest_start = config.eos_token_id, config.max_initial_timestamp_index
        self.timestamp_rules = TimestampRules(
            text_end=eos if isinstance(eos, int) else min(eos, default=0),
            timestamp_begin=self._timestamp_begin,
            num_initial_timestamps=tokenizer.size if latest_start is None else latest_start + 1,
        )
        self.language_ids = {name.strip("<|>"): id for name, id in config.lang_to_id.items()}

    def windows(self, file: bytes, info: EngineInfo, max_seconds: int) -> list[Window]:
        """Decode an audio file, and cut it into the encoder's inputs."""
        spectrogram, rate = self._spectrogram, self._spectrogram.sampling_rate
        samples = read_sound(file, rate, max_seconds)
        return [
            Window(start / rate, end / rate, as_media(spectrogram(samples[start:end]), info.max_media_length))
            for start, end in spectrogram.windows(samples)
        ]

    def previous_text_ids(self, text: str, info: EngineInfo) -> list[int]:
        """Return the tokens that present `text` as what was said before, in at most half the context."""
        if not text.strip():
            return []
        room = info.max_model_len // 2 - 1
        token_ids, _ = self._tokenizer.encode_bounded(
            " " + text.strip(), add_special_tokens=False, max_tokens=room, keep="last"
        )
        if self.config.prev_sot_token_id is None or self._tokenizer.special_ids.intersection(token_ids):
            raise RequestError("prompt needs a model that takes one, and no special token in it.", "prompt")
        return [self.config.prev_sot_token_id, *token_ids[-room:]]

    def decoder_prompt(self, language: str, task: str, with_timestamps: bool) -> list[int]:
        config = self.config
        token_ids = [config.decoder_start_token_id]
        if config.is_multilingual:
            if language not in self.language_ids:
                known = ", ".join(sorted(self.language_ids))
                raise RequestError(f"language must be one of {known}, not {language[:50]!r}.", "language")
            token_ids += [self.language_ids[language], config.task_to_id[task]]
        elif (language, task) != ("en", "transcribe"):
            raise RequestError("This model only transcribes English.", "language")
        return token_ids if with_timestamps else [*token_ids, config.no_timestamps_token_id]

    def segments(self, window: Window, token_ids: list[int]) -> list[Segment]:
        """Split a window's output at its timestamps. Times never run backwards, nor past the window."""
        segments: list[Segment] = []
        start, text_indices = window.start, list[int]()
        for index, id in enumerate(token_ids):
            if id >= self._timestamp_begin:
                stamped = window.start + (id - self._timestamp_begin) * SECONDS_PER_TIMESTAMP
                end = min(max(stamped, start), window.end)
                if text_indices:
                    segments.append(Segment(start, end, text_indices))
                start, text_indices = end, []
            elif id not in self._tokenizer.special_ids:
                text_indices.append(index)
        if text_indices:
            segments.append(Segment(start, window.end, text_indices))
        return segments
