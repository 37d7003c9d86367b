"""Present a GGUF file's tensors under the names that transformers' checkpoints use.

A quantised matrix is presented as raw bytes, named after its type: `q_proj.Q4_K` in place of `q_proj.weight`.
"""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from paceline.weights.checkpoint import LazyTensors
from paceline.weights.gguf.config import ROPE_FACTORS, config_from_header
from paceline.weights.gguf.header import Header

FLOAT_DTYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# GGUF's names of modules, and transformers'. A "#" stands for an expert's number: GGUF stacks the experts.
TOP_LEVEL_NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
BLOCK_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.#.gate_proj",
    "ffn_up_exps": "mlp.experts.#.up_proj",
    "ffn_down_exps": "mlp.experts.#.down_proj",
}
MIXTRAL_BLOCK_NAMES = BLOCK_NAMES | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.#.w1",
    "ffn_up_exps": "block_sparse_moe.experts.#.w3",
    "ffn_down_exps": "block_sparse_moe.experts.#.w2",
}


def gguf_tensors(header: Header) -> LazyTensors:
    config, path = config_from_header(header), header.path
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)[header.data_start :]
    block_names = MIXTRAL_BLOCK_NAMES if config["model_type"] == "mixtral" else BLOCK_NAMES
    is_llama = header.require("general.architecture") == "llama"
    tensors: dict[str, Callable[[], Tensor]] = {}
    for gguf_name, info in header.tensors.items():
        if gguf_name == ROPE_FACTORS:  # these went into the config
            continue
        module, _, parameter = gguf_name.rpartition(".")
        name = f"{_rename(module, block_names)}.{parameter if info.type in FLOAT_DTYPES else info.type}"
        tensor = data[info.offset : info.offset + info.size].view(FLOAT_DTYPES.get(info.type, torch.uint8))
        tensor = tensor.view(*info.shape[:-1], -1)
        if "#" in name:
            tensors |= {name.replace("#", str(number)): expert.detach for number, expert in enumerate(tensor)}
        elif is_llama and module.endswith((".attn_q", ".attn_k")):
            tensors[name] = partial(_undo_rope_permutation, tensor, config["head_dim"])
        else:
            tensors[name] = tensor.detach
    return tensors


def _rename(module: str, block_names: dict[str, str]) -> str:
    """An unknown module keeps its name, under which it is later reported as unused."""
    match = re.fullmatch(r"blk\.(\d+)\.(\w+)", module)
    if match and match[2] in block_names:
        return f"model.layers.{match[1]}.{block_names[match[2]]}"
    return TOP_LEVEL_NAMES.get(module, module)


def _undo_rope_permutation(rows: Tensor, head_size: int) -> Tensor:
    """llama.cpp's Llama rotates adjacent pairs, so its converter interleaves the two halves of each head."""
    if len(rows) % head_size:  # the shape is wrong, and the layer that asks for it will say so
        return rows
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
