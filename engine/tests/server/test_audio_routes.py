"""Decoding audio, and the audio routes on a scripted engine."""

import io
import json
import sys

import numpy as np
import openai
import pytest
from http_client import Server
from scripted import EOS, ScriptedEngine, abort_after, threaded_server, write_tokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.multimodal.spectrogram import Spectrogram
from paceline.frontend.multimodal.timestamps import TimestampRules
from paceline.frontend.settings import FrontendConfig

soundfile = pytest.importorskip("soundfile")
sound = pytest.importorskip("paceline.frontend.multimodal.audio")

NAMES = ["start", "en", "es", "translate", "transcribe", "previous", "untimed", *map(str, range(101))]
START, EN, ES, TRANSLATE, TRANSCRIBE, PREVIOUS, UNTIMED, ZERO = range(267, 275)
GENERATION = {
    "decoder_start_token_id": START,
    "lang_to_id": {"<|en|>": EN, "<|es|>": ES},
    "task_to_id": {"translate": TRANSLATE, "transcribe": TRANSCRIBE},
    "prev_sot_token_id": PREVIOUS,
    "no_timestamps_token_id": UNTIMED,
    "suppress_tokens": [9, 10],
    "begin_suppress_tokens": [EOS],
}


def tone(seconds, rate=16_000):
    return np.sin(2 * np.pi * 440 * np.arange(int(seconds * rate)) / rate) / 2


def file_of(samples, rate=16_000, format="WAV", **options):
    soundfile.write(buffer := io.BytesIO(), samples, rate, format=format, **options)
    return buffer.getvalue()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rate", "format"), [(8000, "WAV"), (44_100, "FLAC"), (48_000, "OGG"), (22_050, "MP3")]
)
def test_any_rate_and_channels_become_the_same_sound(rate, format):
    stereo = np.stack([tone(1, rate) * 1.5, tone(1, rate) / 2], 1)
    read = sound.read_sound(file_of(stereo, rate, format), 16_000, 2)
    assert read[2000:14_000] == pytest.approx(tone(1)[2000:14_000], abs=0.03)
    assert len(read) == 16_000


@pytest.mark.slow
@pytest.mark.parametrize("bands", [80, 128])
def test_the_spectrogram_is_transformers(bands):
    from transformers import WhisperFeatureExtractor

    samples = np.float32(tone(3) + np.random.default_rng(0).normal(0, 0.01, 48_000))
    wanted = WhisperFeatureExtractor(bands)(samples, sampling_rate=16_000)["input_features"][0]
    np.testing.assert_allclose(Spectrogram(feature_size=bands)(samples), wanted, atol=2e-4)


@pytest.mark.slow
def test_timestamps_follow_transformers_rules():
    import torch
    import transformers

    config = transformers.GenerationConfig(
        eos_token_id=20, no_timestamps_token_id=24, max_initial_timestamp_index=3
    )
    theirs, ours = transformers.WhisperTimeStampLogitsProcessor(config, 1), TimestampRules(20, 25, 4)
    torch.manual_seed(0)
    for _ in range(20):
        output = []
        for logits in torch.randn(20, 40) * 3:
            wanted = theirs(torch.tensor([[21, *output]]), logits[None])[0]
            assert torch.equal(ours([21], output, logits), wanted)
            output.append(int(wanted.argmax()))


def test_long_sound_is_cut_in_its_pauses():
    samples = tone(70)
    for pause in (27, 54):
        samples[pause * 16_000 : pause * 16_000 + 3200] = 0
    samples[26 * 16_000 : 26 * 16_000 + 800] = 0  # as inside a word
    starts, ends = np.transpose(Spectrogram().windows(samples)) / 16_000
    assert [*starts, *ends] == pytest.approx([0, 27.1, 54.1, 27.1, 54.1, 70], abs=0.01)
    assert Spectrogram().windows(tone(30)) == [(0, 480_000)]
    assert all(2 < (end - start) / 16_000 <= 30 for start, end in Spectrogram().windows(tone(30.01)))


@pytest.fixture(scope="module")
def whisper_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    (folder / "config.json").write_text(json.dumps({"model_type": "whisper"}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"chunk_length": 2}))
    return folder


@pytest.fixture(scope="module")
def listening(whisper_folder):
    tokenizer = write_tokenizer(whisper_folder, generation=GENERATION, special=[f"<|{n}|>" for n in NAMES])
    loop = ScriptedEngine(32, media="audio", max_media_length=100)
    with threaded_server(
        loop, whisper_folder, max_audio_seconds=5, max_body_bytes=10**6, server_dev_mode=True
    ) as url:
        yield Server(url, loop, tokenizer)


def transcribe(server, data=None, **fields):
    file = file_of(tone(1)) if data is None else data
    return server.client.audio.transcriptions.create(model="tiny", file=file, **fields)


def script(server, *windows):
    """Have the model detect Spanish, and write for each window its list of texts and timestamp numbers."""

    def tokens(request):
        if request.prompt == [START]:
            return [ES]
        said = windows[[each for each in server.loop.added if len(each.prompt) > 1].index(request)]
        encode = lambda text: server.tokenizer.encode(text, add_special_tokens=False).ids  # noqa: E731
        return [id for each in said for id in (encode(each) if isinstance(each, str) else [ZERO + each])] + [
            EOS
        ]

    server.loop.reset()
    server.loop.script = tokens


