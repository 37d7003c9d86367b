"""The elementwise parts of Gated DeltaNet, which its decode and prefill kernels share."""

from __future__ import annotations

from paceline_kernels.language import jit, tl
from paceline_kernels.recurrent import reference

L2_NORM_EPS = tl.constexpr(reference.L2_NORM_EPS)


@jit
def load_taps(
    conv_weight: tl.tensor, first_channel: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """Return the convolution's weights for `size` channels, [BLOCK, taps]."""
    channel, tap = tl.arange(0, BLOCK)[:, None], tl.arange(0, L.block_taps)[None, :]
    mask = (channel < size) & (tap < L.conv_width)
    return tl.load(conv_weight + (first_channel + channel) * L.conv_width + tap, mask, 0.0).to(tl.float32)


@jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Heads with a long memory have a very negative `x`, where 1 + exp(x) would round their decay away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(
        small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small)
    )


@jit
def unit(x: tl.tensor) -> tl.tensor:
    """Scale the last dimension to length 1."""
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) + L2_NORM_EPS)


@jit
def gated_norm(
    x: tl.tensor, z: tl.tensor, weight: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr
) -> tl.tensor:
    return (
        x
        * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / SIZE + eps)
        * (weight.to(tl.float32) * silu(z.to(tl.float32)))
    )
