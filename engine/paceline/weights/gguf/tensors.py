"""A GGUF file's tensors under transformers' names. A quantised `x.weight` is the bytes `x.Q4_K`, say."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from paceline.weights.gguf.config import FACTORS, config_fields
from paceline.weights.gguf.header import Header
from paceline.weights.tensors import Tensors

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
BLOCK = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.#.{part}_proj" for part in ("gate", "up", "down")},
}
MIXTRAL = {
    "ffn_gate_inp": "block_sparse_moe.gate",
    **{
        f"ffn_{part}_exps": f"block_sparse_moe.experts.#.w{n}"
        for n, part in enumerate(("gate", "down", "up"), 1)
    },
}


def gguf_tensors(header: Header) -> Tensors:
    fields, path = config_fields(header), header.path
    data = torch.from_file(str(path), size=path.stat().st_size, dtype=torch.uint8)[header.data_start :]
    names = BLOCK | MIXTRAL if fields["model_type"] == "mixtral" else BLOCK
    tensors: dict[str, Callable[[], Tensor]] = {}
    for stored_name, (kind, shape, offset, size) in header.tensors.items():
        layer, _, role = stored_name.rpartition(".")
        index, part = (
            match.groups() if (match := re.fullmatch(r"blk\.(\d+)\.(\w+)", layer)) else (None, layer)
        )
        name = f"model.layers.{index}.{names[part]}" if index and part in names else ENDS.get(layer, layer)
        name += f".{role if kind in FLOATS else kind}"
        tensor = data[offset : offset + size].view(FLOATS.get(kind, torch.uint8)).view(*shape[:-1], -1)
        if "#" in name:
            tensors |= {name.replace("#", str(expert)): own.detach for expert, own in enumerate(tensor)}
        elif part in ("attn_q", "attn_k") and header.need("general.architecture") == "llama":
            tensors[name] = partial(_halves_apart, tensor, fields["head_dim"])
        elif stored_name != FACTORS:
            tensors[name] = tensor.detach
    return tensors


def _halves_apart(rows: Tensor, head_size: int) -> Tensor:
    """llama.cpp's Llama rotates neighbours, so its converter interleaves the halves of each head."""
    if len(rows) % head_size:  # its reader will name the shape
        return rows
    return rows.unflatten(0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
