"""Files that each format's own library wrote (ci/write_formats.py), against what that library restores."""

import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import greedy, reference_logprobs, run
from tokenizers import Tokenizer
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from paceline import LLM, SamplingParams
from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.layers.linear import SplitLinear, load_linear
from paceline.weights.checkpoint import open_checkpoint
from paceline.weights.gguf.header import MOST_BYTES, Header
from paceline.weights.gguf.tokenizer import write_assets
from paceline.weights.model_config import read_model_config
from paceline.weights.source import Source
from paceline_kernels.quant.layout import dequantize, quantize

TINY = Path(__file__).parents[1] / "quantized"
FOLDERS = sorted(TINY.iterdir())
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
ON_GPU = torch.cuda.is_available()


def config_of(folder, **settings):
    model = next(folder.glob("*.gguf"), folder)
    return EngineConfig(
        model=str(model), num_gpu_blocks_override=8, max_num_seqs=2, max_model_len=64, **settings
    )


def source_of(folder, **settings):
    config = config_of(folder, **settings)
    return Source(open_checkpoint(config), config, torch.device("cuda" if ON_GPU else "cpu"), torch.float32)


def prompt_logprobs(config, prompt):
    (reply,) = run(start_engine(config), greedy([prompt], 2, prompt_logprobs=0))
    return torch.tensor([score.logprob for score in reply["started"].prompt_logprobs])


def errors(folder, **settings):
    expected = load_file(folder / "expected.safetensors")
    return (
        prompt_logprobs(config_of(folder, **settings), expected["prompt"].tolist()) - expected["logprobs"]
    ).abs()


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: Path(shutil.copytree(TINY / name, tmp_path / name))


@each_folder
def test_every_matrix_is_what_its_library_restores(folder):
    expected, source = load_file(folder / "expected.safetensors"), source_of(folder)
    layers = [name.removesuffix(".shape") for name in expected if name.endswith(".shape")]
    assert layers
    for layer in layers:
        values = source.values(layer, *expected[f"{layer}.shape"].tolist()).double().cpu()
        product = values @ torch.arange(values.shape[-1]).double().cos()
        assert_close(
            product.float(), expected[layer], rtol=1e-5, atol=1e-5, msg=lambda text, at=layer: f"{at}: {text}"
        )


@each_folder
@pytest.mark.slow
def test_the_cpu_kernels_match_transformers_on_the_restored_weights(folder):
    # Integer products round their inputs to 16 bits, which SmolLM2's outliers feel.
    assert errors(folder, device="cpu").mean() < (3e-4 if folder in FOLDERS else 5e-3)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.slow
def test_the_gpu_layout_matches_transformers_on_the_restored_weights(folder):
    """With no GPU, 16-bit arithmetic takes the same weights to the twins."""
    rounds_inputs = ON_GPU and ("fp8" in folder.name or "int8" in folder.name)
    assert errors(folder, dtype="float16").quantile(0.9) < (
        0.15 if rounds_inputs else 8e-3
    )  # a router may flip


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
    assert error < (2 if ON_GPU and not group else 0.2) * unrounded  # a GPU rounds the inputs too
    assert unrounded < {"fp8": 0.2, "int8": 0.06, "int4": 0.5}[name]


def test_layers_are_fused_when_their_layouts_allow():
    def qkv(name, **settings):
        source = source_of(TINY / name, dtype="float16", **settings) / "model.layers.0.self_attn"
        source = Source(**vars(source) | {"dtype": torch.float16})
        return load_linear(source, 64, {"q_proj": 64, "k_proj": 32, "v_proj": 32})

    weight = qkv("compressed-fp8-static").weight
    assert (weight.levels, weight.scales.shape, weight.group, weight.rounds_inputs) == (
        "fp8",
        (128, 1),
        64,
        True,
    )
    weight = qkv("compressed-int4-experts", quantization="compressed-tensors").weight
    assert (weight.codes.shape, weight.scales.dtype, weight.offsets) == ((128, 32), torch.bfloat16, None)
    assert isinstance(qkv("compressed-mixed"), SplitLinear)
    assert qkv("awq-experts", load_format="dummy").weight.levels == "int4"


def test_fbgemm_stores_what_compressed_tensors_does_for_each_channel():
    overrides = {"quantization_config": {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}}
    assert errors(TINY / "compressed-fp8-channel", device="cpu", hf_overrides=overrides).mean() < 3e-4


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
        (packed() | {"format": "nvfp4-pack-quantized"}, None, "format nvfp4"),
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
def test_a_missing_or_misshapen_tensor_is_named(copy_of, name, tensor, change, message):
    folder = copy_of(name)
    tensors = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    found = tensors.pop(f"{LAYER}.{tensor}")
    save_file(
        tensors | ({f"{LAYER}.{tensor}": change(found)} if change else {}), folder / "model.safetensors"
    )
    with pytest.raises(ConfigError, match=message):
        start_engine(config_of(folder))


