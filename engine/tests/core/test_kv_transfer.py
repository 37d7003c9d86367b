"""Blocks that leave the device, for host memory or another instance, change no token."""

import random
from contextlib import closing, contextmanager
from types import SimpleNamespace

import msgspec
import pytest
import zmq
from fake_worker import FULL, expected_reply, fake_engine, pair_settings
from tiny_models import greedy, run

from paceline.config import ConfigError, EngineConfig
from paceline.core.disaggregation.link import PrefillRequest, PrefillResponse
from paceline.engine import start_engine
from paceline.messages import LogitsProcessors, Request
from paceline.step import KVCacheConfig, Limits
from paceline.weights.fingerprint import kv_cache_fingerprint
from paceline.worker import host_cache

SETTINGS = dict(dtype="float32", max_num_seqs=4, max_num_batched_tokens=48, block_size=16, max_model_len=128)
PROMPTS = [random.Random(length).choices(range(512), k=length) for length in (100, 96, 113, 81)]
WHOLE_BLOCKS = [96, 80, 112, 80]  # of each prompt, less its last token
HOST = dict(kv_offloading_size=2**-7)


def start(model, blocks=64, **settings):
    return start_engine(EngineConfig(model=model, num_gpu_blocks_override=blocks, **SETTINGS | settings))


def in_turn(loop):
    return [run(loop, [request])[0] for request in greedy(PROMPTS, 8, logprobs=0)]


def assert_same(replies, expected):
    for reply, wanted in zip(replies, expected, strict=True):
        assert reply["tokens"] == wanted["tokens"]
        scores = [[each.logprob for each in one["logprobs"]] for one in (reply, wanted)]
        assert scores[0] == pytest.approx(scores[1], abs=2e-3)


@contextmanager
def together(producing, consuming):
    """Each of the consumer's steps follows one of the producer's."""
    with producing as producer, consuming as consumer:
        step = consumer.step
        consumer.step = lambda: (producer.step(), step())[1]
        yield producer, consumer


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "extra"),
    [
        ("llama", ""),
        pytest.param("gemma3", "", marks=pytest.mark.gpu),
        ("deepseek-v2-lite", ""),
        ("llama", "fp8"),
        ("llama", "drafts"),
    ],
)
def test_an_evicted_prefix_is_loaded_and_gives_the_same_tokens(tiny_model, monkeypatch, family, extra):
    model = tiny_model(family)
    drafts = dict(method="draft_model", model=model, num_speculative_tokens=2, adaptive=False)
    settings = {"": {}, "fp8": dict(kv_cache_dtype="fp8"), "drafts": dict(speculative_config=drafts)}[extra]
    roomy = start(model, 128, **settings)
    in_turn(roomy)
    monkeypatch.setattr(host_cache, "SLAB_BYTES", 1 << 15)  # so that a prefix takes several
    loop = start(model, 24 if family == "gemma3" else 8, queue_depth=2, **settings, **HOST)
    in_turn(loop)
    replies = in_turn(loop)
    assert [reply["started"].cached_tokens for reply in replies] == WHOLE_BLOCKS
    assert loop.stats().external_hit_tokens > 0.8 * sum(WHOLE_BLOCKS)
    assert_same(replies, in_turn(roomy))
    if extra == "drafts":  # the drafter is the model itself, so it errs only if its own blocks are wrong
        assert sum(loop.stats().accepted_drafts) > 0.9 * loop.stats().draft_tokens > 0


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_pair_gives_one_instances_tokens_and_the_decoder_does_not_prefill(tiny_model, monkeypatch, family):
    model, requests, counts = tiny_model(family), greedy(PROMPTS, 8, logprobs=0), []
    expected = run(start(model, 96), requests)
    prefill, decode = (closing(start(model, 96, kv_transfer_config=each, **HOST)) for each in pair_settings())
    with together(prefill, decode) as (_, consumer):
        forward = consumer._executor.forward
        monkeypatch.setattr(
            consumer._executor, "forward", lambda step: (counts.append(step.query_lens.sum()), forward(step))
        )
        assert_same(run(consumer, requests), expected)
        assert consumer.stats().external_hit_tokens == sum(WHOLE_BLOCKS)
    assert sum(counts) == sum(map(len, PROMPTS)) - sum(WHOLE_BLOCKS) + 4 * 7


def test_another_fine_tune_gets_no_blocks(tiny_model, tmp_path, caplog):
    from transformers import AutoModelForCausalLM

    tuned = AutoModelForCausalLM.from_pretrained(tiny_model())
    tuned.model.layers[1].mlp.up_proj.weight.data *= 1.01
    tuned.save_pretrained(tmp_path)
    models = zip((str(tmp_path), tiny_model()), pair_settings(), strict=True)
    prefill, decode = (closing(start(model, kv_transfer_config=each, **HOST)) for model, each in models)
    with together(prefill, decode) as (_, consumer):
        assert [reply["started"].cached_tokens for reply in in_turn(consumer)] == [0] * 4
    assert caplog.text.count("it differs in weights") == 1


