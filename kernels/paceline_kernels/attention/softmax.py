"""The online softmax of FlashAttention, in base 2, and the merging of its partial results."""

from __future__ import annotations

import math

from paceline_kernels.language import jit, tl

# Below any score, yet finite: a query that has seen only masked keys must not subtract infinities.
NO_SCORE = tl.constexpr(-1e30)
LOG2_E = tl.constexpr(math.log2(math.e))
# A row of split-KV's partial results is its output and then its log-sum-exp, padded to 16 bytes.
LSE_WIDTH = tl.constexpr(4)


@jit
def cap_scores(scores: tl.tensor, SOFT_CAP: tl.constexpr) -> tl.tensor:
    """Bound the scores with a tanh, if there is a cap."""
    if SOFT_CAP is not None:
        scores = SOFT_CAP * (2 * tl.sigmoid(scores * (2 / SOFT_CAP)) - 1)
    return scores


@jit
def softmax_step(
    row_max: tl.tensor, row_sum: tl.tensor, acc: tl.tensor, scores: tl.tensor, v: tl.tensor, scale: tl.tensor
) -> tl.tuple:
    """Add a tile of keys to each row's running maximum, sum of weights and weighted sum of values."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) * scale)
    p, rescale = tl.exp2(scores * scale - new_max[:, None]), tl.exp2(row_max - new_max)
    row_sum = row_sum * rescale + tl.sum(p, 1)
    return new_max, row_sum, tl.dot(p.to(v.dtype), v, acc * rescale[:, None], input_precision="ieee")


@jit
def merge_splits(
    partials: tl.tensor,
    num_splits: tl.tensor,
    split_stride: tl.tensor,
    num_rows: tl.tensor,
    BLOCK_R: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    """Average the splits' outputs by their shares of the softmax, BLOCK_S splits at a time."""
    BLOCK_S: tl.constexpr = max(4096 // (BLOCK_R * BLOCK_D), 1)  # more would spill registers
    row, d = tl.arange(0, BLOCK_R)[None, :, None], tl.arange(0, BLOCK_D)[None, None, :]
    row_max = tl.full((1, BLOCK_R, 1), NO_SCORE, tl.float32)
    row_sum, acc = tl.zeros((1, BLOCK_R, 1), tl.float32), tl.zeros((1, BLOCK_R, BLOCK_D), tl.float32)
    for first_split in range(0, num_splits, BLOCK_S):
        split = first_split + tl.arange(0, BLOCK_S)[:, None, None]
        partial = partials + split * split_stride + row * (BLOCK_D + LSE_WIDTH)
        mask = (split < num_splits) & (row < num_rows)
        lse = tl.load(partial + BLOCK_D, mask, NO_SCORE, cache_modifier=".cg")
        outputs = tl.load(partial + d, mask, 0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(lse, 0, keep_dims=True))
        weights, rescale = tl.exp2(lse - new_max), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(weights, 0, keep_dims=True)
        acc = acc * rescale + tl.sum(weights * outputs, 0, keep_dims=True)
        row_max = new_max
    return (acc / row_sum).reshape(BLOCK_R, BLOCK_D)
