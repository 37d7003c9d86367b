"""Whisper's side of a transcription: its windows, its decoder's prompt, and the times in its output."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import msgspec

from paceline.config import ConfigError
from paceline.frontend.multimodal.audio import Spectrogram, read_sound
from paceline.frontend.multimodal.media import as_media
from paceline.frontend.multimodal.timestamps import TimestampRules
from paceline.frontend.params import RequestError
from paceline.frontend.tokenizer import Tokenizer
from paceline.messages import EngineInfo, Media
from paceline.weights.files import read_json

SECONDS_A_TIMESTAMP = 0.02


@dataclass(frozen=True)
class Window:
    start: float  # in seconds
    end: float
    media: Media


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    places: list[int]  # of its text's tokens, in a window's output


class _Tokens(msgspec.Struct):
    """From generation_config.json."""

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


class Speech:
    def __init__(self, folder: Path, tokenizer: Tokenizer, generation: dict[str, Any]) -> None:
        try:
            self._spectrogram = msgspec.convert(read_json(folder / "preprocessor_config.json"), Spectrogram)
            self.tokens = tokens = msgspec.convert(generation, _Tokens)
        except msgspec.ValidationError as error:
            raise ConfigError(f"{folder} has a bad preprocessor or generation config: {error}") from None
        if tokens.is_multilingual and not (tokens.lang_to_id and tokens.task_to_id):
            raise ConfigError(f"{folder / 'generation_config.json'} needs lang_to_id and task_to_id")
        self._tokenizer = tokenizer
        self._first_timestamp = tokens.no_timestamps_token_id + 1
        tokenizer.special_ids |= frozenset(range(self._first_timestamp, tokenizer.size))  # they are no text
        eos, latest = tokens.eos_token_id, tokens.max_initial_timestamp_index
        self.timestamp_rules = TimestampRules(
            text_end=eos if isinstance(eos, int) else min(eos, default=0),
            first=self._first_timestamp,
            first_choices=tokenizer.size if latest is None else latest + 1,
        )
        self.languages = {name.strip("<|>"): id for name, id in tokens.lang_to_id.items()}

    def windows(self, data: bytes, info: EngineInfo, max_seconds: int) -> list[Window]:
        spectrogram, rate = self._spectrogram, self._spectrogram.sampling_rate
        sound = read_sound(data, rate, max_seconds)
        return [
            Window(start / rate, end / rate, as_media(spectrogram(sound[start:end]), info.max_media_length))
            for start, end in spectrogram.windows(sound)
        ]

    def context(self, text: str, info: EngineInfo) -> list[int]:
        """The tokens that show `text` as what was said before. They take at most half of the context."""
        if not text.strip():
            return []
        room = info.max_model_len // 2 - 1
        token_ids, _ = self._tokenizer.encode_end(" " + text.strip(), False, room, "last")
        if self.tokens.prev_sot_token_id is None or self._tokenizer.special_ids.intersection(token_ids):
            raise RequestError("prompt needs a model that takes one, and no special token in it.", "prompt")
        return [self.tokens.prev_sot_token_id, *token_ids[-room:]]

    def prompt(self, language: str, task: str, timed: bool) -> list[int]:
        tokens, chosen = self.tokens, []
        if tokens.is_multilingual:
            if language not in self.languages:
                known = ", ".join(sorted(self.languages))
                raise RequestError(f"language must be one of {known}, not {language[:50]!r}.", "language")
            chosen = [self.languages[language], tokens.task_to_id[task]]
        elif (language, task) != ("en", "transcribe"):
            raise RequestError("This model only transcribes English.", "language")
        return [tokens.decoder_start_token_id, *chosen, *([] if timed else [tokens.no_timestamps_token_id])]

    def segments(self, window: Window, token_ids: list[int]) -> list[Segment]:
        """The text between timestamps. Times never run backwards, nor past the window."""
        segments: list[Segment] = []
        now, open_places = window.start, list[int]()
        for timed, run in groupby(enumerate(token_ids), lambda pair: pair[1] >= self._first_timestamp):
            if not timed:
                open_places = [place for place, id in run if id not in self._tokenizer.special_ids]
                continue
            for _, id in run:
                told = window.start + (id - self._first_timestamp) * SECONDS_A_TIMESTAMP
                before, now = now, min(max(told, now), window.end)
                segments += [Segment(before, now, open_places)] if open_places else []
                open_places = []
        return [*segments, Segment(now, window.end, open_places)] if open_places else segments
