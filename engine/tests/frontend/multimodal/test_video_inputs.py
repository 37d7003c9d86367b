"""What the chat route and the Python API make of videos, on a scripted engine."""

import json

import numpy as np
import openai
import pytest
import torch
from clips import VIDEO, encode, numbered_frames, video_part, video_url, write_processor
from http_client import Server
from pictures import data_url, file_of, noise, parts
from PIL import Image
from scripted import ScriptedEngine, threaded_server

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.arguments import process_prompt
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.multimodal import videos
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.settings import FrontendConfig

pytestmark = pytest.mark.slow

UNSCALED = {"size": {"shortest_edge": 1, "longest_edge": 2**20}}
FRAMES = numbered_frames(30)


def write_model(folder, model_type, settings=UNSCALED):
    write_processor(folder, settings, settings)
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return folder


def front_end(folder, model_type="qwen3_vl", settings=UNSCALED, **options):
    assets = Assets(
        EngineConfig(model=str(write_model(folder, model_type, settings))), FrontendConfig(**options)
    )
    return InputProcessor(assets, ScriptedEngine(4096, media="image", max_media_length=999).info, 0)


def request_for(processor, video, **fields):
    prompt = {"prompt": VIDEO, "multi_modal_data": {"video": video}, **fields}
    return process_prompt(processor, prompt, SamplingParams())[1][0].request


def times_in(processor, request):
    text = processor.tokenizer.decode(request.prompt)
    return [float(part.rpartition("<")[2]) for part in text.split(" seconds>")[:-1]]


