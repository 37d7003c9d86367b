"""Layers of different kinds and shapes in one pool of blocks."""

import random

import pytest
import torch
import torch.nn.functional as F
from tiny_engines import CRAMPED, TOLERANCE, prompts, start
from tiny_models import greedy, run
from transformers import Gemma3TextConfig

from paceline.config import EngineConfig
from paceline.engine import max_len_that_fits, start_engine
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.rope import identity_rope_table
from paceline.step import KVCacheConfig, Limits
from paceline.worker import model_runner
from paceline.worker.kv_cache import KVCache

GEMMA_27B_CACHE = dict(num_hidden_layers=62, num_key_value_heads=16, head_dim=128, sliding_window=1024)
CONTEXT, CACHE_BYTES = 131_072, 21 << 30


def test_gemma_3_27b_gets_its_whole_context_from_21_gib():
    kinds = Gemma3TextConfig(**GEMMA_27B_CACHE).layer_types
    specs = [CacheSpec(16, 128, 1024 if kind == "sliding_attention" else None) for kind in kinds]
    cache = KVCache(
        [Attention(32, spec, None, 1.0) for spec in specs], 64, torch.bfloat16, torch.device("cpu")
    )
    limits = Limits(1024, 8192, CONTEXT, 64, queue_depth=2)

    def longest(size):
        return max_len_that_fits(
            EngineConfig(model="m"), limits, KVCacheConfig(size // cache.block_bytes - 1, cache.groups)
        )

    assert longest(CACHE_BYTES) == CONTEXT
    assert 70_000 < longest(CACHE_BYTES // 2) < 90_000  # its ten full layers alone take 80 KiB a token


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_prompt_of_that_length_runs_in_that_cache(tmp_path):
    sizes = dict(vocab_size=512, hidden_size=128, intermediate_size=128, num_attention_heads=32)
    Gemma3TextConfig(**GEMMA_27B_CACHE, **sizes, architectures=["Gemma3ForCausalLM"]).save_pretrained(
        tmp_path
    )
    settings = dict(
        load_format="dummy", enforce_eager=True, kv_cache_memory_bytes=CACHE_BYTES, max_num_seqs=4
    )
    engine = start_engine(EngineConfig(model=str(tmp_path), **settings))
    (reply,) = run(engine, greedy([random.Random(0).choices(range(512), k=CONTEXT - 4)], 4))
    assert (engine.info.max_model_len, len(reply["tokens"]), engine.stats().preemptions) == (CONTEXT, 4, 0)


# Query heads, the cache, and the layer whose cache is shared.
LAYERS = [
    (4, CacheSpec(2, 32, window=24), None),
    (2, CacheSpec(1, 16), None),
    (4, CacheSpec(2, 32, window=24), None),
    (6, CacheSpec(3, 16, chunk_size=20), None),
    (4, CacheSpec(1, 16), None),
    (2, CacheSpec(1, 16), 1),
]


class MixedModel:
    """Attention and nothing else, in layers that differ in head size, head count and reach."""

    def __init__(self, config, source, context):
        generator = torch.Generator().manual_seed(0)

        def weight(*shape, std):
            return (torch.randn(*shape, generator=generator) * std).to(source.device)

        self.embedding, self.attentions, self.weights = weight(512, 96, std=1), [], []
        for heads, spec, shared in LAYERS:
            table = identity_rope_table(spec.head_size, context, source.device)
            target = None if shared is None else self.attentions[shared]
            self.attentions.append(
                Attention(heads, spec, table, spec.head_size**-0.5, kv_sharing_target=target)
            )
            width = (heads + (0 if target else 2 * spec.kv_heads)) * spec.head_size
            self.weights.append((weight(96, width, std=0.1), weight(heads * spec.head_size, 96, std=0.06)))

    def forward(self, batch):
        x = self.embedding[batch.ids]
        for attention, (qkv, out) in zip(self.attentions, self.weights, strict=True):
            x = x + attention(x @ qkv, batch) @ out
        return batch.keep_wanted(x)

    def logits(self, hidden):
        return hidden.flip(1) @ self.embedding.T * 0.1

    def reference_logprobs(self, tokens):
        x, keys_and_values = self.embedding[tokens], []
        positions = torch.arange(len(tokens), device=x.device)
        for (heads, spec, shared), (qkv, out) in zip(LAYERS, self.weights, strict=True):
            projected = (x @ qkv).view(len(x), -1, spec.head_size).transpose(0, 1)
            keys_and_values.append(projected[heads:].chunk(2) if shared is None else keys_and_values[shared])
            distance = positions[:, None] - positions
            reach = positions[:, None] % spec.chunk_size + 1 if spec.chunk_size else spec.window or len(x)
            visible = (distance >= 0) & (distance < reach)
            attended = F.scaled_dot_product_attention(
                projected[:heads], *keys_and_values[-1], visible, enable_gqa=True
            )
            x = x + attended.transpose(0, 1).flatten(1) @ out
        return self.logits(x).log_softmax(-1).cpu()


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("offloads", [False, True])
def test_layers_may_differ_in_shape_and_reach_and_share_a_cache(tiny_model, monkeypatch, offloads):
    models = []
    monkeypatch.setattr(
        model_runner,
        "find_family",
        lambda *_: lambda *parts: (models.append(MixedModel(*parts)), models[0])[1],
    )
    extra = dict(kv_offloading_size=2**-7) if offloads else {}
    engine = start(
        tiny_model(), **CRAMPED, load_format="dummy", num_gpu_blocks_override=22, max_model_len=128, **extra
    )
    together = prompts(1, 7, 33, 64, 90, 41, 70)
    for sent in (together, together, together[-1:], together[-1:]):
        for prompt, reply in zip(sent, run(engine, greedy(sent, 30, logprobs=0)), strict=True):
            expected = models[0].reference_logprobs(prompt + reply["tokens"])[len(prompt) - 1 : -1]
            actual = torch.tensor([entry.logprob for entry in reply["logprobs"]])
            assert (expected.max(1).values - actual).abs().max() < TOLERANCE
    stats = engine.stats()
    assert stats.preemptions and stats.prefix_hit_tokens and bool(stats.external_hit_tokens) == offloads
    assert stats.used_blocks == 0
