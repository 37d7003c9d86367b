"""Present experts that are both stacked and quantised as numbered ones, which every format can read.

Such a checkpoint (Qwen3-VL-MoE in FP8, or Llama 4 from ModelOpt) has `gate_up_proj` and `down_proj` for all
of a layer's experts, and their scales beside them under longer names, such as `down_proj_scale_inv`.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.checkpoint import Checkpoint
from paceline.weights.quantization.base import BLOCK_SHAPES
from paceline.weights.source import Result, Source

STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
# What follows a stack's name, and what a single matrix calls that tensor.
SUFFIXES = {
    "": "weight",
    "_scale_inv": "weight_scale_inv",
    "_weight_scale": "weight_scale",
    "_weight_scale_2": "weight_scale_2",
    "_input_scale": "input_scale",
    "_activation_scale": "activation_scale",
}


def has_quantized_stacks(source: Source) -> bool:
    return "down_proj_scale_inv" in source or "down_proj_weight_scale" in source


def load_quantized_stacks(
    source: Source, load: Callable[[Source], Result], num_experts: int, hidden: int, intermediate: int
) -> Result:
    """Return what `load` makes of the experts once they are numbered. A weight update calls it again."""

    def read(stacks: Source) -> Result:
        stacks.preload()
        numbered = _as_numbered_experts(stacks, num_experts, hidden, intermediate)
        experts = load(numbered)
        numbered.checkpoint.close()
        return experts

    return source.unpack(read)


def _as_numbered_experts(source: Source, num_experts: int, hidden: int, intermediate: int) -> Source:
    """Return a source with `0.gate_proj.weight` and so on, which are views of the stacks in `source`."""
    widths = [source.stored_shape(stack)[-1:] for stack in STACKS]
    transposed = widths == [(2 * intermediate,), (hidden,)]  # each matrix is [inputs, outputs]
    on_host, views = replace(source, device=torch.device("cpu")), {}
    for stack, projections in STACKS.items():
        for suffix, tensor_name in SUFFIXES.items():
            if (name := stack + suffix) not in source:
                continue
            stored = on_host.stored(name)
            stored = stored.mT if transposed and stored.ndim == 3 else stored
            if stored.numel() > 1 and len(stored) != num_experts:
                raise source.checkpoint.shape_error(
                    source.prefix + name, stored.shape, (num_experts, *stored.shape[1:])
                )
            if name == "gate_up_proj_scale_inv":
                _check_whole_blocks(source.prefix + name, stored, intermediate)
            for expert in range(num_experts):
                for index, projection in enumerate(projections):
                    view = partial(_part, stored, expert, index, len(projections))
                    views[f"{source.prefix}{expert}.{projection}.{tensor_name}"] = view
    checkpoint = Checkpoint(source.config.model, views, source.checkpoint.format)
    return replace(source, checkpoint=checkpoint, format_inputs=None)


def _part(stored: Tensor, expert: int, index: int, count: int) -> Tensor:
    """Return what belongs to one of an expert's `count` projections. A scale may serve them all."""
    if stored.numel() == 1:
        return stored.reshape(1)
    own = torch.atleast_1d(stored[expert])
    part = own if len(own) == 1 else own.chunk(count)[index]
    return part.reshape(1) if part.numel() == 1 else part


def _check_whole_blocks(name: str, scales: Tensor, intermediate: int) -> None:
    rows = scales.shape[1] if scales.ndim == 3 else 1
    allowed = [2 * intermediate // outputs for outputs, _ in BLOCK_SHAPES if intermediate % outputs == 0]
    if rows not in (1, *allowed):
        raise ConfigError(f"a block of {name} spans both gate and up rows, which is not supported")
