"""Files that each format's own library wrote (ci/write_formats.py), against what that library dequantises."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_checkpoints import (
    QUANTIZED,
    case,
    config_of,
    copy_of_quantized,
    prompt_logprobs,
    quantized_errors,
)
from tiny_models import reference_logprobs
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.layers.attention.paged import Attention, CacheSpec
from paceline.layers.linear import load_linear
from paceline.layers.linear.gemm import MixedFormatLinear
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import read_model_config
from paceline.weights.source import Source
from paceline_kernels.quant.layout import dequantize, quantize

FOLDERS = sorted(QUANTIZED.iterdir())
REAL = (
    sorted(Path(os.environ["SMOLLM2_FORMATS"]).glob("*/expected.safetensors"))
    if "SMOLLM2_FORMATS" in os.environ
    else []
)
each_folder = pytest.mark.parametrize(
    "folder",
    FOLDERS + [path.parent for path in REAL],
    ids=lambda folder: f"{folder.parent.name}/{folder.name}",
)
GPU_FORMATS = {"compressed-fp8-channel", "awq-experts", "modelopt-mixed-experts", "modelopt-nvfp4-nemotron"}
ON_GPU = torch.cuda.is_available()


def source_of(folder, **settings):
    config = config_of(folder, **settings)
    return Source(open_checkpoint(config), config, torch.device("cuda" if ON_GPU else "cpu"), torch.float32)


@pytest.mark.slow
@each_folder
@pytest.mark.gpu
def test_every_matrix_is_what_its_library_dequantises(folder):
    expected, source = load_file(folder / "expected.safetensors"), source_of(folder)
    layers = [name.removesuffix(".shape") for name in expected if name.endswith(".shape")]
    assert layers
    for layer in layers:
        values = source.dequantized(layer, *expected[f"{layer}.shape"].tolist()).double().cpu()
        product = values @ torch.arange(values.shape[-1]).double().cos()
        assert_close(
            product.float(), expected[layer], rtol=1e-5, atol=1e-5, msg=lambda text, at=layer: f"{at}: {text}"
        )


@each_folder
@pytest.mark.slow
def test_the_cpu_kernels_match_transformers_on_the_dequantised_weights(folder):
    # Integer GEMMs quantise their inputs to 16 bits, which matters for SmolLM2's outlier activations.
    assert quantized_errors(folder, device="cpu").mean() < (3e-4 if folder in FOLDERS else 5e-3)


@pytest.mark.parametrize(
    "folder", [case(folder, id=folder.name, on_gpu=folder.name in GPU_FORMATS) for folder in FOLDERS]
)
@pytest.mark.slow
def test_the_gpu_layout_matches_transformers_on_the_dequantised_weights(folder):
    """Without a GPU, float16 makes the reference kernels run on the GPU's layout of the weights."""
    quantize_activations = ON_GPU and any(part in folder.name for part in ("fp8", "int8", "modelopt-mixed"))
    errors = quantized_errors(folder, dtype="float16")
    # Not the maximum, since rounding may send a token to another expert.
    assert errors.quantile(0.9) < (0.15 if quantize_activations else 8e-3)


def with_stacked_experts(folder, transposed):
    """Rewrite the block-FP8 fixture as Qwen3-VL-MoE is published, which is `transposed`."""

    def restack(tensors):
        experts = "model.layers.0.mlp.experts"
        for stack, projections in {
            "gate_up_proj": ("gate_proj", "up_proj"),
            "down_proj": ("down_proj",),
        }.items():
            for suffix in "", "_scale_inv":
                stacked = torch.stack(
                    [
                        torch.cat(
                            [tensors.pop(f"{experts}.{index}.{name}.weight{suffix}") for name in projections]
                        )
                        for index in range(3)
                    ]
                )
                tensors[f"{experts}.{stack}{suffix}"] = stacked.mT.contiguous() if transposed else stacked
        return tensors

    shutil.copy(QUANTIZED / "fp8-block-experts/expected.safetensors", folder)
    shutil.copy(QUANTIZED / "fp8-block-experts/config.json", folder)
    save_file(
        restack(load_file(QUANTIZED / "fp8-block-experts/model.safetensors")), folder / "model.safetensors"
    )
    return folder


