"""Coordinate descent over the tiles of kernels that are timed together: one tile varies at a time."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from triton.compiler.errors import CompilationError
from triton.runtime.errors import OutOfResources

from paceline_kernels.tile_cache import Sections

log = logging.getLogger("paceline")

Tiles = dict[str, Any]  # a tile for each kernel, by its name
UNUSABLE_TILE = (OutOfResources, CompilationError)
MAX_RELATIVE_ERROR = 0.02  # between two tiles' results, which differ only in their order of summation


class TuningJob(NamedTuple):
    title: str
    launches: Iterable[Callable[[], None]]  # one for each kernel variant that it will compile
    tune: Callable[[], Sections]


class Trial(Protocol):
    """Some kernels and their inputs."""

    def seconds(self, tiles: Tiles) -> float: ...

    def results(self, tiles: Tiles, name: str) -> list[Tensor]:
        """Return outputs that depend on the kernel `name`. They are the same for every sound tile."""


def improve(trial: Trial, best: Tiles, name: str, tiles: Iterable[Any], margin: float) -> float:
    """Make the fastest of `tiles` `best[name]`, if it wins by the fraction `margin`. Return `best`'s time.

    A tile wins only if it gives the same results as the one that it replaces.
    """
    times = {}
    for tile in dict.fromkeys(tiles):
        with suppress(*UNUSABLE_TILE):
            times[tile] = trial.seconds(best | {name: tile})
    expected = trial.results(best, name)
    finalists = {best[name]: 0.0}
    for tile in sorted(times, key=times.__getitem__)[:3]:
        if all(map(_agree, trial.results(best | {name: tile}, name), expected)):
            finalists[tile] = 0.0
        else:
            log.warning("%s gives a wrong result for %s, so it is left out", tile, name)
    # The clock drifts with heat, so the finalists take turns.
    for tile in [*finalists, *reversed(finalists)]:
        finalists[tile] += trial.seconds(best | {name: tile}) / 2
    winner = min(finalists, key=finalists.__getitem__)
    if finalists[winner] < finalists[best[name]] * (1 - margin):
        best[name] = winner
    return finalists[best[name]]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).float().norm() <= MAX_RELATIVE_ERROR * expected.float().norm())


def report(step: str, before: float, after: float) -> None:
    print(f"{step:>14}: {before * 1e6:9.1f} -> {after * 1e6:9.1f} us", flush=True)
