"""Writes a random checkpoint or its adapters, as a child process so that the GPU is freed afterwards."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from paceline_bench.checkpoints.shapes import (
    CHAT_TEMPLATE,
    SHAPES,
    SPECIAL_TOKENS,
    random_adapter_names,
    word_tokenizer,
)

TensorShapes = dict[str, tuple[int, ...]]
EMBEDDING = "model.embed_tokens.weight"
ADAPTER_SEED = 1000
"""The first adapter's seed. It is larger than that of any shard of a checkpoint."""


def layer_shapes(config: dict[str, Any], layer: int) -> TensorShapes:
    hidden, head_dim = config["hidden_size"], config["head_dim"]
    query, key = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes: TensorShapes = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (key, hidden),
        "self_attn.v_proj": (key, hidden),
        "self_attn.o_proj": (hidden, query),
    }
    if config["model_type"] != "llama":
        shapes |= {"self_attn.q_norm": (head_dim,), "self_attn.k_norm": (head_dim,)}
    if experts := config.get("num_experts", 0):
        shapes["mlp.gate"] = (experts, hidden)
    intermediate = config["moe_intermediate_size" if experts else "intermediate_size"]
    for mlp in [f"mlp.experts.{expert}" for expert in range(experts)] or ["mlp"]:
        shapes[f"{mlp}.gate_proj"] = shapes[f"{mlp}.up_proj"] = (intermediate, hidden)
        shapes[f"{mlp}.down_proj"] = (hidden, intermediate)
    return {f"model.layers.{layer}.{name}.weight": shape for name, shape in shapes.items()}


def shard_shapes(config: dict[str, Any]) -> list[TensorShapes]:
    """Return the tensors of each file: the embedding, the final norm with the LM head, then each layer."""
    table = (config["vocab_size"], config["hidden_size"])
    lm_head: TensorShapes = {} if config["tie_word_embeddings"] else {"lm_head.weight": table}
    layers = [layer_shapes(config, layer) for layer in range(config["num_hidden_layers"])]
    return [{EMBEDDING: table}, {"model.norm.weight": table[1:]} | lm_head, *layers]


def write_shard(path: Path, shapes: TensorShapes, seed: int, embedding_std: float = 0.02) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, shape in shapes.items():
        tensor = torch.ones(shape, dtype=torch.bfloat16, device=device)
        if len(shape) > 1:
            tensor.normal_(std=embedding_std if name == EMBEDDING else 0.02, generator=generator)
        tensors[name] = tensor.cpu()
    save_file(tensors, path, metadata={"format": "pt"})


def write_checkpoint(config: dict[str, Any], folder: Path) -> None:
    # Wide random layers drown out a small embedding, and MoE routing would then favour a few experts.
    embedding_std = 4.0 if config["hidden_size"] >= 2048 else 0.02
    shapes = shard_shapes(config)
    shards = {f"model-{n:05}-of-{len(shapes):05}.safetensors": shard for n, shard in enumerate(shapes, 1)}
    with ThreadPoolExecutor(min(12, os.cpu_count() or 1)) as threads:
        writing = [
            threads.submit(write_shard, folder / file, shard, seed, embedding_std)
            for seed, (file, shard) in enumerate(shards.items())
        ]
        word_tokenizer(config["vocab_size"]).save(str(folder / "tokenizer.json"))
        for shard_written in writing:
            shard_written.result()
    files = {
        "config.json": config,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": SPECIAL_TOKENS[0],
            "eos_token": SPECIAL_TOKENS[1],
            "chat_template": CHAT_TEMPLATE,
        },
        "model.safetensors.index.json": {
            "metadata": {},
            "weight_map": {name: file for file, shard in shards.items() for name in shard},
        },
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=1))


def write_adapters(config: dict[str, Any], folder: Path, count: int, rank: int) -> None:
    """Write LoRA adapters in PEFT's layout, on every projection but the experts'.

    Their B matrices are not zero, so each adapter changes the output.
    """
    shapes: TensorShapes = {}
    for shard in shard_shapes(config):
        for name, shape in shard.items():
            if name.endswith("_proj.weight") and ".experts." not in name:
                module = f"base_model.model.{name.removesuffix('.weight')}"
                shapes |= {
                    f"{module}.lora_A.weight": (rank, shape[1]),
                    f"{module}.lora_B.weight": (shape[0], rank),
                }
    targets = sorted({name.split(".")[-3] for name in shapes})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    for number, name in enumerate(random_adapter_names(count)):
        (folder / name).mkdir(exist_ok=True)
        write_shard(folder / name / "adapter_model.safetensors", shapes, ADAPTER_SEED + number)
        (folder / name / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": targets}))


if __name__ == "__main__":
    shape, destination, *adapters = sys.argv[1:]
    write = write_adapters if adapters else write_checkpoint
    write(SHAPES[shape], Path(destination), *map(int, adapters))
