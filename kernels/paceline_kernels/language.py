"""Triton's names, and the pieces that every kernel shares. Without Triton, only the twins can run."""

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

__all__ = ["TensorDescriptor", "jit", "pdl_wait", "prefetch_rows", "tl"]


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
    rows: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    THREADS: tl.constexpr,
) -> None:
    """Start moving the first `width` elements of `count` rows into L2, one piece a thread (Hopper only)."""
    PIECES: tl.constexpr = max(THREADS // ROWS, 1)
    index, piece = tl.arange(0, ROWS * PIECES), width // PIECES
    start = rows + tl.minimum(index // PIECES, count - 1) * stride + index % PIECES * piece
    size = piece * (rows.dtype.element_ty.primitive_bitwidth // 8)
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [start, size + tl.zeros_like(index)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )
