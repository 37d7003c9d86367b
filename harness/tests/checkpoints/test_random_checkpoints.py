import json
import math
from pathlib import Path

import pytest

from paceline_bench.checkpoints.locate import load_vocabulary, model_config, weights_path, write_if_random
from paceline_bench.checkpoints.shapes import SHAPES
from paceline_bench.errors import BadInput
from paceline_bench.report.model_cost import ModelCost

TINY = SHAPES["tiny"] | {"vocab_size": 512}


def published(public_data, name):
    (folder,) = public_data.glob(f"model-configs*/{name}")
    return model_config(f"random:{folder}")


def shrunk(config):
    """Keep a published config's structure, at a size that loads in a moment."""
    text = config.get("text_config", config)
    sizes = {"num_hidden_layers": 6, "hidden_size": 128, "intermediate_size": 128, "vocab_size": 512}
    sizes |= {"moe_intermediate_size": 128, "num_experts": 16, "num_attention_heads": 8}
    sizes |= {"num_key_value_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
    text |= {key: size for key, size in sizes.items() if text.get(key)}
    text["layer_types"] = text["layer_types"][:6]
    vision = config["vision_config"]
    vision |= {"depth" if "depth" in vision else "num_hidden_layers": 1, "intermediate_size": 64}
    vision |= {"hidden_size": 64, "position_embedding_size": 16}
    return config


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Qwen3.5-35B-A3B", "gemma-4-26B-A4B"])
def test_transformers_runs_a_random_checkpoint_and_misses_no_weight(public_data, tmp_path, name):
    import torch
    import transformers

    from paceline_bench.checkpoints.write_random import write_checkpoint

    write_checkpoint(shrunk(published(public_data, name)), tmp_path)
    loader = transformers.AutoModelForImageTextToText
    model, found = loader.from_pretrained(tmp_path, output_loading_info=True, dtype=torch.float32)
    assert not any(found.values())
    ids = transformers.AutoTokenizer.from_pretrained(tmp_path)(" a ab b", return_tensors="pt").input_ids
    logits = model(input_ids=ids).logits
    assert ids.shape == (1, 3) and logits.isfinite().all() and logits.std() > 0.01


@pytest.mark.slow
def test_qwen3_5_has_its_published_size_and_a_roofline_that_agrees(public_data):
    from paceline_bench.checkpoints.write_random import plan_checkpoint

    config = published(public_data, "Qwen3.5-9B")
    sizes = {entry.name: math.prod(entry.spec.shape) for entry in plan_checkpoint(config)}
    assert sum(sizes.values()) == pytest.approx(9.65e9, rel=1e-3)
    assert sum(name.startswith("mtp.") for name in sizes) == 15
    in_layers = sum(size for name, size in sizes.items() if name.startswith("model.language_model.layers."))
    cost = ModelCost.from_config(config)
    assert cost.active_weights == pytest.approx(in_layers, rel=1e-3)
    assert (cost.state_bytes, cost.keys_seen(1)) == (48 << 20, 8)


@pytest.mark.parametrize("name", ["NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", "Qwen3.6-35B-A3B-NVFP4"])
def test_a_model_that_is_not_understood_has_no_roofline(public_data, name):
    with pytest.raises(KeyError):
        ModelCost.from_config(published(public_data, name))


def test_a_path_names_one_checkpoint_until_its_config_is_edited(tmp_path):
    (config := tmp_path / "config.json").write_text(json.dumps(TINY))
    first = weights_path(f"random:{tmp_path}")
    assert weights_path(f"random:{config}") == first
    assert load_vocabulary(f"random:{tmp_path}").tokenizer.get_vocab_size() == 512
    config.write_text(json.dumps(TINY | {"num_hidden_layers": 3}))
    assert weights_path(f"random:{tmp_path}") != first


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "has no config.json"), ([], "is not a model's config"), ({"model_type": "llama"}, "vocab_size")],
)
def test_a_folder_without_a_usable_config_is_refused(tmp_path, contents, message):
    if contents is not None:
        (tmp_path / "config.json").write_text(json.dumps(contents))
    with pytest.raises(BadInput, match=message):
        write_if_random(f"random:{tmp_path}")


@pytest.mark.nightly
def test_a_folder_is_written_with_its_own_template_and_modelopt_settings(tmp_path, monkeypatch):
    monkeypatch.setenv("BENCH_CACHE", str(tmp_path / "cache"))
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    write_if_random(f"random:{tmp_path}")
    folder = Path(weights_path(f"random:{tmp_path}"))
    assert (folder / "chat_template.jinja").read_text() == "{{ messages }}"
    assert "layers.0.mlp.up_proj.weight_scale_2" in (folder / "model.safetensors.index.json").read_text()
