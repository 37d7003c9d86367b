"""Attention's queries for an FP8 cache, which Triton widens to the queries' type."""

from __future__ import annotations

from paceline_kernels.language import jit, tl

FLOAT32_EXPONENT = tl.constexpr(0x7F800000)


@jit
def queries_for_fp8(q: tl.tensor, key_scale: tl.tensor) -> tl.tuple:
    """Return the queries to multiply with the cached keys, and the factor that turns products into scores.

    One instruction widens two FP8 numbers to float16, but bfloat16 takes a slow one for each. So bfloat16
    queries become float16. Each row is first divided by a power of two, which fits it into that range.
    """
    if q.dtype == tl.bfloat16:
        wide = q.to(tl.float32)
        largest = tl.maximum(tl.max(tl.abs(wide), 1, keep_dims=True), 1e-30)
        power = (largest.to(tl.int32, bitcast=True) & FLOAT32_EXPONENT).to(tl.float32, bitcast=True)
        q, key_scale = (wide / power).to(tl.float16), key_scale * power
    return q, key_scale
