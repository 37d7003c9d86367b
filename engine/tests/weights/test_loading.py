"""Checkpoints as people have them: each runs rightly, or is refused with its cause."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from tiny_checkpoints import logprob_error, rewritten, start_small
from tiny_eagle import write_head
from tiny_engines import TOLERANCE
from tiny_models import YARN, greedy, run

from paceline.config import ConfigError, EngineConfig
from paceline.weights.model_config import read_model_config

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model(), tmp_path / "model"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"num_hidden_layers": 4}, "has no tensor model.layers.3."),
        ({"num_hidden_layers": 2}, "does not account for, such as model.layers.2."),
        (
            {"intermediate_size": 128},
            r"gate_proj.weight in .* has shape \[160, 96\], but the config implies \[128, 96\]",
        ),
        ({"architectures": ["RwkvForCausalLM"]}, "architecture RwkvForCausalLM is not supported"),
        ({"model_type": "lama"}, "model_type"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"sliding_window": "wide"}, "sliding_window is 'wide'"),
        ({"num_local_experts": -1}, "num_local_experts is -1"),
        ({"hidden_act": "relu"}, "activation relu"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "type dynamic"),
        ({"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, "RoPE parameter extrapolation_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is not supported for llama"),
        ({"is_causal": False}, "is_causal False"),
        ({"use_bidirectional_attention": True}, "use_bidirectional_attention True"),
        ({"layer_types": ["chunked_attention"] * 3}, "layer_types has chunked_attention"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"sliding_window": -1}, "sliding_window is -1"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantised with hqq"),
    ],
)
def test_a_config_that_does_not_fit(folder, overrides, message):
    with pytest.raises(ConfigError, match=message):
        start_small(folder, hf_overrides=overrides)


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
        start_small(folder, **settings)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors.index.json", "model-00002-of-00003.safetensors"]
)
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (None, "No such file|has no"),
        (lambda data: data[: len(data) // 2], "not valid JSON|truncated"),
        (lambda data: b"", "empty"),
        (lambda data: b"[]", "JSON object|damaged"),
        (lambda data: POINTER, "Git LFS pointer"),
        (lambda data: (1 << 62).to_bytes(8, "little") + data[8:], "not valid JSON|damaged"),
    ],
)
def test_a_damaged_file_is_named(folder, name, damage, cause):
    data = (folder / name).read_bytes()
    (folder / name).unlink()
    if damage:
        (folder / name).write_bytes(damage(data))
    with pytest.raises(ConfigError, match=cause) as refusal:
        start_small(folder)
    assert name in str(refusal.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_a_path_of_any_letters(folder, tiny_model, encoding):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    assert logprob_error(folder.rename(folder.with_name("模型 é: [1]")), tiny_model()) < TOLERANCE


def test_one_file_outranks_the_shards_of_an_earlier_save(folder, tiny_model):
    rewritten(tiny_model(), folder, lambda tensors: {name: -value for name, value in tensors.items()})
    assert logprob_error(folder) < TOLERANCE


@pytest.mark.parametrize("model_impl", ["paceline", pytest.param("transformers", marks=pytest.mark.slow)])
def test_a_stored_head_outranks_a_config_that_ties_it(tiny_model, tmp_path, model_impl):
    rewritten(tiny_model(), tmp_path, dict)
    tied = dict(model_impl=model_impl, hf_overrides=dict(tie_word_embeddings=True))
    assert logprob_error(tmp_path, **tied) < TOLERANCE


@pytest.mark.parametrize("old, new", [("model.embed_tokens", "lm_head"), ("model.", "")])
def test_a_tied_model_under_other_names(tiny_model, tmp_path, old, new):
    original = tiny_model("qwen2")
    rewritten(original, tmp_path, lambda tensors: {key.replace(old, new): tensors[key] for key in tensors})
    assert logprob_error(tmp_path, original) < TOLERANCE


def test_an_eagle_head_may_bring_its_own_embedding(tiny_model, tmp_path):
    table = torch.randn(512, 96)
    rewritten(
        write_head(tmp_path), tmp_path / "own", lambda tensors: tensors | {"embed_tokens.weight": table}
    )
    drafts = dict(method="eagle3", model=str(tmp_path / "own"), num_speculative_tokens=1)
    loop = start_small(tiny_model(), device="cpu", speculative_config=drafts)
    assert torch.equal(loop._executor._drafter.head.vocabulary.embed(torch.arange(512)), table)


def test_a_window_that_is_switched_off_is_not_used(folder):
    assert logprob_error(folder, hf_overrides=dict(sliding_window=8, use_sliding_window=False)) < TOLERANCE


def test_cache_scales_for_each_head_are_refused(tiny_model, tmp_path):
    scales = {"model.layers.0.self_attn.k_scale": torch.ones(2)}
    with pytest.raises(ConfigError, match=r"k_scale in .* has shape \[2\]"):
        start_small(rewritten(tiny_model(), tmp_path, scales.__or__), kv_cache_dtype="fp8")


@pytest.mark.parametrize("name", ["/no/such/folder", "a\0b", "x" * 5000], ids=["absent", "nul", "long"])
def test_a_path_that_is_no_folder(name):
    with pytest.raises(ConfigError, match="no folder has that path"):
        start_small(name)


def test_a_file_in_place_of_its_folder(tiny_model):
    with pytest.raises(ConfigError, match=r"config\.json is a file: name the folder"):
        start_small(f"{tiny_model()}/config.json")


def test_mla_refuses_a_sliding_window(tiny_model):
    with pytest.raises(ConfigError, match="sliding window is not supported with latent attention"):
        start_small(tiny_model("deepseek-v3"), hf_overrides=dict(sliding_window=256))


def test_gemma_refuses_float16(tiny_model):
    with pytest.raises(ConfigError, match="use --dtype bfloat16"):
        start_small(tiny_model("gemma3"), dtype="float16")


@pytest.mark.slow
def test_yarns_attn_factor_scales_the_rotation(tiny_model, tmp_path):
    """These are the numbers of DeepSeek-R1-0528-Qwen3-8B, whose factor cancels YaRN's own gain."""
    folder = rewritten(tiny_model("qwen3-yarn"), tmp_path, dict)
    config = json.loads((folder / "config.json").read_text())
    config["rope_parameters"]["attention_factor"] = 1.0
    (folder / "config.json").write_text(json.dumps(config))
    assert (
        logprob_error(folder, hf_overrides=dict(rope_scaling=YARN | dict(attn_factor=0.87824885))) < TOLERANCE
    )


