"""Sampled frames, their size and their pixels, against what transformers' video processors gave."""

import json
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from clips import VIDEO, encode, video_url, write_processor
from record_video_reference import CASES, clip, pixel_samples
from scripted import ScriptedEngine

from paceline.frontend.multimodal import video_processors
from paceline.frontend.multimodal.registry import load_video_processor
from paceline.frontend.settings import FrontendConfig
from paceline.frontend.tokenizer import Tokenizer

RECORDED = json.loads(Path(__file__).with_name("video_reference.json").read_text())
# Pillow and torchvision may round a resized pixel one of its 255 levels apart, before it is normalised.
PIXEL_TOLERANCE = 1.1 / 255 / 0.26


@pytest.mark.slow
@pytest.mark.parametrize("as_file", [False, True], ids=["frames", "file"])
@pytest.mark.parametrize(("case", "expected"), list(zip(CASES, RECORDED, strict=True)), ids=range(len(CASES)))
def test_matches_transformers(case, expected, as_file, tmp_path, monkeypatch):
    family, settings, (num_frames, fps, width, height), options = case
    frames = clip(num_frames, width, height)
    source = frames, {"fps": fps, "do_sample_frames": True}
    if as_file:
        pytest.importorskip("av")
        source = video_url(encode(frames, "avi", rate=Fraction(fps).limit_denominator(1001)))
    write_processor(tmp_path, settings)
    processor = load_video_processor({"model_type": family}, tmp_path, Tokenizer(tmp_path), FrontendConfig())
    clips, open_video = [], video_processors.open_video
    monkeypatch.setattr(
        video_processors, "open_video", lambda *given: clips.append(open_video(*given)) or clips[0]
    )
    _, media = processor.expand_prompt(
        VIDEO, [source], options, ScriptedEngine(999, max_media_length=99).info
    )

    assert clips[0].indices == expected["indices"]
    assert [len(media), *media[0].grid[1:]] == expected["grid"]
    pixels = np.frombuffer(b"".join(each.values for each in media), np.float32)
    assert pixel_samples(pixels) == pytest.approx(expected["pixels"], abs=PIXEL_TOLERANCE)
