"""EAGLE-3 and DFlash heads in their published forms, against a plain reading of their checkpoints."""

import json
import os
from functools import cache
from pathlib import Path

import pytest
import torch
from draft_logits import worst_draft_error
from plain_layers import tapped
from tiny_checkpoints import case
from tiny_dflash import dflash_logits, random_dflash, save_dflash, write_dflash
from tiny_eagle import HIDDEN, VOCAB, eagle_draft_logits, random_eagle, save_eagle, write_head
from tiny_engines import start
from tiny_hybrids import FULL, LINEAR, write_hybrid
from tiny_models import write_tiny_model
from transformers import AutoModelForCausalLM

from paceline.config import ConfigError

PROMPT = torch.randint(VOCAB, (29,), generator=torch.Generator().manual_seed(0)).tolist()
KEPT_TOKENS = torch.tensor([token for token in range(VOCAB) if token % 4])
DATA = os.environ.get("PACELINE_TEST_DATA")
TAPS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    @cache
    def target(family):
        folder, sizes = (
            tmp_path_factory.mktemp(family),
            dict(vocab_size=VOCAB, hidden_size=HIDDEN, num_hidden_layers=6),
        )
        if family.startswith("qwen3.5"):
            write_hybrid(folder, family, layer_types=[LINEAR, FULL] * 3, **sizes)
        else:
            write_tiny_model(folder, family, **sizes)
        return str(folder), AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")

    return target


def start_with(folder, method, head, **how):
    drafts = dict(method=method, model=head, adaptive=False, lm_head_quantization="none") | how
    return start(
        folder, speculative_config=drafts, max_num_batched_tokens=16, queue_depth=1, enforce_eager=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layers", "options"),
    [
        case("qwen3", (2, 3, 3), {}, on_gpu=True, id="authors"),
        pytest.param("gpt-oss", (1, 3, 5), dict(eagle_config={TAPS: [0, 2, 4]}), id="specforge"),
        pytest.param("qwen3.5-moe", (2, 3, 3), dict(fc_norm=True, norm_output=True), id="eagle3.1"),
        pytest.param(
            "qwen3",
            (0, 2, 4),
            dict(speculators=True, model_type="qwen3", norm_before_residual=True, norm_before_fc=True)
            | {TAPS: [0, 2, 4]},
            id="speculators",
        ),
    ],
)
def test_eagle3_logits(targets, tmp_path, monkeypatch, family, layers, options):
    (folder, target), weights = targets(family), random_eagle(**options)
    weights.keep_tokens(KEPT_TOKENS, VOCAB)
    engine = start_with(folder, "eagle3", save_eagle(tmp_path, weights, **options))

    def reference(tokens, count):
        return eagle_draft_logits(weights, target, layers, tokens, **options)

    assert worst_draft_error(engine, monkeypatch, PROMPT, 6, reference) < 1e-3


SLIDING = dict(layer_types=["sliding_attention", FULL], use_sliding_window=True, sliding_window=8)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"),
    [
        case("qwen3", {}, on_gpu=True, id="authors"),
        pytest.param("qwen3.5-moe", SLIDING, id="sliding"),
        pytest.param("gpt-oss", dict(speculators=True, draft_vocab_size=len(KEPT_TOKENS)), id="speculators"),
    ],
)
def test_dflash_logits(targets, tmp_path, monkeypatch, family, options):
    (folder, target), weights = targets(family), random_dflash()
    if "draft_vocab_size" in options:
        weights["lm_head.weight"] = torch.randn(len(KEPT_TOKENS), HIDDEN) * 0.1
        weights.keep_tokens(KEPT_TOKENS, VOCAB)
    engine = start_with(folder, "dflash", save_dflash(tmp_path, weights, **options))

    def reference(tokens, count):
        aux, windows = tapped(target, [tokens[:-1]], (1, 3)), (options.get("sliding_window"), None)
        return dflash_logits(weights, target, aux, torch.tensor(tokens[-1:]), count, windows)[0]

    assert worst_draft_error(engine, monkeypatch, PROMPT, 8, reference) < 1e-3


@pytest.mark.parametrize(
    ("method", "config", "how", "cause"),
    [
        ("eagle3", {TAPS: [2, 47, 91]}, {}, "needs a model of 91 layers or more, not 6"),
        ("eagle3", dict(eagle_config=dict(use_aux_hidden_state=False)), {}, "use_aux_hidden_state"),
        ("eagle3", dict(hidden_size="wide"), {}, "config of the draft head .* is not valid"),
        ("dflash", dict(num_target_layers=36), {}, "is for a model of 36 layers, not 6"),
        ("dflash", {}, dict(num_speculative_tokens=4), "at most 3, to fit the block"),
        ("dflash", dict(dflash_config={}), {}, "is not a DFlash head"),
        ("dflash", dict(block_size="big"), {}, "is not a DFlash head: .*block_size"),
        ("dflash", dict(sample_from_anchor=True), {}, "sample_from_anchor is not supported"),
        ("dflash", dict(dflash_config=dict(mask_token_id=99, target_layer_ids=[0, 1])), {}, "mask_token_id"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(targets, tmp_path, method, config, how, cause):
    head = (write_head if method == "eagle3" else write_dflash)(tmp_path, **config)
    with pytest.raises(ConfigError, match=cause):
        start_with(targets("qwen3")[0], method, head, **how)


@pytest.mark.skipif(not DATA, reason="needs drafter-configs/ in PACELINE_TEST_DATA")
@pytest.mark.parametrize(
    ("name", "num_target_layers", "layers"),
    [
        ("gpt-oss-20B-eagle3", 24, [2, 12, 22]),
        ("qwen3-235B-A22B-eagle3", 94, [2, 47, 91]),
        ("qwen3-30B-A3B-eagle3.1", 48, [2, 24, 45]),
        ("qwen3-8b-dflash", 36, [2, 10, 18, 26, 34]),
        ("qwen3.5-35b-a3b-dflash", 40, [2, 11, 20, 29, 38]),
    ],
)
def test_specforges_configs_load(tmp_path, name, num_target_layers, layers):
    """With dummy weights and narrow layers. The method follows from the head's name."""
    config = json.loads(Path(DATA, "drafter-configs", f"{name}.json").read_text())
    narrow = dict(hidden_size=64, intermediate_size=32, num_attention_heads=2, num_key_value_heads=1)
    target = narrow | dict(model_type="llama", architectures=["LlamaForCausalLM"], max_position_embeddings=64)
    target |= dict(num_hidden_layers=num_target_layers, vocab_size=config["vocab_size"])
    for folder, fields in ("model", target), (name, config | narrow):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "config.json").write_text(json.dumps(fields))
    drafts = dict(model=str(tmp_path / name))
    engine = start(str(tmp_path / "model"), load_format="dummy", speculative_config=drafts)
    assert engine.info.speculation in name and engine._executor._drafter.head.aux_layer_ids == layers
