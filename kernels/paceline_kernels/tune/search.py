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


def improve(trial: Trial, best: Tiles, name: str, tiles: Iterable[Any], margin: float) -> None:
    """Make the fastest of `tiles` `best[name]`, if it wins by the fraction `margin`.

    A tile wins only if it gives the same results as the one that it replaces.
    """
    times = {}
    for tile in dict.fromkeys(tiles):
        with suppress(*UNUSABLE_TILE):
            times[tile] = trial.seconds(best | {name: tile})
    expected = trial.results(best, name)
    finalists = [best[name]]
    for tile in sorted(times, key=times.__getitem__)[:3]:
        if not all(map(_agree, trial.results(best | {name: tile}, name), expected)):
            log.warning("%s gives a wrong result for %s, so it is left out", tile, name)
        elif tile not in finalists:
            finalists.append(tile)
    seconds = _time_in_turns(trial, [best | {name: tile} for tile in finalists])
    if min(seconds) < seconds[0] * (1 - margin):
        best[name] = finalists[seconds.index(min(seconds))]


def report(step: str, trial: Trial, before: Tiles, after: Tiles) -> None:
    """Print the time with the tiles from before the search, and with those after it."""
    seconds = _time_in_turns(trial, [before] if after == before else [before, after])
    print(f"{step:>14}: {seconds[0] * 1e6:9.1f} -> {seconds[-1] * 1e6:9.1f} us", flush=True)


def _time_in_turns(trial: Trial, choices: list[Tiles]) -> list[float]:
    """Time each choice twice, in order and in reverse, since the GPU's clock falls as it heats."""
    forwards = [trial.seconds(tiles) for tiles in choices]
    backwards = [trial.seconds(tiles) for tiles in reversed(choices)]
    return [(first + second) / 2 for first, second in zip(forwards, reversed(backwards), strict=True)]


def _agree(actual: Tensor, expected: Tensor) -> bool:
    return bool((actual - expected).float().norm() <= MAX_RELATIVE_ERROR * expected.float().norm())