def test_the_chat_route_takes_a_video_beside_an_image(tmp_path):
    pytest.importorskip("av")
    loop, clip = (
        ScriptedEngine(512, media="image", max_media_length=20),
        video_part(video_url(encode(FRAMES))),
    )
    with threaded_server(loop, write_model(tmp_path, "qwen3_vl"), limit_mm_per_prompt={"video": 1}) as url:
        server, content = Server(url, loop), [clip, *parts(noise(28, 28), "?")]
        usage, request = server.chat(content, max_tokens=1).usage, loop.added[-1]
        tokens = server.fetch("/tokenize", {"messages": [{"role": "user", "content": content}]})[1]["tokens"]
        text = server.fetch("/detokenize", {"tokens": tokens})[1]["prompt"]
        assert (tokens, usage.prompt_tokens) == (request.prompt, len(request.prompt))
        image = VIDEO.replace("video", "image")
        assert text == f"user:<0.3 seconds>{VIDEO}<1.4 seconds>{VIDEO}<2.6 seconds>{VIDEO}{image}?;"
        pads = [at for at, id in enumerate(tokens) if id in (tokens[each.start] for each in request.media)]
        assert [each.start for each in request.media] == pads
        server.chat([clip], max_tokens=1, mm_processor_kwargs={"num_frames": 2, "do_sample_frames": True})
        assert len(loop.added[-1].media) == 1
        for bad, fields, cause in [
            ([clip], {"mm_processor_kwargs": {"max_pixels": 9}}, "may hold only fps"),
            ([clip], {"mm_processor_kwargs": {"fps": "fast"}}, "is not valid"),
            ([clip], {"media_io_kwargs": {"video": {"fps": 1}}}, "media_io_kwargs is not supported"),
            ([clip, clip], {}, "at most 1 videos, not 2"),
            ([clip, *parts("<|video_pad|>")], {}, "may not spell"),
            ([clip], {"truncate_prompt_tokens": 9}, "would cut an image or a video"),
            ([{"type": "video_url", "video_url": {}}], {}, "must be given as a URL"),
            ([{"type": "video", "video": [[1, 2], {}]}], {}, "a frame must be an image"),
            ([video_part("data:video/jpeg;base64,")], {}, "format is none of"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                server.chat(bad, **fields)


def test_a_text_model_does_not_drop_a_video(server):
    with pytest.raises(openai.BadRequestError, match="does not take content of type 'video_url'"):
        server.chat([video_part("data:video/mp4;base64,")])


def test_every_form_of_frames_gives_the_same_request(tmp_path):
    processor, frames = front_end(tmp_path), np.stack([noise(64, 32, seed) for seed in range(3)])
    channels_first = torch.from_numpy(frames).permute(0, 3, 1, 2).float()
    metadata = dict(
        fps=np.float32(24), frames_indices=torch.arange(3), total_num_frames=3.0, video_backend="any"
    )
    forms = [[frames], list(frames), list(map(Image.fromarray, frames)), channels_first, (frames, metadata)]
    expected = request_for(processor, frames)
    assert len(expected.media) == 2
    for form in forms:
        request = request_for(processor, form)
        assert (request.prompt, request.media) == (expected.prompt, expected.media)
    parts = (data_url(file_of(Image.fromarray(frame))).partition(",")[2] for frame in frames)
    request = request_for(processor, "data:video/jpeg;base64," + ",".join(parts))
    assert [each.key for each in request.media] == [each.key for each in expected.media]
    assert times_in(processor, request) == [0.5, 2]


@pytest.mark.parametrize(
    ("options", "own", "times"),
    [
        ({}, {}, [0.3, 1.4, 2.6]),
        ({"media_io_kwargs": {"video": {"num_frames": -1, "fps": 3}}}, {}, [0.2, 0.9, 1.6, 2.4, 2.9]),
        ({"media_io_kwargs": {"video": {"num_frames": 4}}}, {}, [0.5, 2.4]),
        ({"mm_processor_kwargs": {"num_frames": 2, "max_pixels": 9999}}, {}, [1.4]),
        ({"mm_processor_kwargs": {"videos_kwargs": {"num_frames": 2}}}, {"fps": [2]}, [0.3, 1.4, 2.6]),
    ],
)
def test_flags_and_prompts_choose_the_frames(tmp_path, options, own, times):
    processor, video = front_end(tmp_path, **options), (FRAMES, {"fps": 10, "do_sample_frames": True})
    assert times_in(processor, request_for(processor, video, mm_processor_kwargs=own)) == times


@pytest.mark.parametrize(
    ("model_type", "options", "tokens"),
    [
        ("qwen2_5_vl", {"max_pixels": 4 * 28**2}, 4),
        ("qwen2_5_vl", {"max_pixels": 4 * 28**2, "videos_kwargs": {"max_pixels": 9 * 28**2}}, 9),
        ("qwen3_vl", {"max_pixels": 4 * 32**2}, 49),
        ("qwen3_vl", {"videos_kwargs": {"size": {"longest_edge": 2 * 4 * 32**2}}}, 4),
    ],
)
def test_flags_bound_the_size(tmp_path, model_type, options, tokens):
    processor = front_end(tmp_path, model_type, mm_processor_kwargs=options)
    assert request_for(processor, numbered_frames(2, 224, 224)).media[0].length == tokens


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"media_io_kwargs": {"video": {"backend": "opencv"}}}, "takes fps, num_frames, not backend"),
        ({"media_io_kwargs": {"video": 3}}, "must be a JSON object"),
        ({"mm_processor_kwargs": {"fps": 0}}, r"\$.fps"),
        ({"mm_processor_kwargs": {"fps": 1, "num_frames": 4}}, "not by both"),
        ({"mm_processor_kwargs": {"videos_kwargs": {"patch_size": 2}}}, "not patch_size"),
    ],
)
def test_bad_settings_stop_the_start(tmp_path, options, cause):
    with pytest.raises(ConfigError, match=cause):
        front_end(tmp_path, **options)


def test_frames_at_urls_share_one_limit_on_time(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "monotonic", iter([0, 1, 61]).__next__)
    with pytest.raises(RequestError, match="takes more than 60 s"):
        request_for(front_end(tmp_path), [[data_url(file_of(noise(32, 32)))] * 3])


def test_bad_frames_are_refused(tmp_path):
    processor = front_end(tmp_path, "qwen2_5_vl")
    for video, fields, cause in [
        (FRAMES[0], {}, "four dimensions"),
        (FRAMES[:0], {}, "no frames"),
        (FRAMES[1:] / 255, {}, "from 0 to 255"),
        ((FRAMES, {"fps": float("nan")}), {}, r"\$.fps"),
        ((FRAMES, {"frames_indices": [0]}), {}, "30 frames, but 1 frames_indices"),
        ((FRAMES, {"fps": 1e-3}), {}, "positions in time"),
        (numbered_frames(60, 560, 560), {}, "take 12000 tokens"),
        (FRAMES, {"mm_processor_kwargs": {"max_pixels": 9}}, "may hold only fps"),
        (FRAMES, {"mm_processor_kwargs": {"fps": [1, 2]}}, "2 values for 1 videos"),
    ]:
        with pytest.raises(RequestError, match=cause):
            request_for(processor, video, **fields)