@pytest.mark.parametrize("transposed", [False, True])
def test_block_fp8_experts_may_be_stacked(tmp_path, transposed):
    assert quantized_errors(with_stacked_experts(tmp_path, transposed), device="cpu").mean() < 3e-4


def test_a_block_of_scales_may_not_span_gate_and_up_rows(tmp_path):
    weights = with_stacked_experts(tmp_path, transposed=False) / "model.safetensors"
    name = "model.layers.0.mlp.experts.gate_up_proj_scale_inv"
    save_file(load_file(weights) | {name: torch.ones(3, 3, 2)}, weights)
    with pytest.raises(ConfigError, match="spans both gate and up rows"):
        start_engine(config_of(tmp_path))


@pytest.mark.parametrize("family", ["llama", "qwen3-moe"])
@pytest.mark.parametrize(("name", "group"), [("fp8", None), ("int8", None), ("int4", 32)])
@pytest.mark.slow
def test_quantising_at_load_equals_rounding_each_projection(tiny_model, family, name, group):
    folder = tiny_model(family, **{"moe_intermediate_size": 96} if "moe" in family else {})
    model, prompt = AutoModelForCausalLM.from_pretrained(folder), list(range(3, 60))
    plain = reference_logprobs(model, prompt)
    for key, weight in model.named_parameters():
        if "proj" in key and weight.ndim > 1:
            weight.data = dequantize(quantize(weight.data.half(), name, group))
    config = config_of(Path(folder), quantization=name, dtype="float16")
    found = prompt_logprobs(config, prompt)
    error, unrounded = (
        (found - table[range(len(prompt) - 1), prompt[1:]]).abs().median()
        for table in (reference_logprobs(model, prompt), plain)
    )
    assert error < (2 if ON_GPU and not group else 0.2) * unrounded  # a GPU quantises activations too
    assert unrounded < {"fp8": 0.2, "int8": 0.06, "int4": 0.5}[name]


def test_layers_are_fused_when_their_layouts_allow():
    def qkv(name, **settings):
        source = source_of(QUANTIZED / name, dtype="float16", **settings) / "model.layers.0.self_attn"
        source = Source(**vars(source) | {"dtype": torch.float16})
        return load_linear(source, 64, {"q_proj": 64, "k_proj": 32, "v_proj": 32})

    weight = qkv("compressed-fp8-static").weight
    assert (weight.levels, weight.scales.shape, weight.group, weight.quantize_activations) == (
        "fp8",
        (128, 1),
        64,
        True,
    )
    weight = qkv("compressed-int4-experts", quantization="compressed-tensors").weight
    assert (weight.codes.shape, weight.scales.dtype, weight.offsets) == ((128, 32), torch.bfloat16, None)
    assert isinstance(qkv("compressed-mixed"), MixedFormatLinear)
    assert qkv("awq-experts", load_format="dummy").weight.levels == "int4"


def test_nvfp4_stays_four_and_a_half_bits_wide_when_layers_are_fused():
    source = source_of(QUANTIZED / "modelopt-nvfp4", dtype="float16") / "model.layers.0.self_attn"
    source = Source(**vars(source) | {"dtype": torch.float16})
    weight = load_linear(source, 64, {"q_proj": 64, "k_proj": 32, "v_proj": 32}).weight
    assert 8 * (weight.codes.nbytes + weight.scales.nbytes) == 4.5 * 128 * 64


