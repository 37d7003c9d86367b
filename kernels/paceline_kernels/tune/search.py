"""Coordinate descent over the tiles of GEMMs that are timed together: one GEMM's tile varies at a time."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from triton.runtime.errors import OutOfResources

Tiles = dict[str, Any]  # a tile for each GEMM, by its name


def improve(
    seconds: Callable[[Tiles], float], best: Tiles, name: str, tiles: Iterable[Any], margin: float
) -> float:
    """Make the fastest of `tiles` `best[name]`, if it wins by the fraction `margin`. Return `best`'s time."""
    times = {}
    for tile in [best[name], *tiles]:
        with suppress(OutOfResources):
            times[tile] = seconds(best | {name: tile})
    # The clock drifts with heat, so the finalists take turns.
    finalists = dict.fromkeys((best[name], *sorted(times, key=times.__getitem__)[:3]), 0.0)
    for tile in [*finalists, *reversed(finalists)]:
        finalists[tile] += seconds(best | {name: tile}) / 2
    winner = min(finalists, key=finalists.__getitem__)
    if finalists[winner] < finalists[best[name]] * (1 - margin):
        best[name] = winner
    return finalists[best[name]]


def report(num_tokens: int, before: float, after: float, best: Tiles) -> None:
    tiles = (tile and tuple(tile) for tile in best.values())
    print(f"{num_tokens:5} tokens: {before * 1e6:8.1f} -> {after * 1e6:8.1f} us", *tiles, flush=True)
