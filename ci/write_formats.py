"""Quantise a model with each format's own library. docs/quantization.md lists what must be installed.

    python ci/write_formats.py suite [NAME ...]     SmolLM2, into the folder that SMOLLM2_FORMATS names
    python ci/write_formats.py fixtures [NAME ...]  tiny models, into engine/tests/quantized

Each writer saves a quantised checkpoint, and returns its matrices as its library dequantises them.
`expected.safetensors` then records each matrix's product with a fixed vector, and the log-probabilities that
transformers computes with those matrices.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

Tensors = dict[str, Tensor]
Writer = Callable[[Path, Path], Tensors]

ROOT = Path(__file__).parent.parent
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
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
    owner, tensors, dequantized = (
        SimpleNamespace(quantization_config=settings),
        load_file(model / WEIGHTS),
        {},
    )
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
        dequantized[name] = BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)[
            "weight"
        ]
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


def write_tiny_model(folder: Path, family: str = "Llama", **changes: Any) -> None:
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM).train_new_from_iterator(
        [(ROOT / "LICENSE").read_text()], 288
    )
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 32}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
    rest = {"tie_word_embeddings": True, "pad_token_id": None, "bos_token_id": 1, "eos_token_id": 2}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        getattr(transformers, f"{family}Config")(**sizes | heads | rest | changes)
    )
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, float(parameter.ndim == 1 and name.endswith("weight")), 0.1)
    model.bfloat16().save_pretrained(folder)


def record(model: Path, out: Path, dequantized: Tensors) -> None:
    """Write `expected.safetensors`, against which the tests check the checkpoint in `out`."""
    tensors = {name: value.float() for name, value in load_file(model / WEIGHTS).items()}
    expected = {"prompt": torch.tensor(calibration(model)[3]["input_ids"][:48])}
    for name, weight in dequantized.items():
        if (
            weight.ndim == 2 or not (out / "hf_quant_config.json").exists()
        ):  # no format reads ModelOpt's stacks
            expected[name] = (weight.double() @ torch.arange(weight.shape[-1]).double().cos()).float()
            expected[f"{name}.shape"] = torch.tensor(weight.shape)
        if name not in tensors and f"{name}.weight" not in tensors:  # GPTQModel splits Phi's gate from its up
            mlp = name.rpartition(".")[0]
            name, weight = (
                f"{mlp}.gate_up_proj",
                torch.cat([dequantized[f"{mlp}.{of}_proj"] for of in ("gate", "up")]),
            )
        key, value = (name, weight.mT) if name in tensors else (f"{name}.weight", weight)
        assert 0 < (value - tensors[key]).norm() < 0.4 * tensors[key].norm() or torch.equal(
            value, tensors[key]
        ), name
        tensors[key] = value.float().contiguous()
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        shutil.copy(model / "config.json", scratch)
        save_file(tensors, Path(scratch, WEIGHTS))
        prompt = expected["prompt"]
        logits = AutoModelForCausalLM.from_pretrained(scratch, dtype=torch.float32)(prompt[None]).logits[0]
    expected["logprobs"] = logits.log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
    save_file(expected, out / "expected.safetensors")


SUITE: dict[str, Writer] = {
    "fp8-block": partial(transformers_fp8, block=(64, 64)),
    "fp8-channel": partial(llm_compressor, scheme="FP8_DYNAMIC"),
    "int8-w8a8": partial(llm_compressor, scheme="W8A8"),
    "int4-packed": partial(llm_compressor, config_groups={"all": integers(4, 64)}),
    "awq": partial(awq, group=64),
    "nf4": partial(nf4, double=True),
    **{kind.lower(): partial(llama_cpp, kind=kind) for kind in ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M", "Q4_0")},
    "gptq": partial(gptq, dtype=torch.float32, bits=4, group_size=64, desc_act=True),
}

TOKENS = {"vocab_size": 288}
WIDE = {"hidden_size": 256, "head_dim": 16, "intermediate_size": 32}
MOE = {
    "family": "Qwen3Moe",
    "num_experts": 3,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "head_dim": 16,
}
LLAMA4 = {"family": "Llama4Text", "num_local_experts": 3, "intermediate_size": 32, "head_dim": 16}
NEMOTRON3 = {
    **{"family": "NemotronH", "hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 16},
    **{"mamba_num_heads": 4, "mamba_head_dim": 16, "n_groups": 2, "ssm_state_size": 16, "chunk_size": 16},
    **{"n_routed_experts": 3, "moe_intermediate_size": 32, "moe_shared_expert_intermediate_size": 32},
    "tie_word_embeddings": False,
}
PHI = {
    "family": "Phi3",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75},
}
LLAMA3 = {
    "rope_parameters": {
        **{"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "low_freq_factor": 1.0},
        **{"high_freq_factor": 4.0, "original_max_position_embeddings": 32},
    }
}
FP8_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor"}
MIXED = {
    "q": integers(4, 32, False, "re:.*q_proj"),
    "k": integers(8, 32, False, "re:.*k_proj"),
    "gate": integers(4, 16, True, "re:.*gate_proj"),
    "down": integers(8, 64, True, "re:.*down_proj"),
}
FIXTURES: dict[str, tuple[dict[str, Any], Writer]] = {
    "fp8-tensor": (PHI, partial(transformers_fp8, block=None)),
    "fp8-block-experts": (MOE, partial(transformers_fp8, block=(32, 32))),
    "compressed-fp8-channel": ({}, partial(llm_compressor, scheme="FP8_DYNAMIC")),
    "compressed-fp8-static": (
        {},
        partial(llm_compressor, calibrated=True, scheme="FP8", kv_cache_scheme=FP8_CACHE),
    ),
    "compressed-fp8-block": ({"intermediate_size": 160}, partial(llm_compressor, scheme="FP8_BLOCK")),
    "compressed-int8": (
        {"family": "Qwen2"},
        partial(llm_compressor, scheme="W8A8", ignore=["lm_head", "re:.*o_proj"]),
    ),
    "compressed-int4-experts": (MOE, partial(llm_compressor, config_groups={"all": integers(4, 32)})),
    "compressed-mixed": ({"attention_bias": True}, partial(llm_compressor, config_groups=MIXED)),
    "compressed-act-order": ({}, packed_act_order),
    "compressed-nvfp4-experts": (MOE, compressed_nvfp4),
    "modelopt-fp8": ({}, partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-nvfp4": ({}, partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
    "modelopt-mixed-experts": (MOE, partial(modelopt, recipe="NVFP4_DEFAULT_CFG", fp8_attention=True)),
    "modelopt-fp8-stacked": (LLAMA4, partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-nvfp4-stacked": (LLAMA4, partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
    "modelopt-fp8-nemotron": (NEMOTRON3, partial(modelopt, recipe="FP8_DEFAULT_CFG")),
    "modelopt-nvfp4-nemotron": (NEMOTRON3, partial(modelopt, recipe="NVFP4_DEFAULT_CFG")),
    "awq-experts": (MOE, partial(awq, group=32)),
    "nf4": (PHI, partial(nf4, double=False)),
    "nf4-double": ({"intermediate_size": 320}, partial(nf4, double=True)),
    "mxfp4": ({"family": "GptOss", "num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16}, mxfp4),
    "gguf-llama": (
        WIDE | LLAMA3 | TOKENS,
        partial(llama_cpp, kind="Q4_K_M", attn_k="q5_k", ffn_gate="q4_0", ffn_up="q4_1", ffn_down="q5_1"),
    ),
    "gguf-qwen2": (
        TOKENS | {"family": "Qwen2"},
        partial(llama_cpp, kind="Q8_0", attn_q="f16", attn_k="bf16"),
    ),
    "gguf-experts": (TOKENS | MOE | {"norm_topk_prob": True}, partial(llama_cpp, kind="Q4_0")),
    "gguf-mixtral": (TOKENS | {"family": "Mixtral", "num_local_experts": 3}, partial(llama_cpp, kind="Q4_0")),
    "gptq-act-order": (PHI, partial(gptq, bits=4, group_size=16, desc_act=True)),
    "gptq-asymmetric": (
        {"intermediate_size": 96},
        partial(gptq, bits=4, group_size=64, sym=False, desc_act=False),
    ),
    "gptq-v2-8-bit": ({}, partial(gptq, bits=8, group_size=-1, sym=False, desc_act=False, format="gptq_v2")),
    "gptq-act-order-experts": (MOE, partial(gptq, bits=4, group_size=16, desc_act=True)),
}


def main(which: str, *names: str) -> None:
    for name in names or {"suite": [*SUITE], "fixtures": [*FIXTURES]}[which]:
        with tempfile.TemporaryDirectory() as scratch:
            model, written = Path(scratch, "model"), Path(scratch, "written")
            if which == "suite":
                model = Path(snapshot_download(SMOLLM, allow_patterns=["*.json", WEIGHTS]))
                out, writer, kept = Path(os.environ["SMOLLM2_FORMATS"], name), SUITE[name], "*.json"
            else:
                (changes, writer), kept = FIXTURES[name], "none"
                out = ROOT / "engine/tests/quantized" / name
                write_tiny_model(model, **changes)
            record(model, written, writer(model, written))
            shutil.rmtree(out, ignore_errors=True)
            out.mkdir(parents=True)
            for path in [
                *model.glob(kept),
                *written.glob("config.json"),
                *written.glob("hf_quant_config.json"),
                *written.glob("*.safetensors"),
                *written.glob("*.gguf"),
            ]:
                shutil.copyfile(path, out / path.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
