"""Images and audio against transformers, on tiny random models. With a GPU, these run on it."""

import random
from hashlib import sha256

import pytest
import torch
import transformers
from tiny_checkpoints import case
from tiny_engines import CRAMPED, TOLERANCE, start
from tiny_models import run

from paceline.messages import LogitsProcessors, Media, Request, Sampling
from paceline.worker.multimodal import encoder_cache

pytestmark = pytest.mark.slow

IMAGE, FRAMES = 511, 40
TEXT = dict(
    vocab_size=512,
    hidden_size=96,
    intermediate_size=160,
    num_hidden_layers=2,
    num_attention_heads=3,
    num_key_value_heads=1,
    max_position_embeddings=128,
    bos_token_id=None,
    eos_token_id=None,
)
SIGLIP = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=1, num_attention_heads=2)
SMOLVLM = dict(
    text_config=TEXT | dict(model_type="llama"),
    vision_config=SIGLIP | dict(image_size=32, patch_size=4),
    image_token_id=IMAGE,
    pad_token_id=None,
)
QWEN_TOWER = dict(depth=2, hidden_size=32, intermediate_size=48, num_heads=2, out_hidden_size=96)
CONFIGS = {
    "Idefics3": SMOLVLM,
    "SmolVLM": SMOLVLM,
    "Qwen2_5_VL": dict(
        text_config=TEXT
        | dict(rope_parameters=dict(rope_type="default", rope_theta=1e3, mrope_section=[4, 6, 6])),
        vision_config=QWEN_TOWER | dict(patch_size=4, window_size=16, fullatt_block_indexes=[1]),
        image_token_id=IMAGE,
    ),
    "Whisper": dict(vocab_size=512, d_model=64, num_mel_bins=8, max_source_positions=FRAMES)
    | {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in dict(layers=2, attention_heads=2, ffn_dim=96).items()
    }
    | dict(
        max_target_positions=128, pad_token_id=0, bos_token_id=0, eos_token_id=0, decoder_start_token_id=0
    ),
}


class Family:
    """A checkpoint, requests for it, and transformers' answers to them."""

    def __init__(self, name, folder):
        torch.manual_seed(0)
        config = getattr(transformers, f"{name}Config")(**CONFIGS[name])
        self.model = (
            getattr(transformers, f"{name}ForConditionalGeneration")(config).eval().requires_grad_(False)
        )
        for key, parameter in self.model.named_parameters():
            torch.nn.init.normal_(parameter, float(parameter.ndim == 1 and key.endswith("weight")), 0.1)
        self.model.save_pretrained(folder)
        self.name, self.folder = name, str(folder)

    def item(self, start, seed):
        shape, length, grid = (3, 32, 32), 16, ()
        if self.name == "Whisper":
            shape, length = (8, 2 * FRAMES), FRAMES
        elif self.name == "Qwen2_5_VL":
            grid = [(1, 6, 12), (1, 10, 4)][seed % 2]
            shape, length = (grid[1] * grid[2], 96), grid[1] * grid[2] // 4
        values = torch.randn(shape, generator=torch.Generator().manual_seed(seed)).numpy().tobytes()
        return Media(sha256(values).digest(), start, length, shape, values, grid)

    def request(self, id, runs, seeds, logprobs=0):
        """Runs of text with an image between each two, or all of that text after the audio."""
        prompt, media = [], []
        for index, length in enumerate(runs):
            if index and self.name != "Whisper":
                media.append(self.item(len(prompt), seeds[index - 1]))
                prompt += [IMAGE] * media[-1].length
            prompt += random.Random(length).choices(range(1, 500), k=length)
        media = [self.item(0, seeds[0])] if self.name == "Whisper" else media
        return Request(id, prompt, 24, Sampling(logprobs=logprobs), media=tuple(media))

    def worst_error(self, requests, replies):
        errors = []
        for request, reply in zip(requests, replies, strict=True):
            logits = self._logits(torch.tensor([request.prompt + reply["tokens"]]), request.media)
            expected = logits[0, len(request.prompt) - 1 : -1].log_softmax(-1)
            actual = torch.tensor([entry.logprob for entry in reply["logprobs"]])
            errors += [
                expected[range(len(actual)), reply["tokens"]] - actual,
                expected.max(1).values - actual,
            ]
        return torch.cat(errors).abs().max()

    def _logits(self, ids, media):
        values = [
            torch.frombuffer(bytearray(item.values), dtype=torch.float32).view(item.shape) for item in media
        ]
        if self.name == "Whisper":
            return self.model(input_features=values[0][None], decoder_input_ids=ids, use_cache=False).logits
        inputs = dict(pixel_values=torch.stack(values)[None]) if media and not media[0].grid else {}
        if media and media[0].grid:
            grids, types = torch.tensor([item.grid for item in media]), (ids == IMAGE).int()
            inputs = dict(pixel_values=torch.cat(values), image_grid_thw=grids, mm_token_type_ids=types)
        self.model.model.rope_deltas = None  # Qwen remembers the last call's
        return self.model(input_ids=ids, **inputs, use_cache=False).logits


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


@pytest.mark.parametrize(
    ("family", "cramped"),
    [
        case(name, cramped, id=f"{name}-{cache}", on_gpu=name == "Whisper" and not cramped)
        for name in CONFIGS
        for cache, cramped in {"ample": False, "cramped": True}.items()
    ],
    indirect=["family"],
)
def test_matches_transformers(family, cramped, encoded, monkeypatch):
    if cramped:  # no result outlives its step, so an image that straddles two is encoded again
        monkeypatch.setattr(encoder_cache, "ENCODER_CACHE_BYTES", 0)
    loop = start(family.folder, **CRAMPED, num_gpu_blocks_override=9) if cramped else start(family.folder)
    requests = [family.request(index, *inputs) for index, inputs in enumerate(CASES)]
    replies = run(loop, requests)
    assert family.worst_error(requests, replies) < TOLERANCE
    assert (loop.stats().preemptions > 0) == (len(encoded) > len(set(encoded))) == cramped
    assert loop.stats().used_blocks == 0

    # With room these are prefix hits, some of which end inside an image.
    again = run(loop, [family.request(index, *inputs, logprobs=None) for index, inputs in enumerate(CASES)])
    assert [reply["tokens"] for reply in again] == [reply["tokens"] for reply in replies]


@pytest.mark.parametrize("family", CONFIGS, indirect=True)
def test_reuse_ends_before_media_that_differ(family):
    loop, requests = start(family.folder), [family.request(0, (20, 30), [seed]) for seed in (0, 2, 2)]
    replies = [run(loop, [request])[0] for request in requests]
    hits = [0, 0, 48] if family.name == "Whisper" else [0, 16, 64]
    assert [reply["started"].cached_tokens for reply in replies] == hits
    assert family.worst_error(requests, replies) < TOLERANCE
    assert family.worst_error(requests[:1], replies[1:2]) > 20 * TOLERANCE


def test_a_token_may_be_banned_from_the_first_place_only(tiny_model):
    logits_processors = LogitsProcessors(logit_bias={7: 100.0}, banned_first=[7])
    (reply,) = run(
        start(tiny_model(), queue_depth=2), [Request(0, [1, 2], 3, logits_processors=logits_processors)]
    )
    assert [token == 7 for token in reply["tokens"]] == [False, True, True]
