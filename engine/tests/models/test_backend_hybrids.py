"""Hybrids on transformers' code, with our recurrent kernels and states. With a GPU, they run on it."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny_checkpoints import case
from tiny_engines import TOLERANCE, prompts, start, worst_error
from tiny_hybrids import COMMON, DENSE, HYBRIDS, TEXT, randomize, swap_restored_states, two_turns
from tiny_models import NO_SPECIAL_IDS, greedy, run

from paceline.config import ConfigError, EngineConfig
from paceline.models.transformers_backend import recurrence
from paceline.models.transformers_backend.probe import probe_model
from paceline.models.transformers_backend.swaps import GatedNormSwap

pytestmark = pytest.mark.slow

MAMBA2 = {name: value for name, value in COMMON.items() if name != "layer_types"} | DENSE
MAMBA2 |= dict(mamba_n_heads=4, mamba_d_head=32, mamba_d_state=16, mamba_chunk_size=16)
MODELS = {
    "olmo-hybrid": ("OlmoHybrid", TEXT | DENSE | dict(linear_allow_neg_eigval=True)),
    "bamba": ("Bamba", MAMBA2 | dict(attn_layer_indices=[2])),
    # Attention and Mamba-2 side by side in every layer, with multipliers all around.
    "falcon-h1": (
        "FalconH1",
        MAMBA2 | dict(mamba_d_ssm=128, ssm_in_multiplier=0.7, ssm_multipliers=[0.5, 0.9, 1.2, 0.8, 1.1]),
    ),
    # One attention block, whose weights several layers share.
    "zamba2": (
        "Zamba2",
        dict(vocab_size=512, hidden_size=64, num_attention_heads=4, n_mamba_heads=4, mamba_d_state=16)
        | dict(
            num_hidden_layers=4, layers_block_type=["mamba", "hybrid"] * 2, chunk_size=16, adapter_rank=16
        ),
    ),
    **{name: HYBRIDS[name] for name in ("qwen3.5", "qwen3-next", "lfm2", "nemotron-h", "granite4-moe")},
}


def config_of(name):
    family, fields = MODELS[name]
    return getattr(transformers, f"{family}Config")(**fields | NO_SPECIAL_IDS)


def write(name, folder):
    torch.manual_seed(0)
    randomize(transformers.AutoModelForCausalLM.from_config(config_of(name))).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    "name",
    [
        *(case(name, on_gpu=True) for name in ("olmo-hybrid", "bamba")),
        *(pytest.param(name, marks=pytest.mark.nightly) for name in list(MODELS)[2:]),
    ],
)
def test_matches_transformers_through_odd_chunks_and_prefix_hits(name, tmp_path, caplog):
    folder = write(name, tmp_path)
    engine = start(folder, model_impl="transformers", max_num_batched_tokens=37, queue_depth=2)
    error, hits = two_turns(engine, folder)
    assert error < TOLERANCE and hits == [16, 16, 48, 64]
    assert "without CUDA graphs" not in caplog.text and "runs without them" not in caplog.text


def test_olmo_hybrid_as_published_has_convolutions_of_unequal_widths(tmp_path):
    folder, sent = write("olmo-hybrid", tmp_path), prompts(20)
    tensors = load_file(tmp_path / "model.safetensors")
    for first in [name for name in tensors if "q_conv1d" in name]:
        names = [first.replace("q_conv1d", f"{part}_conv1d") for part in "qkv"]
        pieces = torch.cat([tensors[name] for name in names]).split([32, 32, 128])
        tensors |= {name: piece.clone() for name, piece in zip(names, pieces, strict=True)}
    save_file(tensors, tmp_path / "model.safetensors")
    assert worst_error(folder, sent, run(start(folder), greedy(sent, 3, logprobs=0))) < TOLERANCE


@pytest.mark.parametrize("name", ["olmo-hybrid", "nemotron-h"])
def test_the_gated_norm_is_swapped(name):
    swaps = probe_model(config_of(name), EngineConfig(model="unused")).swaps
    expected = {"olmo-hybrid": [(None, torch.nn.functional.silu)] * 3, "nemotron-h": [(64, None)] * 2}
    found = [(swap.group_size, swap.activation) for swap in swaps if isinstance(swap, GatedNormSwap)]
    assert found == expected[name]


@pytest.mark.nightly
def test_a_stale_state_is_noticed(tmp_path, monkeypatch):
    swap_restored_states(monkeypatch)
    folder, sent = write("olmo-hybrid", tmp_path), prompts(40, 39)
    engine = start(folder)
    assert worst_error(folder, sent, run(engine, greedy(sent, 3, logprobs=0))) < TOLERANCE
    assert worst_error(folder, sent, run(engine, greedy(sent, 3, logprobs=0))) > 20 * TOLERANCE


@pytest.mark.parametrize("name", ["olmo-hybrid", "bamba"])
def test_the_check_at_start_covers_the_recurrence(name, monkeypatch):
    scan = recurrence._Scan._scan
    monkeypatch.setattr(
        recurrence._Scan, "_scan", lambda self, inputs, gates, *rest: scan(self, inputs, 0.9 * gates, *rest)
    )
    with pytest.raises(ConfigError, match="a state that our kernels lack"):
        probe_model(config_of(name), EngineConfig(model="unused"))
