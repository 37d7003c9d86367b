"""Triton's names, and the device functions that every kernel shares.

Where Triton is not installed, the kernels' modules still import, for their references.
"""

from __future__ import annotations

from importlib.util import find_spec

if find_spec("triton"):
    import triton.language as tl
    from triton import jit
    from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
    from triton.tools.tensor_descriptor import TensorDescriptor
else:
    from unittest.mock import MagicMock

    tl = jit = TensorDescriptor = MagicMock()

__all__ = ["TensorDescriptor", "jit", "pdl_launch_next", "pdl_wait", "prefetch_rows", "tl"]


@jit
def pdl_launch_next(HOPPER: tl.constexpr) -> None:
    """Let the next kernel start now, sooner than `pdl_wait` would."""
    if HOPPER:
        gdc_launch_dependents()


@jit
def pdl_wait(HOPPER: tl.constexpr) -> None:
    """Let the next kernel start, then wait until all earlier kernels have finished and flushed their writes.

    Under programmatic dependent launch, the code before this call can run ahead of any number of earlier
    kernels, back to the last ordinary launch (`launch(..., pdl=False)`, or any of PyTorch's). So that code
    may write nothing, and may read only what was complete before that launch began: weights, and the step's
    metadata (positions, request slots, block tables, attention jobs and LoRA slots). Whoever writes metadata
    on the device must follow that kernel with an ordinary launch. A prefetch into L2 is safe for any address.
    """
    if HOPPER:
        gdc_launch_dependents()
        gdc_wait()


@jit
def prefetch_rows(
    first_row: tl.tensor,
    stride: tl.tensor,
    num_rows: tl.tensor,
    width: tl.tensor,
    BLOCK_ROWS: tl.constexpr,
    NUM_THREADS: tl.constexpr,
) -> None:
    """Prefetch the first `width` elements of `num_rows` rows into L2, one piece a thread. Hopper only."""
    PIECES: tl.constexpr = max(NUM_THREADS // BLOCK_ROWS, 1)  # of each row
    index, piece_width = tl.arange(0, BLOCK_ROWS * PIECES), width // PIECES
    start = first_row + tl.minimum(index // PIECES, num_rows - 1) * stride + index % PIECES * piece_width
    size = piece_width * (first_row.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [start, size + tl.zeros_like(index)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
