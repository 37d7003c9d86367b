"""Unpacking steps that several checkpoint formats share."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline.config import ConfigError
from paceline.weights.quantization.matrices import ActOrderWeight
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Levels, Quantized, pack_nibbles


def unpack_int32(packed: Tensor, bits: int) -> Tensor:
    """Split each int32 along the last dimension into unsigned values of 4 or 8 bits, lowest first."""
    values = packed.contiguous().view(torch.uint8)
    return values if bits == 8 else torch.stack([values & 15, values >> 4], -1).flatten(-2)


def from_unsigned(
    values: Tensor,
    bits: int,
    scales: Tensor,
    group: int,
    zero_points: Tensor | None = None,
    order: Tensor | None = None,
) -> Quantized:
    """Return the matrix `(values - zero_points) * scales`, with its columns sorted by `order` if given.

    Without zero points it is symmetric: the middle of the unsigned range stands for zero.
    """
    middle = 1 << (bits - 1)
    # The offsets are float32, because 16 bits could not hold them exactly.
    offsets = None if zero_points is None else (middle - zero_points.float()) * scales.float()
    if order is not None:
        values = values[:, order]
    codes = pack_nibbles(values) if bits == 4 else (values ^ middle).view(torch.int8)
    weight = Quantized("int4" if bits == 4 else "int8", codes, scales, group, offsets)
    return weight if order is None else ActOrderWeight(**vars(weight), order=order)


def read_act_order(layer: Source, name: str, inputs: int, group: int) -> Tensor | None:
    """Return the permutation that sorts a matrix's columns by group, or None if they are sorted already.

    The tensor `name` (GPTQ's `g_idx`) gives each column's group.
    """
    if name not in layer:
        return None
    groups = layer.stored(name, inputs).long()
    sorted_groups = torch.arange(inputs, device=layer.device) // group
    if torch.equal(groups, sorted_groups):
        return None
    groups, order = groups.sort(stable=True)
    if not torch.equal(groups, sorted_groups):
        raise ConfigError(f"{layer.prefix}{name} does not put {group} columns in each group")
    return order


def read_8_bit(
    layer: Source, scale_name: str, shape: Sequence[int], block: Sequence[int], quantize_activations: bool
) -> Quantized:
    """Read an FP8 or INT8 `weight` that has one scale for each `block` of [outputs, inputs]."""
    (outputs, inputs), (block_outputs, block_inputs) = shape, block
    codes = layer.stored("weight", *layer.sharded_shape, dtypes=(torch.float8_e4m3fn, torch.int8))
    scales = layer.stored(scale_name)
    rows, groups = -(-outputs // block_outputs), -(-inputs // block_inputs)
    if scales.numel() != rows * groups or (groups > 1 and scales.shape != (rows, groups)):
        raise layer.checkpoint.shape_error(layer.prefix + scale_name, scales.shape, (rows, groups))
    if not scales.is_floating_point():
        raise ConfigError(f"{layer.prefix}{scale_name} holds {scales.dtype}, which is not supported")
    if scales.itemsize == 1:  # E8M0: powers of two, which bfloat16 holds exactly
        scales = scales.bfloat16()
    scales = scales.reshape(rows, groups).repeat_interleave(block_outputs, 0)[:outputs]
    # Activations are scaled token by token, so static scales for them go unused.
    layer.skip("input_scale", "input_zero_point", "input_scale_ub", "activation_scale")
    levels: Levels = "int8" if codes.dtype == torch.int8 else "fp8"
    return Quantized(
        levels, codes, scales, min(block_inputs, inputs), quantize_activations=quantize_activations
    )