@pytest.mark.parametrize(("num_tokens", "fields"), [(0, {}), (2, {"language": "es"})])
def test_an_aborted_transcription_is_a_503_and_no_shorter_text(listening, num_tokens, fields):
    script(listening, [" hola", 5])
    with pytest.raises(openai.InternalServerError, match=r"503.*aborted"):
        abort_after(listening, num_tokens, lambda: transcribe(listening, **fields))


def test_the_decoders_prompt(listening):
    script(listening, [" hola", 5])
    reply = transcribe(listening)
    assert (reply.text, reply.usage.seconds) == ("hola", 1)
    detection, request = listening.loop.added
    assert (sorted(detection.logits_processors.allowed_token_ids), detection.media) == (
        [EN, ES],
        request.media,
    )
    assert (request.prompt, request.sampling.temperature) == ([START, ES, TRANSCRIBE, UNTIMED], 0)
    assert (list(request.logits_processors.logit_bias), request.logits_processors.banned_first) == (
        [9, 10],
        [EOS],
    )

    script(listening, [" hello"])
    options = dict(
        prompt="x" * 99 + "y", temperature=0.5, response_format="text", extra_body={"language": "en"}
    )
    assert (
        listening.client.audio.translations.create(model="tiny", file=file_of(tone(1)), **options)
        == "hello\n"
    )
    (request,) = listening.loop.added
    context = listening.tokenizer.encode("x" * 14 + "y", add_special_tokens=False).ids
    assert request.prompt == [PREVIOUS, *context, START, EN, TRANSLATE, UNTIMED]
    assert request.sampling.temperature == 0.5


def test_windows_stream_in_order_and_keep_their_times(listening):
    samples = tone(3)
    samples[16_000:19_200] = 0
    data, said = file_of(samples), ([" a long one.", 20, 25, " Ž", 99], [" End"])  # the second ends first
    script(listening, *said)
    *deltas, done = transcribe(listening, data, stream=True)
    assert "".join(each.delta for each in deltas) == done.text == "a long one. Ž End"
    assert "".join(each.choices[0]["delta"]["content"] for each in [*deltas, done]) == done.text
    script(listening, *said)
    reply = transcribe(listening, data, response_format="verbose_json", timestamp_granularities=["segment"])
    assert (reply.language, reply.duration, reply.text) == ("es", 3, done.text)
    times = [(each.start, each.end, each.text) for each in reply.segments]
    assert times == [(0, 0.4, " a long one."), (0.5, 1.1, " Ž"), (1.1, 3, " End")]
    assert reply.segments[2].avg_logprob == pytest.approx(-np.mean(reply.segments[2].tokens) / 512)
    script(listening, *said)
    assert transcribe(listening, data, response_format="srt").endswith(
        "3\n00:00:01,100 --> 00:00:03,000\nEnd\n\n"
    )
    script(listening, [" R&D <b>"])
    assert transcribe(listening, response_format="vtt") == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:01.000\nR&amp;D &lt;b&gt;\n\n"
    )


def test_refusals(listening):
    for data, fields, cause in [
        (b"not sound", {}, "cannot be read as WAV"),
        (b"", {}, "required field `file`"),
        (file_of(tone(0)), {}, "is empty"),
        (file_of(tone(5.1)), {}, "limit of 5 s"),
        (file_of(tone(2.6, 96_000), 96_000), {}, "limit of 2.5 s at 96000 Hz"),
        (file_of(tone(0.1), 10**6), {}, "sample rate"),
        (file_of(tone(0.1) * np.nan, subtype="FLOAT"), {}, "out of range"),
        (None, {"language": "elvish"}, "one of en, es"),
        (None, {"prompt": "<|es|>"}, "no special token"),
        (None, {"temperature": -1}, "temperature must be"),
        (None, {"timestamp_granularities": ["word"]}, "times of words are not supported"),
        (None, {"timestamp_granularities": ["word", "segment"]}, "may hold only segment"),
        (None, {"include": ["logprobs"]}, "include is not supported"),
        (None, {"stream": True, "response_format": "srt"}, "cannot be streamed"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            transcribe(listening, data, **fields)
    with pytest.raises(openai.BadRequestError, match="It can transcribe audio"):
        listening.complete()
    with pytest.raises(openai.APIStatusError, match="larger than the limit"):
        transcribe(listening, bytes(10**6))
    path, form = "/v1/audio/transcriptions", {"content-type": "multipart/form-data; boundary=x"}
    for body, headers, cause in [
        (b"{}", {}, "takes an upload"),
        (b"--x\r\n\r\ncut", form, "cut short"),
        (b"--x\r\n\r\na\r\n" * 64 + b"--x--", form, "no name"),
        (b"--x\r\n\r\na\r\n" * 65 + b"--x--", form, "more than 64 fields"),
    ]:
        assert cause in listening.fetch(path, body, headers)[1]["error"]["message"]


def test_a_missing_extra_is_named(listening, whisper_folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "soundfile", None)
    for name in ("audio", "whisper"):
        monkeypatch.delitem(sys.modules, f"paceline.frontend.multimodal.{name}")
    with pytest.raises(ConfigError, match=r"pip install 'paceline\[audio\]'"):
        Assets(EngineConfig(model=str(whisper_folder)), FrontendConfig())
