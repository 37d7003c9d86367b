"""A writer for each weight format, which quantises a model with that format's own library.

A writer saves the quantised checkpoint in `out`, and returns its matrices as the library dequantises them.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

Tensors = dict[str, Tensor]
Writer = Callable[[Path, Path], Tensors]

ROOT = Path(__file__).parent.parent
WEIGHTS = "model.safetensors"
# llama.cpp's converter recognises only published tokenizers. A tiny model's splits text as SmolLM2's does.
CONVERT = """
import runpy, conversion.base
conversion.base.TextModel.get_vocab_base_pre = lambda *_: "smollm"
runpy.run_module("convert_hf_to_gguf", run_name="__main__")
"""


def calibration(model: Path) -> list[dict[str, list[int]]]:
    """Return calibration samples, cut from the text of our docs."""
    text = "\n".join(path.read_text() for path in sorted(ROOT.glob("docs/*.md")))
    size = transformers.AutoConfig.from_pretrained(model).vocab_size
    ids = [id % size for id in AutoTokenizer.from_pretrained(model).encode(text[:40_000])]
    return [{"input_ids": ids[at : at + 256], "attention_mask": [1] * 256} for at in range(0, 4096, 256)]


def projections(tensors: Tensors) -> Tensors:
    return {
        name.removesuffix(".weight"): value for name, value in tensors.items() if name.endswith("proj.weight")
    }


def save(model: Path, out: Path, tensors: Tensors, settings: dict[str, Any]) -> None:
    out.mkdir()
    config = json.loads((model / "config.json").read_text()) | {"quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config))
    save_file({name: value.contiguous() for name, value in tensors.items()}, out / WEIGHTS)


def transformers_fp8(model: Path, out: Path, block: tuple[int, int] | None) -> Tensors:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    settings = transformers.FineGrainedFP8Config(weight_block_size=block)
    owner = SimpleNamespace(quantization_config=settings)
    tensors, dequantized = load_file(model / WEIGHTS), {}
    for name, weight in projections(tensors).items():
        tensors |= Fp8Quantize(owner)._quantize_one(f"{name}.weight", weight)
        stored = tensors[f"{name}.weight"], tensors[f"{name}.weight_scale_inv"]
        dequantized[name] = Fp8Dequantize(owner)._dequantize_one(*stored)
    save(model, out, tensors, settings.to_dict())
    return dequantized


def llm_compressor(model: Path, out: Path, calibrated: bool = False, **recipe: Any) -> Tensors:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    recipe = (
        {"ignore": ["lm_head", "re:.*gate$"]} | ({"targets": "Linear"} if "scheme" in recipe else {}) | recipe
    )
    loaded = AutoModelForCausalLM.from_pretrained(model)
    data = {"dataset": Dataset.from_list(calibration(model)), "pipeline": "basic"} if calibrated else {}
    oneshot(model=loaded, recipe=QuantizationModifier(**recipe), **data)
    loaded.save_pretrained(out, save_compressed=True)

    settings = json.loads((out / "config.json").read_text())["quantization_config"]
    schemes = QuantizationConfig.model_validate(settings).config_groups.values()
    tensors, dequantized = load_file(out / WEIGHTS), {}
    for name in [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]:
        own = {
            key.removeprefix(f"{name}."): value
            for key, value in tensors.items()
            if key.startswith(f"{name}.")
        }
        own["weight_scale"] = own["weight_scale"].float()
        scheme = next(
            s for s in schemes if len(schemes) == 1 or name.endswith(s.targets[0].removeprefix("re:.*"))
        )
        compressor = BaseCompressor.get_value_from_registry(scheme.format)
        dequantized[name] = compressor.decompress(own, scheme)["weight"]
    return dequantized


def modelopt(model: Path, out: Path, recipe: str, fp8_attention: bool = False) -> Tensors:
    """Quantise all but the routers and `o_proj`, with an FP8 KV cache."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def calibrate(loaded: Any) -> None:
        for sample in calibration(model):
            loaded(torch.tensor([sample["input_ids"]]))

    settings = deepcopy(getattr(mtq, recipe))
    if fp8_attention:
        fp8 = {"num_bits": (4, 3), "axis": None}
        settings["quant_cfg"] += [
            {"quantizer_name": f"*self_attn*{of}_quantizer", "cfg": fp8} for of in ("weight", "input")
        ]
    settings["quant_cfg"] += [*mtq.FP8_KV_CFG["quant_cfg"], {"quantizer_name": "*o_proj*", "enable": False}]
    export_hf_checkpoint(
        mtq.quantize(AutoModelForCausalLM.from_pretrained(model), settings, calibrate), export_dir=out
    )

    tensors, dequantized = load_file(out / WEIGHTS), {}
    for key in [key for key in tensors if key.endswith("weight_scale")]:
        name, scales = key[: -len(".weight_scale")], tensors[key]
        is_stack = name in tensors  # Llama 4's experts, each of which is stored transposed
        codes = tensors[name].mT.contiguous() if is_stack else tensors[f"{name}.weight"]
        if (global_scale := tensors.get(f"{key}_2")) is None:
            dequantized[name] = from_quantized_weight(codes, scales, "fp8", torch.float32)
        else:
            packed = NVFP4QTensor(torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]]), torch.float32, codes)
            dequantized[name] = packed.dequantize(
                scale=scales.mT.contiguous() if is_stack else scales,
                double_scale=global_scale,
                block_sizes={-1: 16},
            )
    return dequantized