def test_modelopts_scales_are_those_of_an_fp8_cache():
    folder, prefix = QUANTIZED / "modelopt-fp8", "model.layers.0.self_attn"
    attention = Attention(4, CacheSpec(2, 16), torch.empty(0), 1.0)
    attention.load_scales(source_of(folder, kv_cache_dtype="fp8") / prefix)
    stored = load_file(folder / "model.safetensors")
    expected = [stored[f"{prefix}.{of}_proj.{of}_scale"].item() for of in "kv"]
    assert attention.cache_scales.tolist() == expected != [1, 1]


def test_fbgemm_stores_what_compressed_tensors_does_for_each_channel():
    overrides = {"quantization_config": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}}
    assert (
        quantized_errors(QUANTIZED / "compressed-fp8-channel", device="cpu", hf_overrides=overrides).mean()
        < 3e-4
    )


def packed(**weights):
    scheme = {
        "targets": ["Linear"],
        "weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | weights,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": scheme},
    }


@pytest.mark.parametrize(
    ("settings", "asked", "message"),
    [
        ({"quant_method": "aqlm"}, None, "quantised with aqlm; paceline reads awq, "),
        ({"quant_method": "gptq", "bits": 3}, None, "gptq with bits 3 is not supported"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 96}, None, "group_size 96"),
        ({"quant_method": "awq", "group_size": 8}, None, "group_size 8"),
        (
            {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
            None,
            "checkpoint_format marlin",
        ),
        (
            {"quant_method": "gptq", "bits": 4},
            "awq",
            "quantization is awq, but .* already quantised with gptq",
        ),
        ({"quant_method": "gptq", "bits": 4, "adapter": {"name": "lora"}}, None, "gptq with adapter"),
        ({"quant_method": "awq", "version": "gemv"}, None, "version gemv"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "fmt e5m2"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, None, "load_in_8bit True"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, None, "bnb_4bit_quant_type fp4"),
        (packed() | {"format": "mxfp4-pack-quantized"}, None, "format mxfp4"),
        (packed(type="float"), None, "group_size 32"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, None, "modelopt with quant_algo NVFP4_AWQ"),
        (packed() | {"transform_config": {"config_groups": {}}}, None, "transform_config"),
        (packed(num_bits=2), None, "num_bits 2"),
        (packed() | {"config_groups": {"W8A8": ["Linear"]}}, None, "quantization_config .* is not valid"),
        (None, "gptq", "is not quantised, and only fp8, int8, int4"),
    ],
)
def test_what_cannot_be_read_is_refused_from_the_config_alone(tmp_path, settings, asked, message):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(ConfigError, match=message):
        read_model_config(EngineConfig(model=str(tmp_path), quantization=asked))


LAYER = "model.layers.0.self_attn.o_proj"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "tensor", "change", "message"),
    [
        ("awq-experts", "qzeros", None, f"has no tensor {LAYER}.qzeros"),
        ("awq-experts", "scales", lambda scales: scales[1:], rf"{LAYER}.scales .* shape \[1, 64\], but"),
        ("awq-experts", "qweight", torch.Tensor.long, f"{LAYER}.qweight holds torch.int64"),
        ("gptq-act-order", "g_idx", torch.zeros_like, "g_idx does not put 16 columns in each group"),
        ("compressed-fp8-channel", "weight_scale", None, f"{LAYER}.weight .* holds torch.float8_e4m3fn"),
        ("compressed-fp8-channel", "weight_scale", lambda scales: scales[1:], r"shape \[63, 1\]"),
        ("nf4", "weight.quant_state.bitsandbytes__nf4", lambda text: text[:9], "nf4 cannot be read"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, name, tensor, change, message):
    folder = copy_of_quantized(name, tmp_path)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    found = tensors.pop(f"{LAYER}.{tensor}")
    save_file(
        tensors | ({f"{LAYER}.{tensor}": change(found)} if change else {}), folder / "model.safetensors"
    )
    with pytest.raises(ConfigError, match=message):
        start_engine(config_of(folder))
