"""ggml's quantised block types, which GGUF files hold.

Five- and six-bit values are widened to bytes, and the K-quants' two levels of scales are multiplied into
one. Each unpacker takes the bytes of a matrix as [rows, blocks, bytes in a block].
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from paceline.weights.gguf.header import TENSOR_TYPES
from paceline.weights.quantization.base import Format
from paceline.weights.quantization.matrices import join_quantized
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized, pack_nibbles

CHUNK_ROWS = 4096  # unpacked at a time, which bounds the temporaries


def _unpack_bits(data: Tensor, bits: int, span: int) -> Tensor:
    """Unpack values of `bits` bits each.

    Every `span` bytes hold `span` consecutive values in their lowest bits, the next `span` values in the bits
    above those, and so on.
    """
    spans, mask = data.unflatten(-1, (-1, span)), (1 << bits) - 1
    return torch.stack([(spans >> shift) & mask for shift in range(0, 8, bits)], -2).flatten(-3)


def _float16_at(blocks: Tensor, offset: int) -> Tensor:
    return blocks[..., offset : offset + 2].contiguous().view(torch.float16)


def _to_quantized(values: Tensor, bits: int, scales: Tensor, minima: Tensor | None = None) -> Quantized:
    """Return the matrix `values * scales + minima`. Without minima, the middle value stands for zero."""
    middle = 1 << (bits - 1)
    offsets = None if minima is None else (minima.float() + middle * scales.float()).flatten(1)
    values, scales = values.flatten(1), scales.flatten(1)
    codes = pack_nibbles(values) if bits == 4 else values.view(torch.int8) - middle
    group = values.shape[1] // scales.shape[1]
    return Quantized("int4" if bits == 4 else "int8", codes, scales, group, offsets)


def _unpack_q4_or_q5(blocks: Tensor, bits: int, has_minimum: bool) -> Quantized:
    """A block of 32: a scale, a minimum if any, the fifth bits if any, and then the lower four bits."""
    values = _unpack_bits(blocks[..., -16:], bits=4, span=16)
    if bits == 5:
        values |= _unpack_bits(blocks[..., -20:-16], bits=1, span=1) << 4
    minima = _float16_at(blocks, 2) if has_minimum else None
    return _to_quantized(values, bits, _float16_at(blocks, 0), minima)


def _unpack_q4_k_or_q5_k(blocks: Tensor, bits: int) -> Quantized:
    """A block of 256: a factor for its scales, one for its minima, eight of each, and then the values."""
    values = _unpack_bits(blocks[..., -128:], bits=4, span=32)
    if bits == 5:
        values |= _unpack_bits(blocks[..., 16:48], bits=1, span=32) << 4
    # Scales and minima have six bits. The first four of each fill the low bits of a byte. The last four keep
    # their low four bits in `low_bits`, and their top two in the spare bits of the first four.
    scales, minima, low_bits = blocks[..., 4:16].split(4, -1)
    scales = torch.cat([scales & 63, (low_bits & 15) | (scales >> 6 << 4)], -1)
    minima = torch.cat([minima & 63, (low_bits >> 4) | (minima >> 6 << 4)], -1)
    scale_factor, minimum_factor = _float16_at(blocks, 0).float(), -_float16_at(blocks, 2).float()
    return _to_quantized(values, bits, scales * scale_factor, minima * minimum_factor)


def _unpack_q6_k(blocks: Tensor) -> Quantized:
    """A block of 256: the lower four bits, the upper two, sixteen INT8 scales, and a factor for those."""
    low = _unpack_bits(blocks[..., :128], bits=4, span=64)
    high = _unpack_bits(blocks[..., 128:192], bits=2, span=32)
    scales = blocks[..., 192:208].view(torch.int8) * _float16_at(blocks, 208).float()
    return _to_quantized(low | (high << 4), 6, scales)


def _unpack_q8_0(blocks: Tensor) -> Quantized:
    """A block of 32: a scale, and then INT8 values."""
    codes = blocks[..., 2:].flatten(1).view(torch.int8)
    return Quantized("int8", codes, _float16_at(blocks, 0).flatten(1), group=32)


UNPACKERS: dict[str, Callable[[Tensor], Quantized]] = {
    "Q4_0": partial(_unpack_q4_or_q5, bits=4, has_minimum=False),
    "Q4_1": partial(_unpack_q4_or_q5, bits=4, has_minimum=True),
    "Q5_0": partial(_unpack_q4_or_q5, bits=5, has_minimum=False),
    "Q5_1": partial(_unpack_q4_or_q5, bits=5, has_minimum=True),
    "Q8_0": _unpack_q8_0,
    "Q4_K": partial(_unpack_q4_k_or_q5_k, bits=4),
    "Q5_K": partial(_unpack_q4_k_or_q5_k, bits=5),
    "Q6_K": _unpack_q6_k,
}


class Ggml(Format):
    dummy_quantizer = OnlineQuantizer("int4", group=32)

    def read(self, layer: Source, *shape: int) -> Quantized | None:
        """`gguf_tensors` names a quantised matrix after its type, as in `q_proj.Q4_K`."""
        for name, block_values, block_bytes in TENSOR_TYPES.values():
            if name in layer:
                blocks = layer.stored(name).unflatten(-1, (-1, block_bytes))
                stored_shape = (*blocks.shape[:-2], blocks.shape[-2] * block_values)
                if stored_shape != shape:
                    raise layer.checkpoint.shape_error(f"{layer.prefix}weight", stored_shape, shape)
                return join_quantized(list(map(UNPACKERS[name], blocks.split(CHUNK_ROWS))), torch.cat)
        return None