def compressed_nvfp4(model: Path, out: Path) -> Tensors:
    """Each matrix gets its own global scale, though llm-compressor would share one among fused layers."""
    from compressed_tensors.compressors.nvfp4.base import NVFP4PackedCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import QuantizationConfig, dequantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme, tensors, dequantized = preset_name_to_scheme("NVFP4", ["Linear"]), load_file(model / WEIGHTS), {}
    for name, weight in projections(tensors).items():
        global_scale = generate_gparam(*weight.float().aminmax())
        ranges = weight.float().unflatten(1, (-1, 16)).aminmax(dim=2)
        scales, _ = calculate_qparams(*ranges, scheme.weights, global_scale)
        own = {"weight": weight, "weight_scale": scales, "weight_global_scale": global_scale}
        own = NVFP4PackedCompressor.compress(own, scheme) | {"input_global_scale": torch.ones(1)}
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": value for key, value in own.items()}
        levels = unpack_fp4_from_uint8(own["weight_packed"], *weight.shape, dtype=torch.float32)
        dequantized[name] = dequantize(levels, own["weight_scale"].float(), global_scale=global_scale)
    settings = QuantizationConfig(
        config_groups={"all": scheme}, format="nvfp4-pack-quantized", ignore=["lm_head", "re:.*gate$"]
    )
    save(model, out, tensors, settings.model_dump(mode="json"))
    return dequantized


def packed_act_order(model: Path, out: Path) -> Tensors:
    """Only older versions of compressed-tensors, such as 0.13, write a group for each column."""
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils import calculate_qparams

    scheme = integers(4, 16)
    scheme["weights"]["actorder"] = "group"
    arguments, compressor = QuantizationArgs(**scheme["weights"]), PackedQuantizationCompressor()
    tensors, dequantized = load_file(model / WEIGHTS), {}
    for name, weight in projections(tensors).items():
        order = torch.randperm(
            weight.shape[1], generator=torch.Generator().manual_seed(int("v_proj" in name))
        )
        scales, _ = calculate_qparams(*weight[:, order].unflatten(1, (-1, 16)).aminmax(dim=2), arguments)
        groups = order.argsort().int() // 16
        own = compressor.compress_weight(weight, scales, arguments, g_idx=groups) | {"weight_g_idx": groups}
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{key}": value for key, value in (own | {"weight_scale": scales}).items()}
        dequantized[name] = compressor.decompress_weight(own | {"weight_scale": scales.float()}, arguments)
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"all": scheme},
    }
    save(model, out, tensors, settings)
    return dequantized


def integers(bits: int, group: int, symmetric: bool = True, target: str = "Linear") -> dict[str, Any]:
    """Return a scheme of compressed-tensors for integer weights with a scale for each group."""
    weights = {"num_bits": bits, "strategy": "group", "group_size": group, "symmetric": symmetric}
    return {"targets": [target], "weights": weights}


