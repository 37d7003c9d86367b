"""Pack weights into the order in which the CPU's GEMM reads them.

A panel holds the weights of two vectors' worth of outputs, input after input, so a GEMM reads memory
once and in order. In bfloat16 its halves are interleaved: a shift then unpacks one, and a mask the other.
In a quantised panel, each group of inputs is followed by its scales and any offsets, and an output's codes
stay together in twos (int8) or eights (4 bits).
"""

import ctypes
import math
import mmap
import threading
from array import array
from contextlib import suppress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline_kernels.cpu.library import library
from paceline_kernels.launch import ceil_div
from paceline_kernels.quant.layout import NIBBLE_LEVELS, Quantized, Weight

FORMATS = (torch.float32, torch.bfloat16, torch.float16, torch.int8)  # as linear.c numbers them
QUANTIZED_FORMATS = {"int8": 3, "int4": 4, "fp8": 5, "fp4": 6, "nf4": 6}
TABLES = {
    name: torch.tensor(levels, dtype=torch.float32, device="cpu") for name, levels in NIBBLE_LEVELS.items()
}
GROUP = 32  # inputs that share a scale in `to_int8`
PIECE_VALUES = 1 << 18  # packed at a time, so that the temporaries stay in cache
SLAB_BYTES = 64 << 20


class PackedWeight(NamedTuple):
    panels: Tensor  # bytes, one row a panel
    outputs: int
    inputs: int
    # `PackedWeight` in linear.c. Kernels get its address, so it may change under a graph.
    fields: "array[int]"


def sixteen_bit_type(weight: Tensor) -> torch.dtype:
    """Return bfloat16 if it holds `weight` exactly or float16 would overflow, and otherwise float16."""
    if all(torch.equal(piece.bfloat16().float(), piece) for piece in weight.flatten().split(PIECE_VALUES)):
        return torch.bfloat16
    return torch.float16 if torch.stack(weight.aminmax()).half().isfinite().all() else torch.bfloat16


def to_int8(weight: Tensor) -> Quantized:
    """Quantise to int8, with a bfloat16 scale for each GROUP inputs."""
    groups = F.pad(weight, (0, -weight.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # bfloat16 rounds by at most 1 part in 256, so no quotient reaches 127.5.
    scales = (groups.abs().amax(2, keepdim=True) / 127).clamp(min=1e-30).bfloat16()
    codes = (groups / scales.float()).round_().to(torch.int8).flatten(1)[:, : weight.shape[1]]
    return Quantized("int8", codes, scales[..., 0], GROUP)


@torch.inference_mode()
def pack(weight: Weight, dtype: torch.dtype = torch.float32) -> PackedWeight:
    """Pack a float32 matrix as `dtype`, or a quantised one as it is."""
    (outputs, inputs), width = weight.shape, ctypes.c_long.in_dll(library(), "panel_width").value
    step, panels = ceil_div(PIECE_VALUES, width * inputs), None
    for first in range(0, ceil_div(outputs, width), step):
        piece = weight[first * width : (first + step) * width]
        if isinstance(piece, Tensor):
            piece = to_int8(piece) if dtype == torch.int8 else piece.to(dtype)
        lines = (
            _panel_bytes(piece, width) if isinstance(piece, Tensor) else _quantized_panel_bytes(piece, width)
        ).flatten(1)
        if panels is None:
            panels = _slabs.take(ceil_div(outputs, width) * lines.shape[1]).view(-1, lines.shape[1])
        panels[first : first + step] = lines
    assert panels is not None
    if isinstance(piece, Tensor):
        table, format, grouping = 0, FORMATS.index(dtype), (GROUP, 0, False)
    else:
        table = TABLES[piece.levels].data_ptr() if piece.levels in TABLES else 0
        format = QUANTIZED_FORMATS[piece.levels]
        grouping = _group_size(piece), FORMATS.index(piece.scales.dtype), piece.offsets is not None
    fields = panels.data_ptr(), table, format, outputs, inputs, panels.shape[1], *grouping
    return PackedWeight(panels, outputs, inputs, array("q", fields))


def _panel_bytes(matrix: Tensor, width: int) -> Tensor:
    """Return the bytes of [panels, the matrix's columns, a panel's outputs]."""
    lines = F.pad(matrix, (0, 0, 0, -len(matrix) % width)).unflatten(0, (-1, width)).mT
    if matrix.dtype == torch.bfloat16:
        lines = lines.unflatten(-1, (2, -1)).mT
    return lines.flatten().view(torch.uint8).view(*lines.shape[:2], -1)


def _group_size(weight: Quantized) -> int:
    """Return a divisor of its group size that needs little padding and keeps sums in int32."""
    inputs = weight.shape[1]
    return math.gcd(128, weight.group if weight.group < inputs else 0, ceil_div(inputs, GROUP) * GROUP)


def _quantized_panel_bytes(weight: Quantized, width: int) -> Tensor:
    if weight.offsets is not None and weight.levels not in ("int8", "int4"):
        raise ValueError(f"the CPU kernels take no offsets with {weight.levels}")
    size, inputs, codes = _group_size(weight), weight.shape[1], weight.codes.view(torch.uint8)
    scale_columns = torch.arange(0, inputs, size) // weight.group
    word = {"fp8": torch.uint8, "int8": torch.int16}.get(weight.levels, torch.int32)
    words = F.pad(codes, (0, -inputs % size * codes.shape[1] // inputs)).flatten().view(word)
    parts = [
        _panel_bytes(words.view(len(codes), -1), width),
        _panel_bytes(weight.scales[:, scale_columns], width),
    ]
    if weight.offsets is not None:
        parts.append(_panel_bytes(weight.offsets[:, scale_columns].float(), width))
    return torch.cat([part.view(len(part), len(scale_columns), -1) for part in parts], 2)


class _Slabs(threading.local):
    """Allocates memory in huge pages, which stream faster. A slab is freed with the last weight in it."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> Tensor:
        if size > len(self._rest):
            slab = mmap.mmap(-1, max(size, SLAB_BYTES), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):  # only Linux takes this advice
                slab.madvise(mmap.MADV_HUGEPAGE)
            self._rest = torch.frombuffer(slab, dtype=torch.uint8)
        taken, self._rest = self._rest[:size], self._rest[ceil_div(size, 64) * 64 :]
        return taken


_slabs = _Slabs()
