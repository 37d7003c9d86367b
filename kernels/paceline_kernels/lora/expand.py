"""The second half of a low-rank adapter, as a kernel adds it to a tile that it already holds.

Several slots share one product, in which a token's ranks are zero under every slot but its own.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from paceline_kernels.language import jit, tl


class Update(NamedTuple):
    low: Any  # [tokens, parts, rank]: each token, projected down by its own adapter
    slots: Any
    up: Any
    parts: Any
    RANK: Any
    PARTS: Any
    WIDTH: Any  # (slot, rank) pairs in one step


@jit
def _up_tile(update: Update, own: tl.tensor, n: tl.tensor, step: tl.tensor, N: tl.tensor) -> tl.tensor:
    """[outputs, (slot, rank)], reading only the slots that a token has."""
    k = step * update.WIDTH + tl.arange(0, update.WIDTH)[None, :]
    used = tl.max((own[:, None] == k // update.RANK).to(tl.int32), 0, keep_dims=True) > 0
    at = update.up + ((k // update.RANK).to(tl.int64) * N + n[:, None]) * update.RANK + k % update.RANK
    return tl.load(at, tl.max_constancy(used, (1, 16)) & (n < N)[:, None], 0.0)


@jit
def start_update(update: Update, m: tl.tensor, n: tl.tensor, M: tl.tensor, N: tl.tensor) -> tl.tuple:
    """All that can be read before `pdl_wait`, for the tile of rows `m` and outputs `n`."""
    own = tl.load(update.slots + m, m < M, -1)
    first = tl.min(tl.where(own < 0, 1 << 16, own)) * update.RANK // update.WIDTH
    end = tl.cdiv((tl.max(own) + 1) * update.RANK, update.WIDTH)
    return own, tl.load(update.parts + n, n < N, -1), first, end, _up_tile(update, own, n, first, N)


@jit
def _add_step(
    y: tl.tensor, update: Update, started: tl.tuple, columns: tl.tensor, m: tl.tensor, step: tl.tensor
) -> tl.tensor:
    k = step * update.WIDTH + tl.arange(0, update.WIDTH)[None, :]
    mine = started[0][:, None] == k // update.RANK
    for part in tl.static_range(update.PARTS):
        ranks = tl.load(
            update.low + (m[:, None] * update.PARTS + part) * update.RANK + k % update.RANK, mine, 0.0
        )
        own = tl.where((started[1] == part)[:, None], columns, 0.0) if update.PARTS > 1 else columns
        y = tl.dot(ranks, own.to(ranks.dtype).T, y, input_precision="ieee")
    return y


@jit
def finish_update(
    y: tl.tensor, update: Update, started: tl.tuple, m: tl.tensor, n: tl.tensor, N: tl.tensor
) -> tl.tensor:
    own, _, first, end, columns = started
    y = _add_step(y, update, started, columns, m, first)
    for step in tl.range(first + 1, end, num_stages=1):
        y = _add_step(y, update, started, _up_tile(update, own, n, step, N), m, step)
    return y
