"""Images and audio against transformers, on tiny random models. With a GPU, these run on it."""

import re

import pytest
from tiny_checkpoints import case, rewritten
from tiny_engines import CRAMPED, TOLERANCE, start
from tiny_media_models import CONFIGS, TEXT_ONLY, Family
from tiny_models import run

from paceline.layers import towers
from paceline.layers.attention.paged import Attention
from paceline.messages import LogitsProcessors, Request
from paceline.models.llama import Llama
from paceline.models.qwen_vl import Qwen3VLBase
from paceline.worker.multimodal import encoder_cache

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def family(request, tmp_path_factory):
    return Family(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def encoded(monkeypatch):
    """The key of each item that an encoder ran on."""
    keys, add = [], encoder_cache.EncoderCache._add
    monkeypatch.setattr(
        encoder_cache.EncoderCache, "_add", lambda self, items: (keys.extend(items), add(self, items))
    )
    return keys


CASES = [  # the lengths of the runs of text, and a seed for each image or for the audio
    ((3, 5), [0]),
    ((9,), [1]),
    ((20, 1, 7), [1, 2]),
    ((1, 0), [3]),
    ((5, 30), [0]),
    ((14, 2, 2), [4, 4]),
]
GPU_CASES = {"Whisper-ample"}
GPU_CASES |= {
    f"{name}-cramped" for name in ("Qwen3VL", "Mistral3", "Gemma3", "Gemma4", "Gemma4-small", "Gemma4Unified")
}


@pytest.mark.parametrize(
    ("family", "cramped"),
    [
        case(name, cramped, id=f"{name}-{cache}", on_gpu=f"{name}-{cache}" in GPU_CASES)
        for name in CONFIGS
        for cache, cramped in {"ample": False, "cramped": True}.items()
    ],
    indirect=["family"],
)
def test_matches_transformers(family, cramped, encoded, monkeypatch):
    if cramped:  # no result outlives its step, so an image that straddles two is encoded again
        monkeypatch.setattr(encoder_cache, "ENCODER_CACHE_BYTES", 0)
    blocks = 14 if family.name.startswith("Gemma") else 9  # Gemma has several groups of layers
    loop = (
        start(family.folder, **CRAMPED, num_gpu_blocks_override=blocks) if cramped else start(family.folder)
    )
    requests = [family.request(index, *inputs) for index, inputs in enumerate(CASES)]
    replies = run(loop, requests)
    assert family.worst_error(requests, replies) < TOLERANCE
    assert (loop.stats().preemptions > 0) == (len(encoded) > len(set(encoded))) == cramped
    assert loop.stats().used_blocks == 0

    # With room these are prefix hits, some of which end inside an image.
    again = run(loop, [family.request(index, *inputs, logprobs=None) for index, inputs in enumerate(CASES)])
    assert [reply["tokens"] for reply in again] == [reply["tokens"] for reply in replies]

    _, hit = (run(loop, requests[:1]) for _ in range(2))
    assert family.worst_error(requests[:1], hit) < TOLERANCE
    assert hit[0]["started"].cached_tokens == (len(requests[0].prompt) - 1) // 16 * 16


@pytest.mark.parametrize("family", CONFIGS, indirect=True)
def test_reuse_ends_before_media_that_differ(family):
    loop, requests = start(family.folder), [family.request(0, (20, 30), [seed]) for seed in (0, 2, 2)]
    replies = [run(loop, [request])[0] for request in requests]
    hits = [0, 0, 48] if family.name == "Whisper" else [0, 16, 64]
    assert [reply["started"].cached_tokens for reply in replies] == hits
    assert family.worst_error(requests, replies) < TOLERANCE
    assert family.worst_error(requests[:1], replies[1:2]) > 20 * TOLERANCE


@pytest.mark.parametrize(
    "family", ["SmolVLM", "Qwen3VL", "Mistral3", "Gemma3", "Gemma4-small", "Llama4"], indirect=True
)
def test_the_language_model_alone_loads_no_tower(family, monkeypatch):
    monkeypatch.setattr(towers, "_load", None)
    loop = start(family.folder, language_model_only=family.name not in TEXT_ONLY)
    requests = [family.request(0, (45,), [])]
    assert family.worst_error(requests, run(loop, requests)) < TOLERANCE
    assert loop.info.media is None


@pytest.mark.parametrize(
    ("family", "owner", "name", "fault"),
    [
        ("Qwen3VL", Qwen3VLBase, "interleaved_mrope", False),
        ("Qwen3VL", Qwen3VLBase, "blocks_for_step", Llama.blocks_for_step),  # no DeepStack
        ("Gemma3", Attention, "bidirectional_images", property(lambda _: False, lambda *_: None)),
        ("Gemma4", Attention, "bidirectional_images", property(lambda _: False, lambda *_: None)),
        ("Gemma4", Attention, "bidirectional_images", property(lambda _: True, lambda *_: None)),
    ],
    indirect=["family"],
)
def test_a_planted_fault_is_noticed(family, owner, name, fault, monkeypatch):
    monkeypatch.setattr(owner, name, fault)
    requests = [family.request(0, (3, 5), [0])]
    assert family.worst_error(requests, run(start(family.folder), requests)) > 20 * TOLERANCE


def transpose_experts(tensors):
    return {name: each.mT.contiguous() if ".experts." in name else each for name, each in tensors.items()}


def nest_siglip(tensors):
    return {
        re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name): each
        for name, each in tensors.items()
    }


def add_unused_keys(tensors):
    layers = "model.language_model.layers"
    names = [f"self_attn.{name}.weight" for name in ("k_proj", "v_proj", "k_norm")]
    return tensors | {f"{layers}.3.{name}": tensors[f"{layers}.0.{name}"].clone() for name in names}


@pytest.mark.parametrize(
    ("family", "as_published"),
    [("Qwen3VLMoe", transpose_experts), ("Gemma3", nest_siglip), ("Gemma4-small", add_unused_keys)],
    indirect=["family"],
)
def test_layouts_that_transformers_reads_but_no_longer_saves(family, as_published, tmp_path):
    requests = [family.request(0, (3, 5), [0])]
    replies = run(start(str(rewritten(family.folder, tmp_path, as_published))), requests)
    assert family.worst_error(requests, replies) < TOLERANCE


@pytest.mark.parametrize("family", ["Gemma4"], indirect=True)
def test_a_bidirectional_image_must_fit_in_a_step(family):
    assert start(family.folder, max_num_batched_tokens=32).info.max_media_length == 32


def test_a_token_may_be_banned_from_the_first_place_only(tiny_model):
    logits_processors = LogitsProcessors(logit_bias={7: 100.0}, banned_first=[7])
    (reply,) = run(
        start(tiny_model(), queue_depth=2), [Request(0, [1, 2], 3, logits_processors=logits_processors)]
    )
    assert [token == 7 for token in reply["tokens"]] == [False, True, True]
