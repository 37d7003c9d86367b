"""A checkpoint's own MTP head: its logits, when it is used, and synthetic acceptance."""

import json
import logging
from functools import cache
from itertools import count
from pathlib import Path

import pytest
import torch
from draft_logits import worst_draft_error
from tiny_checkpoints import case
from tiny_engines import prompts, start
from tiny_models import greedy, run
from tiny_mtp import load_reference_mtp, mtp_draft_logits, read_tensors, write_checkpoint, write_with_mtp

from paceline.config import ConfigError
from paceline.messages import LogitsProcessors, Request, Sampling
from paceline_bench.checkpoints.write_random import write_checkpoint as write_random_checkpoint

FIXED = dict(method="mtp", adaptive=False, lm_head_quantization="none")


@pytest.fixture(scope="module")
def with_mtp(tmp_path_factory):
    return cache(lambda family="qwen3.5": write_with_mtp(tmp_path_factory.mktemp("mtp"), family))


def rewritten(folder, new_folder, change):
    config = json.loads(Path(folder, "config.json").read_text())
    return write_checkpoint(new_folder, config, change(read_tensors(folder)))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        case("qwen3.5", on_gpu=True),
        pytest.param("qwen3.5-moe", marks=pytest.mark.nightly),
        "qwen3-next",
        "deepseek-v3",
        "glm4-moe",
    ],
)
def test_draft_logits_match_transformers(with_mtp, monkeypatch, family):
    """The prompt comes in chunks, and the reply crosses a block."""
    folder = with_mtp(family)
    target, head = load_reference_mtp(folder)
    engine = start(
        folder, speculative_config=FIXED, max_num_batched_tokens=16, queue_depth=1, enforce_eager=True
    )
    error = worst_draft_error(
        engine, monkeypatch, *prompts(29), 6, lambda tokens, _: mtp_draft_logits(target, head, tokens)
    )
    assert error < 1e-3


def test_the_head_is_used_by_default_and_the_log_says_so(with_mtp, caplog):
    caplog.set_level(logging.INFO, "paceline")
    engine = start(with_mtp())
    run(engine, greedy(prompts(9), 12))
    assert engine.info.speculation == "mtp" and engine.stats().draft_tokens
    assert "speculation is on: mtp, with up to 3 drafts a step; --no-speculation turns it off" in caplog.text


@pytest.mark.parametrize(
    ("dropped", "settings", "reason"),
    [
        ("nothing", dict(speculation=False), "--no-speculation is set"),
        ("mtp.", {}, "has no MTP head"),
        ("mtp.layers.0.mlp", {}, "has no tensor mtp.layers.0.mlp"),
    ],
)
def test_a_head_that_is_not_there_or_not_wanted(with_mtp, tmp_path, caplog, dropped, settings, reason):
    """The config claims a head in each case."""
    caplog.set_level(logging.INFO, "paceline")
    folder = rewritten(
        with_mtp(), tmp_path, lambda all: {name: all[name] for name in all if not name.startswith(dropped)}
    )
    engine = start(folder, **settings)
    run(engine, greedy(prompts(9), 12))
    assert engine.info.speculation is None and not engine.stats().draft_tokens
    assert "speculation is off" in caplog.text and reason in caplog.text
    with pytest.raises(ConfigError, match=f"method is mtp, but .*{reason}|--no-speculation turns off"):
        start(folder, speculative_config=FIXED, **settings)


@pytest.mark.slow
@pytest.mark.parametrize("family", [case("qwen3.5", on_gpu=True), "glm4-moe"])
def test_the_head_gives_way_to_the_context(with_mtp, caplog, family):
    caplog.set_level(logging.INFO, "paceline")
    folder, sent = with_mtp(family), greedy(prompts(40), 8)
    plain = start(folder, speculation=False)
    blocks = 1 + plain._scheduler.kv_cache.max_blocks(256 // 16)
    memory = dict(
        num_gpu_blocks_override=None, kv_cache_memory_bytes=blocks * plain._executor._caches[0].block_bytes
    )
    engine = start(folder, max_model_len=256, **memory)
    assert engine.info.speculation is None and "the KV cache would not hold max_model_len" in caplog.text
    assert run(engine, sent)[0]["tokens"] == run(plain, sent)[0]["tokens"]
    assert start(folder, max_model_len=256, **memory | dict(kv_cache_memory_bytes=1 << 22)).info.speculation


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("how", "rates"),
    [
        (dict(synthetic_acceptance_length=3.39), (1, 1, 0.39)),
        (dict(synthetic_acceptance_length=1), (0, 0, 0)),
        (dict(synthetic_acceptance_rates=[0.8, 0.5, 0.2]), (0.8, 0.5, 0.2)),
    ],
)
def test_synthetic_acceptance_has_the_rates_asked_for(with_mtp, caplog, how, rates):
    drafts = FIXED | how | dict(rejection_sample_method="synthetic")
    engine = start(with_mtp(), speculative_config=drafts, max_num_seqs=16, num_gpu_blocks_override=999)
    assert "synthetic acceptance is on" in caplog.text and "not the model's" in caplog.text
    assert engine.info.synthetic_acceptance_length == pytest.approx(1 + sum(rates))
    for request in greedy(prompts(*range(3, 19)), 200):
        engine.add(request)
    for _ in range(30):
        engine.step()
    stats = engine.stats()
    assert [each / stats.draft_rounds for each in stats.accepted_drafts] == pytest.approx(rates, abs=0.07)


