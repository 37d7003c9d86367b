"""Writes a random checkpoint or its adapters, as a child process so that the GPU is freed afterwards."""

import json
import math
import os
import shutil
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

from paceline_bench.checkpoints.locate import MODELOPT_FILE, published_files, random_config, with_modelopt
from paceline_bench.checkpoints.quantized import (
    DECODER_LAYER,
    MatrixWriter,
    is_excluded,
    kv_scale_names,
    matrix_writer,
)
from paceline_bench.checkpoints.shapes import (
    CHAT_TEMPLATE,
    SPECIAL_TOKENS,
    random_adapter_names,
    vocab_size,
    word_tokenizer,
)
from paceline_bench.checkpoints.tensor_specs import (
    EXPERT_STACK,
    FLOAT32_TENSORS,
    TensorSpec,
    number_experts,
    tensor_specs,
)

SHARD_ELEMENTS = 1 << 28
ADAPTER_SEED = 1 << 20
"""The first adapter's seed. It is larger than that of any shard of a checkpoint."""


class Entry(NamedTuple):
    """One tensor of the unquantised model, and how it is stored."""

    name: str
    spec: TensorSpec
    writer: MatrixWriter | None = None
    dtype: torch.dtype = torch.bfloat16


def plan_checkpoint(config: dict[str, Any]) -> list[Entry]:
    """Decide how each tensor is stored. Quantised experts are numbered, except in gpt-oss's MXFP4."""
    settings, text = config.get("quantization_config"), config.get("text_config", config)
    is_float16 = (config.get("dtype") or config.get("torch_dtype")) == "float16"
    entries = []
    for name, spec in tensor_specs(config).items():
        module, writer = name.removesuffix(".weight"), None
        if settings and ((len(spec.shape) == 2 and module != name) or EXPERT_STACK.fullmatch(name)):
            writer = matrix_writer(settings, module)
            for scale_name in kv_scale_names(settings, module):
                entries.append(
                    Entry(scale_name, TensorSpec((), values=torch.tensor(0.25)), dtype=torch.float32)
                )
        dtype = torch.float16 if is_float16 else torch.bfloat16
        parts = {name: spec}
        if writer and settings and settings["quant_method"] != "mxfp4":
            parts = number_experts(name, spec, text.get("hidden_size", 0))
        for part, part_spec in parts.items():
            entries.append(
                Entry(part, part_spec, writer, torch.float32 if part.endswith(FLOAT32_TENSORS) else dtype)
            )
    return entries


def write_shard(path: Path, entries: list[Entry], seed: int) -> list[str]:
    """Draw the tensors of one file, and return their names."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator = torch.Generator(device).manual_seed(seed)
    tensors = {}
    for name, spec, writer, dtype in entries:
        if writer:
            for suffix, tensor in writer(spec.shape, generator).items():
                tensors[name.removesuffix(".weight") + suffix] = tensor.contiguous().cpu()
        elif spec.values is None:
            tensor = torch.empty(spec.shape, dtype=dtype, device=device)
            tensors[name] = tensor.normal_(std=spec.std, generator=generator).cpu()
        else:
            tensors[name] = spec.values.to(dtype if spec.values.is_floating_point() else None, copy=True)
    save_file(tensors, path, metadata={"format": "pt"})
    return list(tensors)


def write_checkpoint(config: dict[str, Any], folder: Path, published: Mapping[str, Path] = {}) -> None:
    """`published` has the real model's small files by name. They replace our tokenizer and chat template."""
    modelopt = json.loads(published[MODELOPT_FILE].read_bytes()) if MODELOPT_FILE in published else None
    entries = plan_checkpoint(with_modelopt(config, modelopt))
    shards = _split_into_shards(entries)
    with ThreadPoolExecutor(min(12, os.cpu_count() or 1)) as threads:
        writing = {}
        for number, shard in enumerate(shards, 1):
            file = f"model-{number:05}-of-{len(shards):05}.safetensors"
            writing[file] = threads.submit(write_shard, folder / file, shard, seed=number - 1)
        if "tokenizer.json" not in published:
            word_tokenizer(vocab_size(config)).save(str(folder / "tokenizer.json"))
        weight_map = {name: file for file, written in writing.items() for name in written.result()}
    files = {
        "config.json": _with_exclusions(config, entries),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": SPECIAL_TOKENS[0],
            "eos_token": SPECIAL_TOKENS[1],
            "chat_template": CHAT_TEMPLATE,
        },
        "model.safetensors.index.json": {"metadata": {}, "weight_map": weight_map},
    }
    for name, contents in files.items():
        (folder / name).write_text(json.dumps(contents, indent=1))
    for name, path in published.items():
        shutil.copyfile(path, folder / name)


def write_adapters(config: dict[str, Any], folder: Path, count: int, rank: int) -> None:
    """Write LoRA adapters in PEFT's layout, on every projection of the decoder but the experts'.

    Their B matrices are not zero, so each adapter changes the output.
    """
    entries = []
    for name, spec in tensor_specs(config).items():
        is_in_decoder = DECODER_LAYER.match(name) and not name.startswith("mtp.")
        if is_in_decoder and name.endswith("_proj.weight") and ".experts." not in name:
            module, (outputs, inputs) = f"base_model.model.{name.removesuffix('.weight')}", spec.shape
            entries.append(Entry(f"{module}.lora_A.weight", TensorSpec((rank, inputs))))
            entries.append(Entry(f"{module}.lora_B.weight", TensorSpec((outputs, rank))))
    targets = sorted({entry.name.split(".")[-3] for entry in entries})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank}
    for number, name in enumerate(random_adapter_names(count)):
        (folder / name).mkdir(exist_ok=True)
        write_shard(folder / name / "adapter_model.safetensors", entries, ADAPTER_SEED + number)
        (folder / name / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": targets}))


def _split_into_shards(entries: list[Entry]) -> list[list[Entry]]:
    shards: list[list[Entry]] = []
    room = 0
    for entry in entries:
        size = math.prod(entry.spec.shape)
        if size > room:
            shards.append([])
            room = SHARD_ELEMENTS
        shards[-1].append(entry)
        room -= size
    return shards


def _with_exclusions(config: dict[str, Any], entries: list[Entry]) -> dict[str, Any]:
    """Complete the config's list of unquantised layers, which other engines go by."""
    settings = config.get("quantization_config") or {}
    if settings.get("quant_method") not in ("fp8", "awq") or "ignored_layers" in settings:
        return config
    plain = [entry.name for entry in entries if len(entry.spec.shape) == 2 and not entry.writer]
    modules = [name.removesuffix(".weight") for name in plain]
    excluded = settings.get("modules_to_not_convert") or []
    excluded = excluded + [module for module in modules if not is_excluded(settings, module)]
    return config | {"quantization_config": settings | {"modules_to_not_convert": excluded}}


if __name__ == "__main__":
    model, destination, *adapters = sys.argv[1:]
    if adapters:
        write_adapters(random_config(model), Path(destination), *map(int, adapters))
    else:
        write_checkpoint(random_config(model), Path(destination), published_files(model))