def with_setting(data, key, kind, value):
    """It comes first, beside a filler that keeps the tensors aligned."""

    def entry(key, kind, value):
        return struct.pack("<Q", len(key)) + key.encode() + struct.pack("<I", kind) + value

    added = entry(key, kind, value)
    added += entry("x" * (-(len(added) + 13) % 32), 0, b"\0")
    return data[:16] + struct.pack("<Q", struct.unpack("<Q", data[16:24])[0] + 2) + added + data[24:]


def retyped(data):
    at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:at] + bytes([11]) + data[at + 1 :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "model.gguf: it is empty"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1", "model.gguf: it is a Git LFS pointer"),
        (lambda data: data[:500], "model.gguf: its header is truncated"),
        (lambda data: data[:-100], "model.gguf is truncated: it ends before the end of blk.0"),
        (lambda data: data[4:], "model.gguf: it is not a little-endian GGUF file"),
        (lambda data: data[:16] + b"\xff" * 8 + data[24:], "truncated or damaged"),
        (lambda data: data[:24] + (1 << 40).to_bytes(8, "little") + data[32:], "truncated or damaged"),
        (lambda data: with_setting(data, "llama.pooling_type", 4, b"\3\0\0\0"), "a model that pools"),
        (lambda data: data.replace(b"llama", b"mamba"), "holds a mamba model"),
        (
            lambda data: data.replace(b"llama.block_count", b"llama.block_cOunt"),
            "no setting llama.block_count",
        ),
        (lambda data: data.replace(b"attn_v.weight", b"attn_x.weight"), "no tensor .*v_proj.weight"),
        (
            lambda data: data.replace(b"rope_freqs.", b"rope_other."),
            "does not account for, such as rope_other",
        ),
        (retyped, "token_embd.weight in .* has the type Q3_K"),
    ],
)
def test_a_damaged_gguf_file_is_named(copy_of, damage, message):
    path = copy_of("gguf-llama") / "model.gguf"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ConfigError, match=message):
        start_engine(config_of(path.parent))


def test_a_gguf_header_past_its_limit_is_refused(copy_of):
    path = copy_of("gguf-llama") / "model.gguf"
    path.write_bytes(
        with_setting(path.read_bytes(), "x", 8, struct.pack("<Q", MOST_BYTES) + bytes(MOST_BYTES))
    )
    with pytest.raises(ConfigError, match="over 64 MiB"):
        Header(path)


def test_a_gguf_tokenizer_adds_the_end_that_the_file_asks_for(copy_of):
    path = copy_of("gguf-llama") / "model.gguf"
    data = path.read_bytes().replace(b"add_eos_token", b"add_xxx_token")
    ids = []
    for content in (data, with_setting(data, "tokenizer.ggml.add_eos_token", 7, b"\1")):
        path.write_bytes(content)
        write_assets(path, path.parent)
        ids.append(Tokenizer.from_file(str(path.with_name("tokenizer.json"))).encode("a b").ids)
    assert ids[1] == [*ids[0], Header(path).settings["tokenizer.ggml.eos_token_id"]]


def test_the_gguf_fixtures_hold_every_type():
    found = {entry.type for path in TINY.glob("*/*.gguf") for entry in Header(path).tensors.values()}
    assert found == {"F32", "F16", "BF16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K"}


@pytest.mark.slow
def test_a_gguf_file_brings_its_tokenizer_and_template():
    llm = LLM(model=str(TINY / "gguf-llama/model.gguf"), num_gpu_blocks_override=16, max_num_seqs=2)
    (reply,) = llm.chat([{"role": "user", "content": "Is 42 é?"}], SamplingParams(max_tokens=1))
    assert (
        llm.get_tokenizer()
        .decode(reply.prompt_token_ids)
        .endswith("user\nIs 42 é?<|im_end|>\n<|im_start|>assistant\n")
    )
    assert reply.prompt_token_ids[0] == 1


def test_the_engine_reports_the_checkpoints_method():
    config = EngineConfig(
        model=str(TINY / "gguf-llama/model.gguf"), num_gpu_blocks_override=16, max_num_seqs=2
    )
    assert start_engine(config).info.quantization == "gguf"