@pytest.mark.gpu
@pytest.mark.parametrize(("bits", "tolerance"), [("int8", 0.03), ("int4", 0.2)])
def test_a_quantised_lm_head_is_close(with_mtp, bits, tolerance):
    engine = start(with_mtp(), dtype="bfloat16", speculative_config=FIXED | dict(lm_head_quantization=bits))
    drafter = engine._executor._drafter
    exact = drafter.head.vocabulary.lm_head
    hidden = torch.randn(5, 64, generator=torch.Generator().manual_seed(0)).to(exact.weight)
    assert 0 < (drafter.lm_head(hidden) - exact(hidden)).norm() / exact(hidden).norm() < tolerance


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        (dict(synthetic_acceptance_length=2), "goes with exactly one of"),
        (dict(rejection_sample_method="synthetic"), "goes with exactly one of"),
        (dict(rejection_sample_method="synthetic", synthetic_acceptance_length=4.5), "from 1 to 4, not 4.5"),
        (dict(rejection_sample_method="synthetic", synthetic_acceptance_rates=[0.5, 0.6, 0]), "never rise"),
        (dict(rejection_sample_method="block"), "rejection_sample_method"),
        (dict(model="another"), "mtp takes no model"),
    ],
)
def test_bad_mtp_settings_are_refused_by_name(with_mtp, how, cause):
    with pytest.raises(ConfigError, match=cause):
        start(with_mtp(), speculative_config=FIXED | how)


def test_vllms_names_for_the_method(with_mtp):
    for how in dict(method="qwen3_next_mtp"), dict(num_speculative_tokens=2):
        assert start(with_mtp(), speculative_config=how).info.speculation == "mtp"


def test_batch_invariance_holds_bit_for_bit_with_masks_and_penalties(tmp_path):
    """With so few tokens, even a random head is often right. Every third step's masks come too late."""
    folder = write_with_mtp(tmp_path, "qwen3.5", vocab_size=8)
    rules = [None, LogitsProcessors(allowed_token_ids=[1, 2, 5]), LogitsProcessors(frequency_penalty=0.1)]
    requests = [
        Request(
            index,
            [index] * 19,
            30,
            Sampling(temperature=index % 2, seed=3, logprobs=1),
            logits_processors=rule,
        )
        for index, rule in enumerate(rules * 2)
    ]
    engine = start(folder, speculative_config=FIXED, batch_invariant=True, queue_depth=2)
    collect, calls = engine._scheduler.masks.collect, count()

    def hold_every_third(step, drafts):
        masks = collect(step, drafts)
        if next(calls) % 3 == 1:
            masks.held_slots += step.slots[step.masked].tolist()
        return masks

    engine._scheduler.masks.collect = hold_every_third
    plain = run(start(folder, speculation=False, batch_invariant=True), requests)
    for reply, expected in zip(run(engine, requests), plain, strict=True):
        assert (reply["tokens"], reply["logprobs"]) == (expected["tokens"], expected["logprobs"])
    assert sum(engine.stats().accepted_drafts) > 10


def test_a_python_logits_processor_sees_no_drafts(with_mtp):
    engine, lengths = start(with_mtp(), speculative_config=FIXED), []
    watching = LogitsProcessors(
        processors=[lambda _, output, logits: (lengths.append(len(output)), logits)[1]]
    )
    run(engine, [Request(0, [1, 2, 3], 9, logits_processors=watching)])
    assert lengths == list(range(9)) and not engine.stats().draft_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("qwen3.5-moe", dict(quant_method="fp8", weight_block_size=[32, 32])),
        ("qwen3.5", dict(quant_method="modelopt", quant_algo="NVFP4")),
        ("deepseek-v3", dict(quant_method="fp8", weight_block_size=[32, 32])),
    ],
)
def test_the_harnesses_random_checkpoints_have_a_head_that_loads(with_mtp, tmp_path, family, quantization):
    config = json.loads(Path(with_mtp(family), "config.json").read_text())
    write_random_checkpoint(config | dict(quantization_config=quantization), tmp_path)
    engine = start(str(tmp_path), speculative_config=FIXED)
    run(engine, greedy(prompts(9), 5))
    assert engine.stats().draft_tokens