def test_longrope_takes_its_long_factors_only_when_the_context_needs_them(tiny_model):
    folder = tiny_model("phi4-mini", original_max_position_embeddings=32)
    assert start_small(folder).info.max_model_len == 32
    assert logprob_error(folder, max_model_len=64) < TOLERANCE


@pytest.mark.parametrize(
    ("overrides", "longest"),
    [
        (dict(rope_scaling=YARN | dict(original_max_position_embeddings=128)), 512),
        (dict(dual_chunk_attention_config=dict(chunk_size=100)), 100),
    ],
)
def test_the_longest_context_follows_the_config(folder, overrides, longest):
    with pytest.raises(ConfigError, match=f"the model takes {longest} tokens"):
        start_small(folder, hf_overrides=overrides, max_model_len=longest + 1)


LINEAR = dict(rope_type="linear", factor=2.0)


@pytest.mark.parametrize(
    "stored", [dict(rope_theta=5e5, rope_scaling=LINEAR), dict(rope_parameters=LINEAR | dict(rope_theta=5e5))]
)
@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (dict(rope_scaling=LINEAR | dict(factor=3.0)), (5e5, 3.0)),
        (dict(rope_parameters=LINEAR | dict(factor=3.0)), (5e5, 3.0)),
        (dict(rope_parameters=LINEAR | dict(rope_theta=7.0)), (7.0, 2.0)),
        (dict(rope_scaling=None), (5e5, None)),
        (dict(rope_theta=7.0), (7.0, 2.0)),
    ],
)
def test_a_rope_override_changes_only_what_it_names(tmp_path, stored, overrides, expected):
    (tmp_path / "config.json").write_text(json.dumps(dict(model_type="llama") | stored))
    config = EngineConfig(model=str(tmp_path), hf_overrides=overrides)
    rope = read_model_config(config).rope_parameters
    assert (rope["rope_theta"], rope.get("factor")) == expected


def test_the_context_shrinks_to_the_cache_unless_it_was_asked_for(folder, caplog):
    assert start_small(folder, num_gpu_blocks_override=4, block_size=16).info.max_model_len == 64
    assert "max_model_len is that, not 256" in caplog.text


def test_dummy_weights_need_only_a_config_and_follow_the_seed(folder):
    for path in folder.glob("model*"):
        path.unlink()
    loops = [start_small(folder, load_format="dummy", seed=seed) for seed in (0, 0, 1)]
    first, same, other = (run(loop, greedy([[1, 2, 3]], 4, logprobs=0))[0]["logprobs"] for loop in loops)
    assert first == same != other


def test_rope_keys_from_before_transformers_5_mean_the_same(folder):
    request = greedy([list(range(60))], 2, logprobs=0)
    expected = run(start_small(folder), request)[0]["logprobs"]
    config = json.loads((folder / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (folder / "config.json").write_text(json.dumps(config))
    assert run(start_small(folder), request)[0]["logprobs"] == expected