def gptq(model: Path, out: Path, dtype: torch.dtype | str = "auto", **settings: Any) -> Tensors:
    os.environ["GPTQMODEL_CPU_WORKERS"] = "2"  # it cannot start with fewer
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(device="cpu", offload_to_disk=False, act_group_aware=False, **settings)
    loaded = GPTQModel.load(str(model), config, dtype=dtype)
    loaded.quantize(calibration(model), batch_size=16, backend=BACKEND.TORCH)
    loaded.save(str(out))
    dequantized = {}
    for name, layer in GPTQModel.load(
        str(out), device="cpu", backend=BACKEND.TORCH, dtype=torch.float16
    ).model.named_modules():
        if hasattr(layer, "qweight"):
            layer.scales = layer.scales.float()
            dequantized[name] = layer.dequantize_weight().T
    return dequantized


def awq(model: Path, out: Path, group: int) -> Tensors:
    """AutoAWQ's rounding and packing, without its search for scales."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    tensors, dequantized = load_file(model / WEIGHTS), {}
    owner = SimpleNamespace(group_size=group, zero_point=True, w_bit=4)
    for name, weight in projections(tensors).items():
        layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
        layer.weight.data, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(owner, weight.half())
        packed = WQLinear_GEMM.from_linear(layer, 4, group, scales=scales.T, zeros=zeros.T)
        del tensors[f"{name}.weight"]
        tensors |= packed.state_dict(prefix=f"{name}.")
        dequantized[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, group).T
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "zero_point": True, "version": "gemm"}
    save(model, out, tensors, settings)
    return dequantized


def nf4(model: Path, out: Path, double: bool) -> Tensors:
    from bitsandbytes.functional import dequantize_4bit

    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=double
    )
    loaded = AutoModelForCausalLM.from_pretrained(model, quantization_config=settings, device_map="cpu")
    loaded.save_pretrained(out)
    dequantized = {}
    for name, layer in loaded.named_modules():
        if state := getattr(getattr(layer, "weight", None), "quant_state", None):
            state.dtype = torch.float32
            dequantized[name] = dequantize_4bit(layer.weight.data, state)
    return dequantized


def mxfp4(model: Path, out: Path) -> Tensors:
    """transformers writes this format only on a GPU, so torchao quantises and transformers dequantises."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, dequantized = load_file(model / WEIGHTS), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        scales, codes = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        stored = codes.view(torch.uint8).unflatten(-1, (-1, 16)), scales.view(torch.uint8)
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = stored
        dequantized[name] = convert_moe_packed_tensors(*stored, dtype=torch.float32).mT
    save(model, out, tensors, {"quant_method": "mxfp4"})
    return dequantized


def llama_cpp(model: Path, out: Path, kind: str, **types: str) -> Tensors:
    import gguf

    out.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        sources, whole = Path(os.environ["LLAMA_CPP_SOURCE"]), Path(scratch, "whole.gguf")
        environment = os.environ | {"PYTHONPATH": f"{sources}:{sources / 'gguf-py'}"}
        command = [sys.executable, "-c", CONVERT, str(model), "--outfile", str(whole), "--outtype", "bf16"]
        subprocess.run(command, env=environment, check=True)
        choices = [part for name, own in types.items() for part in ("--tensor-type", f"{name}={own}")]
        subprocess.run(["llama-quantize", *choices, whole, out / "model.gguf", kind, "2"], check=True)

    reader, config = gguf.GGUFReader(out / "model.gguf"), transformers.AutoConfig.from_pretrained(model)
    stored = {t.name: torch.tensor(gguf.dequantize(t.data, t.tensor_type)) for t in reader.tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    dequantized = {}
    for name, original in load_file(model / WEIGHTS).items():
        if original.ndim == 2:
            before, expert, after = name.partition(".experts.")
            index, _, after = after.partition(".")
            weight = stored[names.get_name(before + expert + after, try_suffixes=[".weight"])]
            weight = weight[int(index)] if expert else weight
            # The converter may move rows. Each goes back to the place of the original that it is nearest.
            rows = torch.cdist(original.float(), weight).argmin(1) if "self_attn" in name else slice(None)
            dequantized[name.removesuffix(".weight")] = weight[rows]
    return dequantized
