"""Quantise a model with each format's own library. docs/quantization.md lists what must be installed.

    python -m ci.write_formats suite [NAME ...]     SmolLM2, into the folder that SMOLLM2_FORMATS names
    python -m ci.write_formats fixtures [NAME ...]  tiny models, into engine/tests/quantized

Each writer in format_writers.py saves a checkpoint, and returns its matrices as its library dequantises them.
`expected.safetensors` then records each matrix's product with a fixed vector, and the log-probabilities that
transformers computes with those matrices.
"""

import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from ci.format_writers import (
    ROOT,
    WEIGHTS,
    Tensors,
    Writer,
    awq,
    calibration,
    compressed_nvfp4,
    gptq,
    integers,
    llama_cpp,
    llm_compressor,
    modelopt,
    mxfp4,
    nf4,
    packed_act_order,
    transformers_fp8,
)

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
        # No format reads ModelOpt's stacks of experts.
        if weight.ndim == 2 or not (out / "hf_quant_config.json").exists():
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
