"""Draft heads on the engine's GPU path without a GPU: Triton kernels, and steps padded to a graph's shape."""

from contextlib import contextmanager

import pytest
import torch
from draft_logits import worst_draft_error
from plain_layers import tapped
from tiny_dflash import dflash_logits, random_dflash, save_dflash, write_dflash
from tiny_eagle import HIDDEN, VOCAB, write_head
from tiny_engines import Rerun, prompts, start
from tiny_models import write_tiny_model
from tiny_mtp import load_reference_mtp, mtp_draft_logits, write_with_mtp
from transformers import AutoModelForCausalLM
from triton.runtime.interpreter import InterpretedFunction

from paceline_kernels.gpu import INTERPRETED
from paceline_kernels.launch import compile_only

pytestmark = [
    pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # padding holds NaN
]


def start_padded(folder, **drafts):
    drafts |= dict(adaptive=False, lm_head_quantization="none")
    engine, graphs = (
        start(folder, speculative_config=drafts, max_num_seqs=2, max_num_batched_tokens=16),
        Rerun(),
    )
    engine._executor.capture_graphs(graphs)
    return engine, graphs


@pytest.mark.nightly
@pytest.mark.parametrize("family", ["qwen3.5", "deepseek-v3"])
def test_mtp_drafts_match_transformers(tmp_path, monkeypatch, family):
    folder = write_with_mtp(tmp_path, family)
    target, head = load_reference_mtp(folder)
    engine, graphs = start_padded(folder, method="mtp", num_speculative_tokens=2)
    error = worst_draft_error(
        engine, monkeypatch, *prompts(18), 4, lambda tokens, _: mtp_draft_logits(target, head, tokens)
    )
    assert error < 1e-3
    # A step replays the model, the sampler and the head's cache write. A draft replays two graphs more.
    assert graphs.replays == 3 * engine.stats().steps + 2 * engine.stats().draft_tokens


@pytest.mark.nightly
def test_dflash_drafts_match_a_plain_reading(tmp_path, monkeypatch):
    folder, weights = write_tiny_model(tmp_path / "model", "qwen3", vocab_size=VOCAB), random_dflash()
    target = AutoModelForCausalLM.from_pretrained(folder)
    head = save_dflash(tmp_path / "head", weights, target_layer_ids=(0, 1))
    engine, graphs = start_padded(folder, method="dflash", model=head)

    def reference(tokens, count):
        return dflash_logits(
            weights, target, tapped(target, [tokens[:-1]], (1, 2)), torch.tensor(tokens[-1:]), count
        )[0]

    assert worst_draft_error(engine, monkeypatch, list(range(14)), 5, reference) < 1e-3
    assert graphs.replays == 3 * engine.stats().steps + 2 * engine.stats().draft_rounds


@contextmanager
def unwritten_memory_poisoned():
    """Make `torch.empty` and its kin return the largest integer, or NaN."""
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_with_mtp(tmp_path_factory.mktemp("mtp"), "qwen3.5-moe", vocab_size=VOCAB, hidden_size=HIDDEN)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mtp", "eagle3", "dflash", "draft_model", "suffix", "ngram"])
def test_a_start_that_only_compiles_looks_up_no_unwritten_id(hybrid, tmp_path, monkeypatch, method):
    """On a GPU the first dummy runs launch no Triton kernel, and an id out of range would end the process."""
    writers = dict(eagle3=write_head, dflash=write_dflash, draft_model=lambda _: hybrid)
    drafter = writers[method](tmp_path) if method in writers else None
    runner = start_padded(hybrid, method=method, model=drafter, num_speculative_tokens=3)[0]._executor
    monkeypatch.setattr(InterpretedFunction, "run", lambda *_, **__: None)
    with compile_only(), unwritten_memory_poisoned(), torch.inference_mode():
        assert torch.empty(1, dtype=torch.int32) > VOCAB
        for num_tokens in runner._dummy_run_sizes():
            runner._dummy_run(num_tokens)
    assert runner._slots.tokens[runner._slots.scratch, 0] == 0  # which padding looks up
