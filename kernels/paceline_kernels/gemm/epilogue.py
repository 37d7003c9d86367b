"""The epilogue of a dense GEMM: bias, then the activation or the residual, then the store."""

from __future__ import annotations

from paceline_kernels.activation import activate
from paceline_kernels.language import jit, tl


@jit
def gemm_epilogue(
    acc: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    m_start: tl.tensor,
    n_start: tl.tensor,
    M: tl.tensor,
    N: tl.tensor,
    out_width: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Finish and store the tile `acc`. A gated activation halves it, so `out_width` is N or N // 2."""
    BLOCK_M: tl.constexpr = acc.shape[0]
    BLOCK_N: tl.constexpr = acc.shape[1]
    m, n = (m_start + tl.arange(0, BLOCK_M))[:, None].to(tl.int64), (n_start + tl.arange(0, BLOCK_N))[None, :]
    if bias is not None:
        acc += tl.load(bias + n, n < N).to(tl.float32)
    if ACTIVATION is not None:
        result, columns = activate(acc, n_start, ACTIVATION)
        tl.store(out + m * out_width + columns, result, (m < M) & (columns < out_width))
    else:
        offsets, mask = m * N + n, (m < M) & (n < N)
        if residual is not None:
            # Cast first, so that the tile crosses shared memory at half the size.
            acc = acc.to(out.dtype.element_ty) + tl.load(residual + offsets, mask)
        tl.store(out + offsets, acc, mask)
