"""Checkpoints and settings that cannot run are refused with their cause."""

import json
import shutil
from pathlib import Path

import pytest
from tiny_models import greedy, run

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model(), tmp_path / "model"))


def start(folder, **settings):
    return start_engine(EngineConfig(model=str(folder), **dict(num_gpu_blocks_override=64) | settings))


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3."),
        ({"num_hidden_layers": 2}, "does not account for, such as model.layers.2."),
        (
            {"intermediate_size": 128},
            r"gate_proj.weight in .* has shape \[160, 96\], but the config implies \[128, 96\]",
        ),
        ({"architectures": ["MambaForCausalLM"]}, "architecture MambaForCausalLM is not supported"),
        ({"model_type": "lama"}, "model_type"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "type dynamic"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
    ],
)
def test_a_config_that_does_not_fit(folder, overrides, message):
    with pytest.raises(ConfigError, match=message):
        start(folder, hf_overrides=overrides)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(max_model_len=257), "the model takes 256 tokens"),
        (dict(max_model_len=200, num_gpu_blocks_override=2, block_size=16), "holds only 32 tokens"),
        (dict(num_gpu_blocks_override=None, kv_cache_memory_bytes=100), "no memory is left"),
        (dict(block_size=24), "power of two"),
        (dict(max_num_seqs=0), "max_num_seqs must be at least 1"),
        (dict(max_num_batched_tokens=70_000), "at most 65535"),
        (dict(dtype="int4"), "dtype must be one of"),
    ],
)
def test_settings_that_cannot_work(folder, settings, message):
    with pytest.raises(ConfigError, match=message):
        start(folder, **settings)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-00002-of-00003.safetensors"]
)
@pytest.mark.parametrize("damage", ["truncated", "missing"])
def test_a_damaged_file_is_named(folder, name, damage):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage == "truncated":
        (folder / name).write_bytes(data[: len(data) // 2])
    with pytest.raises(ConfigError, match=name.removesuffix(".index.json")):
        start(folder)


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(folder, caplog):
    assert start(folder, num_gpu_blocks_override=4, block_size=16).info.max_model_len == 64
    assert "max_model_len is that, not 256" in caplog.text


def test_dummy_weights_need_only_a_config_and_follow_the_seed(folder):
    for path in folder.glob("model*"):
        path.unlink()
    loops = [start(folder, load_format="dummy", seed=seed) for seed in (0, 0, 1)]
    first, same, other = (run(loop, greedy([[1, 2, 3]], 4, logprobs=0))[0]["logprobs"] for loop in loops)
    assert first == same != other


def test_rope_keys_from_before_transformers_5_mean_the_same(folder):
    request = greedy([list(range(60))], 2, logprobs=0)
    expected = run(start(folder), request)[0]["logprobs"]
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    assert run(start(folder), request)[0]["logprobs"] == expected
