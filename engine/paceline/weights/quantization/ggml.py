"""GGUF's blocks. Five- and six-bit values widen to bytes, and scales of scales are multiplied out."""

from collections.abc import Callable

import torch
from torch import Tensor

from paceline.weights.gguf.header import TYPES
from paceline.weights.quantization.base import Format
from paceline.weights.quantization.matrices import Rounding, combine
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized, pack_nibbles

PIECE_ROWS = 4096


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` of bytes holds that many values in its lowest bits, then as many in the next, and so on."""
    runs = data.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -2).flatten(-3)


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16)


def _weight(fields: Tensor, bits: int, scales: Tensor, least: Tensor | None = None) -> Quantized:
    """fields * scales + least. With no `least`, the middle of their range means zero."""
    middle, fields = 1 << bits - 1, fields.flatten(1)
    offsets = None if least is None else (least.float() + middle * scales.float()).flatten(1)
    codes = pack_nibbles(fields) if bits == 4 else fields.view(torch.int8) - middle
    scales = scales.flatten(1)
    return Quantized(
        "int4" if bits == 4 else "int8", codes, scales, fields.shape[1] // scales.shape[1], offsets
    )


def _plain(blocks: Tensor, bits: int, has_least: bool) -> Quantized:
    fields = _fields(blocks[..., -16:], 4, 16)
    if bits == 5:
        fields |= _fields(blocks[..., -20:-16], 1, 1) << 4
    return _weight(fields, bits, _half(blocks, 0), _half(blocks, 2) if has_least else None)


def _nested(blocks: Tensor, bits: int) -> Quantized:
    fields = _fields(blocks[..., -128:], 4, 32)
    if bits == 5:
        fields |= _fields(blocks[..., 16:48], 1, 32) << 4
    # Eight scales and eight minima of six bits. The last four of each lend their top bits to the first four.
    scales, minima, shared = blocks[..., 4:16].split(4, -1)
    scales = torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], -1)
    minima = torch.cat([minima & 63, shared >> 4 | minima >> 6 << 4], -1)
    return _weight(fields, bits, scales * _half(blocks, 0).float(), minima * -_half(blocks, 2).float())


def _q6_k(blocks: Tensor) -> Quantized:
    fields = _fields(blocks[..., :128], 4, 64) | _fields(blocks[..., 128:192], 2, 32) << 4
    return _weight(fields, 6, blocks[..., 192:208].view(torch.int8) * _half(blocks, 208).float())


def _q8_0(blocks: Tensor) -> Quantized:
    return Quantized("int8", blocks[..., 2:].flatten(1).view(torch.int8), _half(blocks, 0).flatten(1), 32)


UNPACKERS: dict[str, Callable[[Tensor], Quantized]] = {
    "Q4_0": lambda blocks: _plain(blocks, 4, has_least=False),
    "Q4_1": lambda blocks: _plain(blocks, 4, has_least=True),
    "Q5_0": lambda blocks: _plain(blocks, 5, has_least=False),
    "Q5_1": lambda blocks: _plain(blocks, 5, has_least=True),
    "Q8_0": _q8_0,
    "Q4_K": lambda blocks: _nested(blocks, 4),
    "Q5_K": lambda blocks: _nested(blocks, 5),
    "Q6_K": _q6_k,
}


class Ggml(Format):
    imitation = Rounding("int4", 32)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        for kind, values, size in TYPES.values():
            if kind in layer:
                blocks = layer.stored(kind).unflatten(-1, (-1, size))
                if (found := (*blocks.shape[:-2], blocks.shape[-2] * values)) != shape:
                    raise layer.checkpoint.misshapen(f"{layer.prefix}weight", found, shape)
                return combine([UNPACKERS[kind](piece) for piece in blocks.split(PIECE_ROWS)], torch.cat)
        return None
