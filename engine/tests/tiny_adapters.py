"""Random adapters for the tiny models, in PEFT's layout but written without it."""

import json
from copy import deepcopy

import torch
from safetensors.torch import save_file

EVERY = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def write_adapter(folder, base, rank, targets=EVERY, seed=0, dtype=torch.float32, std=0.05):
    """Write a random LoRA adapter for the model `base`, and return a copy with the adapter merged in."""
    model, tensors, noise = deepcopy(base), {}, torch.Generator().manual_seed(seed)
    for name, module in model.named_modules():
        if name.split(".")[-1] in targets:
            shapes = (rank, module.in_features), (module.out_features, rank)
            down, up = (torch.randn(shape, generator=noise).mul(std).to(dtype) for shape in shapes)
            module.weight.data += 2 * up.float() @ down.float()
            tensors |= {
                f"base_model.model.{name}.lora_{at}.weight": each
                for at, each in zip("AB", (down, up), strict=True)
            }
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = dict(peft_type="LORA", r=rank, lora_alpha=2 * rank, target_modules=targets)
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    return model
