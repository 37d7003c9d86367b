"""`/v1/audio/transcriptions` and `/v1/audio/translations`. Each window of a recording is one sequence."""

import html
import zlib
from math import ceil
from statistics import fmean
from time import time
from typing import TYPE_CHECKING, Literal

from paceline.frontend.input_processor import MAX_BIAS
from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import LEAST_LOGPROB
from paceline.frontend.params import INT64, RequestError, SamplingParams, as_strings, check_number
from paceline.server.openai.reply import DONE, Reply, StreamableReply, event
from paceline.server.openai.schemas import Body, Json, Refused
from paceline.server.service import Service

if TYPE_CHECKING:
    from paceline.frontend.multimodal.whisper import Window

_SAMPLING = ("top_p", "top_k", "min_p", "seed", "frequency_penalty", "presence_penalty", "repetition_penalty")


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
    return Transcript(service, body, request_id, "transcribe").first_reply()


def translate(service: Service, body: AudioRequest, request_id: str) -> Reply:
    return Transcript(service, body, request_id, "translate").first_reply()


class Transcript(StreamableReply):
    def __init__(self, service: Service, body: AudioRequest, request_id: str, task: str) -> None:
        self.input_processor, self._body, self._task = service.input_processor, body, task
        assert self.input_processor.assets.speech
        self.speech = speech = self.input_processor.assets.speech
        self.streaming = body.stream
        self._timed = body.response_format not in ("json", "text")
        body.refuse_unsupported()
        if set(as_strings(body.timestamp_granularities)) - {"segment"}:
            cause = "timestamp_granularities may hold only segment: times of words are not supported."
            raise RequestError(cause, "timestamp_granularities")
        if self.streaming and self._timed:
            raise RequestError(f"response_format {body.response_format} cannot be streamed.", "stream")
        if body.max_completion_tokens is not None:
            check_number("max_completion_tokens", body.max_completion_tokens, True, 1, INT64)
        self._params = SamplingParams(
            max_tokens=body.max_completion_tokens or self.input_processor.info.max_model_len,
            temperature=body.temperature,
            logit_bias=dict.fromkeys(speech.tokens.suppress_tokens or (), -MAX_BIAS),
            logits_processors=[speech.timestamp_rules] if self._timed else None,
            logprobs=0 if body.response_format == "verbose_json" else None,
            **{name: value for name in _SAMPLING if (value := getattr(body, name)) is not None},
        )
        self._context = speech.context(body.prompt, self.input_processor.info)
        self.language = body.language or (None if speech.tokens.is_multilingual else "en")
        if self.language:  # a bad one is refused before the audio is decoded
            speech.prompt(self.language, task, self._timed)
        self.windows: list[Window] = speech.windows(
            body.file, self.input_processor.info, service.config.max_audio_seconds
        )
        kind = "transcription" if task == "transcribe" else "translation"
        self._head = {"id": f"{kind}-{request_id}", "object": f"{kind}.chunk", "created": int(time())}
        self._head["model"] = service.names[0]
        self._window = self._sent = 0  # how far the stream has come
        self._begun = False

    def first_reply(self) -> Reply:
        return self.spoken_in(self.language) if self.language else Detection(self)

    def spoken_in(self, language: str) -> "Transcript":
        self.language = language
        prompt = self._context + self.speech.prompt(language, self._task, self._timed)
        banned = self.speech.tokens.begin_suppress_tokens or []
        self.sequences = [
            self.input_processor.admit(
                [prompt], self._params, audio=window.media, banned_first=banned, clip_output=True
            )[0]
            for window in self.windows
        ]
        return self

    def whole(self) -> Json | str:
        form, text, seconds = self._body.response_format, self._text(), self.windows[-1].end
        if form in ("srt", "vtt"):
            return _subtitles(self._segments(), form)
        body: Json = {"text": text, "usage": {"type": "duration", "seconds": ceil(seconds)}}
        if form == "verbose_json":
            body |= {"task": self._task, "language": self.language, "duration": seconds}
            body["segments"] = self._segments()
        return text + "\n" if form == "text" else body

    def events(self, sequence: Sequence) -> bytes:
        """Windows run side by side, and each one's text waits for those before it."""
        text = ""
        for current in self.sequences[self._window :]:
            text, self._sent = text + "".join(current.texts[self._sent :]), len(current.texts)
            if not current.finish_reason:
                break
            self._window, self._sent = self._window + 1, 0
        text = text if self._begun else text.lstrip()
        self._begun |= bool(text)
        return self._event(text, None, type="transcript.text.delta", delta=text) if text else b""

    def last_events(self) -> bytes:
        reason = "length" if any(each.finish_reason == "length" for each in self.sequences) else "stop"
        return self._event("", reason, type="transcript.text.done", text=self._text()) + DONE

    def _event(self, content: str, finish_reason: str | None, /, **fields: str) -> bytes:
        """OpenAI's clients read `fields`, and vLLM's read the choice."""
        choice = {"delta": {"content": content}, "finish_reason": finish_reason}
        return event(self._head | fields | {"choices": [choice]})

    def _text(self) -> str:
        return "".join(sequence.text for sequence in self.sequences).lstrip()

    def _segments(self) -> list[Json]:
        entries: list[Json] = []
        for window, sequence in zip(self.windows, self.sequences, strict=True):
            for segment in self.speech.segments(window, sequence.token_ids):
                token_ids = [sequence.token_ids[place] for place in segment.places]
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
                        max(scores[at].logprob, LEAST_LOGPROB) for at in segment.places
                    )
                entries.append(entry)
        return entries


class Detection(Reply):
    """Asks for the language of the first window, whose encoding the transcript then finds in the cache."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript, speech = transcript, transcript.speech
        self._names = {id: name for name, id in speech.languages.items()}
        params = SamplingParams(max_tokens=1, temperature=0, allowed_token_ids=list(self._names))
        prompt = [speech.tokens.decoder_start_token_id]
        self.sequences = transcript.input_processor.admit([prompt], params, audio=transcript.windows[0].media)

    def whole(self) -> Reply:
        return self._transcript.spoken_in(self._names[self.sequences[0].token_ids[0]])


def _subtitles(segments: list[Json], form: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(seconds * 1000), 1000)
        mark = "," if form == "srt" else "."
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"

    def line(text: str) -> str:
        return " ".join((html.escape(text, quote=False) if form == "vtt" else text).split())

    cues = [
        f"{number}\n{clock(each['start'])} --> {clock(each['end'])}\n{line(each['text'])}\n\n"
        for number, each in enumerate(segments, 1)
    ]
    return ("WEBVTT\n\n" if form == "vtt" else "") + "".join(cues)