def test_float32_weights_that_were_rounded_give_other_blocks(tiny_model):
    rounded, exact = (EngineConfig(model=tiny_model(), dtype=dtype) for dtype in ("auto", "float32"))
    assert kv_cache_fingerprint(rounded, 8) != kv_cache_fingerprint(exact, 8)


@pytest.mark.parametrize(("family", "same"), [("llama", True), ("phi4-mini", False)])
def test_only_longrope_makes_the_context_part_of_a_blocks_identity(tiny_model, family, same):
    config = EngineConfig(model=tiny_model(family))
    assert (kv_cache_fingerprint(config, 8) == kv_cache_fingerprint(config, 256)) == same


def fake(kv_transfer, block_size=4, context=64, slots=32, step_tokens=64):
    limits, layout = (
        Limits(4, step_tokens, context, block_size),
        KVCacheConfig(64, (FULL,), num_host_blocks=slots),
    )
    return closing(fake_engine(limits, layout, kv_transfer=kv_transfer))


def cached_tokens(loop, requests):
    replies = run(loop, requests)
    assert [(reply["tokens"], reply["finish"]) for reply in replies] == list(map(expected_reply, requests))
    return [reply["started"].cached_tokens for reply in replies]


def test_choices_share_a_fetch_and_a_burst_waits_for_slots():
    requests = [Request(index, [index // 3] * 21, 3) for index in range(12)]
    producing, consuming = pair_settings()
    with together(fake(producing), fake(consuming, slots=6)) as (producer, consumer):
        assert cached_tokens(consumer, requests) == [20] * 12
        assert producer.stats().prefix_queried_tokens == 4 * 21


def test_a_request_that_fails_before_its_first_token_returns_its_host_blocks():
    impossible = LogitsProcessors(allowed_token_ids=[5], bad_words=[[5]])
    producing, consuming = pair_settings()
    with together(fake(producing), fake(consuming, slots=8)) as (_, consumer):
        (reply,) = run(consumer, [Request(0, [1] * 21, 3, logits_processors=impossible)])
        assert reply["finish"] == "error"
        assert consumer._pool.host.num_free_blocks == 8
        assert cached_tokens(consumer, [Request(1, [2] * 21, 3)]) == [20]


@pytest.mark.parametrize(
    ("own", "cause"),
    [(dict(block_size=8), "differs in block size"), (dict(context=16), "max_model_len is 16")],
)
def test_a_refusal_is_logged_and_the_decoder_prefills(caplog, own, cause):
    producing, consuming = pair_settings()
    with together(fake(producing, **own), fake(consuming)) as (_, consumer):
        assert cached_tokens(consumer, [Request(0, [1] * 21, 3)]) == [0]
    assert cause in caplog.text


def test_a_stalled_producer_holds_up_no_other_request(caplog, monkeypatch):
    producing, consuming = pair_settings(kv_connector_extra_config={"timeout_s": 0.5})
    with fake(producing, step_tokens=4) as producer, fake(consuming) as consumer:
        consumer.add(Request(0, [1] * 21, 1))
        consumer.add(Request(1, [2], 5))
        order = []
        while consumer.busy:
            order += consumer.step().ids
        producer.step()  # it takes the ask, and at 4 tokens a step would need five more
        monkeypatch.setattr(
            "paceline.core.disaggregation.prefill.time", SimpleNamespace(monotonic=lambda: float("inf"))
        )
        producer.step()
        assert not producer.busy
    assert order == [1] * 5 + [0]
    assert "no answer came in 0.5 s" in caplog.text


def test_a_malformed_ask_is_refused():
    producing, _ = pair_settings()
    with fake(producing) as producer, zmq.Context() as context, context.socket(zmq.DEALER) as socket:
        socket.connect(f"tcp://127.0.0.1:{producing['kv_port']}")
        asks = [PrefillRequest(producer._identity, prompt, "", 0, []) for prompt in ([], [-1], [6])]
        for message in (b"\xc1", b"", *map(msgspec.msgpack.encode, asks)):
            socket.send(message)
            assert msgspec.msgpack.decode(socket.recv(), type=PrefillResponse).refusal
        assert not producer.busy
        with pytest.raises(ConfigError, match="cannot listen on"):
            fake(producing)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(kv_transfer_config={"kv_role": "kv_both"}), "kv_both.*kv_role"),
        (dict(kv_transfer_config={"kv_role": "kv_consumer", "port": 1}), "unknown field `port`"),
        (dict(kv_offloading_size=1e-6), "must hold a block"),
        (dict(kv_offloading_size=1e5), "fit in the host's memory"),
    ],
)
def test_bad_settings_are_named(tiny_model, settings, message):
    with pytest.raises(ConfigError, match=message):
        start(tiny_model(), **settings)
