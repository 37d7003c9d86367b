"""`/v1/audio/transcriptions` and `/v1/audio/translations`. Each window of a recording is one sequence."""

import html
import zlib
from math import ceil
from statistics import fmean
from time import time
from typing import TYPE_CHECKING, Literal

from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import LEAST_LOGPROB
from paceline.frontend.params import (
    INT64,
    MAX_LOGIT_BIAS,
    RequestError,
    SamplingParams,
    as_strings,
    check_number,
)
from paceline.server.openai.reply import DONE, Reply, StreamableReply, event
from paceline.server.openai.schemas import Body, Json, Refused
from paceline.server.service import Service

if TYPE_CHECKING:
    from paceline.frontend.multimodal.whisper import Window

_SAMPLING_FIELDS = (
    "top_p",
    "top_k",
    "min_p",
    "seed",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


class AudioRequest(Body, kw_only=True):
    file: bytes
    language: str | None = None
    prompt: str = ""
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: str | list[str] | None = None
    stream: bool = False
    max_completion_tokens: int | None = None  # for each window
    temperature: float = 0.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    n: Literal[1] = 1
    to_language: Literal["en"] | None = None
    use_beam_search: Literal["false", "False"] | None = None
    hotwords: Refused = None
    include: Refused = None
    vllm_xargs: Refused = None


def transcribe(service: Service, body: AudioRequest, request_id: str) -> Reply:
    if body.to_language:
        raise RequestError("to_language is for /v1/audio/translations.", "to_language")
    return TranscriptionReply(service, body, request_id, "transcribe").first_reply()


def translate(service: Service, body: AudioRequest, request_id: str) -> Reply:
    return TranscriptionReply(service, body, request_id, "translate").first_reply()


class TranscriptionReply(StreamableReply):
    def __init__(self, service: Service, body: AudioRequest, request_id: str, task: str) -> None:
        self.input_processor, self._body, self._task = service.input_processor, body, task
        assert self.input_processor.assets.whisper
        self.whisper = whisper = self.input_processor.assets.whisper
        self.streaming = body.stream
        self._with_timestamps = body.response_format not in ("json", "text")
        body.refuse_unsupported()
        if set(as_strings(body.timestamp_granularities)) - {"segment"}:
            cause = "timestamp_granularities may hold only segment: times of words are not supported."
            raise RequestError(cause, "timestamp_granularities")
        if self.streaming and self._with_timestamps:
            raise RequestError(f"response_format {body.response_format} cannot be streamed.", "stream")
        if body.max_completion_tokens is not None:
            check_number("max_completion_tokens", body.max_completion_tokens, True, 1, INT64)
        self._params = SamplingParams(
            max_tokens=body.max_completion_tokens or self.input_processor.info.max_model_len,
            temperature=body.temperature,
            logit_bias=dict.fromkeys(whisper.config.suppress_tokens or (), -MAX_LOGIT_BIAS),
            logits_processors=[whisper.timestamp_rules] if self._with_timestamps else None,
            logprobs=0 if body.response_format == "verbose_json" else None,
            **{name: value for name in _SAMPLING_FIELDS if (value := getattr(body, name)) is not None},
        )
        self._previous_text_ids = whisper.previous_text_ids(body.prompt, self.input_processor.info)
        self.language = body.language or (None if whisper.config.is_multilingual else "en")
        if self.language:  # a bad one is refused before the audio is decoded
            whisper.decoder_prompt(self.language, task, self._with_timestamps)
        self.windows: list[Window] = whisper.windows(
            body.file, self.input_processor.info, service.config.max_audio_seconds
        )
        kind = "transcription" if task == "transcribe" else "translation"
        self._head = {"id": f"{kind}-{request_id}", "object": f"{kind}.chunk", "created": int(time())}
        self._head["model"] = service.names[0]
        # The stream has sent every window before this one, and this many of its tokens.
        self._stream_window = self._stream_tokens = 0
        self._has_sent_text = False

    def first_reply(self) -> Reply:
        """Return this reply, or if the language is unknown the detection that leads to it."""
        return self.admit_windows(self.language) if self.language else LanguageDetection(self)

    def admit_windows(self, language: str) -> "TranscriptionReply":
        self.language = language
        prompt = self._previous_text_ids + self.whisper.decoder_prompt(
            language, self._task, self._with_timestamps
        )
        banned = self.whisper.config.begin_suppress_tokens or []
        self.sequences = [
            self.input_processor.admit(
                [prompt], self._params, audio=window.media, banned_first=banned, clip_output=True
            )[0]
            for window in self.windows
        ]
        return self

    def response_body(self) -> Json | str:
        self.require_whole()
        response_format, text, seconds = self._body.response_format, self._text(), self.windows[-1].end
        if response_format in ("srt", "vtt"):
            return _subtitles(self._segments(), response_format)
        body: Json = {"text": text, "usage": {"type": "duration", "seconds": ceil(seconds)}}
        if response_format == "verbose_json":
            body |= {"task": self._task, "language": self.language, "duration": seconds}
            body["segments"] = self._segments()
        return text + "\n" if response_format == "text" else body

    def events(self, sequence: Sequence) -> bytes:
        """Return the new text in order: windows run at once, so each one's waits for those before it."""
        text = ""
        for current in self.sequences[self._stream_window :]:
            text += "".join(current.texts[self._stream_tokens :])
            self._stream_tokens = len(current.texts)
            if not current.finish_reason:
                break
            self._stream_window, self._stream_tokens = self._stream_window + 1, 0
        text = text if self._has_sent_text else text.lstrip()
        self._has_sent_text |= bool(text)
        return self._event(text, None, type="transcript.text.delta", delta=text) if text else b""

    def last_events(self) -> bytes:
        self.require_whole()
        reason = "length" if any(each.finish_reason == "length" for each in self.sequences) else "stop"
        return self._event("", reason, type="transcript.text.done", text=self._text()) + DONE

    def _event(self, content: str, finish_reason: str | None, /, **fields: str) -> bytes:
        """Return an event in two shapes at once: OpenAI's clients read `fields`, and vLLM's the choice."""
        choice = {"delta": {"content": content}, "finish_reason": finish_reason}
        return event(self._head | fields | {"choices": [choice]})

    def _text(self) -> str:
        return "".join(sequence.text for sequence in self.sequences).lstrip()

    def _segments(self) -> list[Json]:
        entries: list[Json] = []
        for window, sequence in zip(self.windows, self.sequences, strict=True):
            for segment in self.whisper.segments(window, sequence.token_ids):
                token_ids = [sequence.token_ids[index] for index in segment.token_indices]
                text = self.input_processor.tokenizer.decode(token_ids)
                entry = {
                    "id": len(entries),
                    "seek": round(window.start * 100),
                    "start": round(segment.start, 3),
                    "end": round(segment.end, 3),
                    "text": text,
                    "tokens": token_ids,
                    "temperature": self._params.temperature,
                    "compression_ratio": len(text.encode()) / len(zlib.compress(text.encode())),
                }
                if scores := sequence.logprobs:
                    entry["avg_logprob"] = fmean(
                        max(scores[index].logprob, LEAST_LOGPROB) for index in segment.token_indices
                    )
                entries.append(entry)
        return entries


class LanguageDetection(Reply):
    """Generates one language token for the first window. The transcription reuses that window's encoding."""

    def __init__(self, transcript: TranscriptionReply) -> None:
        self._transcript, whisper = transcript, transcript.whisper
        self._languages = {id: name for name, id in whisper.language_ids.items()}
        params = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=list(self._languages))
        prompt = [whisper.config.decoder_start_token_id]
        self.sequences = transcript.input_processor.admit([prompt], params, audio=transcript.windows[0].media)

    def response_body(self) -> Reply:
        self.require_whole()
        return self._transcript.admit_windows(self._languages[self.sequences[0].token_ids[0]])


def _subtitles(segments: list[Json], response_format: str) -> str:
    """Return the segments as an SRT or WebVTT file."""

    def timestamp(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        mark = "," if response_format == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    def one_line(text: str) -> str:
        return " ".join((html.escape(text, quote=False) if response_format == "vtt" else text).split())

    cues = [
        f"{number}\n{timestamp(each['start'])} --> {timestamp(each['end'])}\n{one_line(each['text'])}\n\n"
        for number, each in enumerate(segments, 1)
    ]
    return ("WEBVTT\n\n" if response_format == "vtt" else "") + "".join(cues)
