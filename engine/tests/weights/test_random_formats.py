"""The harness writes random checkpoints in each format without the engine, which must read them."""

import json

import pytest
import torch
from safetensors.torch import load_file
from tiny_checkpoints import QUANTIZED, config_of, prompt_logprobs

from paceline.weights.loader import open_checkpoint
from paceline.weights.source import Source
from paceline_bench.checkpoints.shapes import SHAPES
from paceline_bench.checkpoints.write_random import write_checkpoint

SMALL = {"num_hidden_layers": 1, "hidden_size": 128, "num_attention_heads": 4, "vocab_size": 512}
MOE = SHAPES["qwen3-30b-a3b"] | SMALL | {"num_experts": 8, "moe_intermediate_size": 128}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}


def compressed(storage, **weights):
    groups = {"all": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": storage, "config_groups": groups}


FORMATS = {
    "fp8-block": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    "fp8-static": {"quant_method": "fp8", "weight_block_size": None, "activation_scheme": "static"},
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 32},
    "modelopt": {"quant_method": "modelopt", "quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
    "compressed-fp8": compressed("float-quantized", type="float", strategy="channel"),
    "compressed-int4": compressed(
        "pack-quantized", num_bits=4, strategy="group", group_size=32, symmetric=False
    ),
    "compressed-nvfp4": compressed("nvfp4-pack-quantized", **NVFP4),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_a_random_quantised_checkpoint_has_centred_weights_of_the_usual_size(tmp_path, name):
    write_checkpoint(MOE | {"quantization_config": FORMATS[name]}, tmp_path)
    config = config_of(tmp_path)
    source = Source(open_checkpoint(config), config, torch.device("cpu"), torch.float32) / "model.layers.0"
    assert source.quantized("mlp.experts.7.down_proj", 128, 128) and not source.quantized("mlp.gate", 8, 128)
    weight = source.dequantized("self_attn.q_proj", 512, 128)
    assert 0.016 < weight.std() < 0.025 and weight.mean().abs() < 5e-4
    assert prompt_logprobs(config, list(range(8))).isfinite().all()


def layout(folder):
    tensors = {
        name: tensor for path in folder.glob("model*.safetensors") for name, tensor in load_file(path).items()
    }
    # Publishers differ in the width of their floats.
    return {
        name: (tensor.shape, (tensor.itemsize > 1 and tensor.is_floating_point()) or tensor.dtype)
        for name, tensor in tensors.items()
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        *("modelopt-fp8", "modelopt-nvfp4", "modelopt-mixed-experts", "compressed-nvfp4-experts"),
        *("compressed-fp8-static", "compressed-fp8-block", "compressed-int8", "compressed-mixed"),
        *("fp8-block-experts", "awq-experts", "gptq-asymmetric", "mxfp4", "modelopt-nvfp4-nemotron"),
    ],
)
def test_a_random_checkpoint_has_the_tensors_that_the_formats_own_library_wrote(tmp_path, name):
    config = json.loads((QUANTIZED / name / "config.json").read_text())
    write_checkpoint(config | {"vocab_size": 512}, tmp_path)
    ours, theirs = layout(tmp_path), layout(QUANTIZED / name)
    assert ours.keys() == theirs.keys()
    assert {key for key in ours if ours[key] != theirs[key]} <= {
        "model.embed_tokens.weight",
        "backbone.embeddings.weight",
        "lm_head.weight",
    }
