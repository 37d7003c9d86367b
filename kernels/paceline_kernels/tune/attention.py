"""Tune attention's tiles over a spread of steps."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import prod

import torch
from triton.runtime.errors import OutOfResources

from paceline_kernels.attention.jobs import AttentionJobs, AttentionTile
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.tune.problems import DECODE_STEPS, MODELS, PREFILL_STEPS, AttentionProblem
from paceline_kernels.tune.timing import graph_seconds

MODEL = MODELS["llama-8b"]
NARROW = [
    AttentionTile(16, keys, warps, stages, split_programs=256, split_keys=64)
    for keys, warps in [(16, 1), (32, 1), (32, 2), (64, 1), (64, 2), (64, 4)]
    for stages in (2, 3, 4, 5)
]
WIDE = [
    AttentionTile(pairs, keys, warps, stages, tma=tma, registers=registers)
    for pairs, keys, warps, stages, registers in [
        *[(64, 32, 4, 3, 0), (64, 32, 4, 4, 0), (64, 64, 4, 2, 0), (64, 64, 4, 3, 0), (128, 32, 4, 4, 0)],
        *[
            (128, 64, 4, 2, 0),
            (128, 64, 8, 2, 128),
            (128, 64, 8, 3, 0),
            (256, 64, 16, 3, 0),
            (256, 64, 8, 3, 0),
        ],
    ]
    for tma in (False, True)
]
INVARIANT = [tile for tile in WIDE if tile.pairs == 64]
BLOCK_SIZE = 64


def _jobs(problem: AttentionProblem, tile: AttentionTile) -> list[AttentionJobs]:
    return problem.jobs(replace(problem.planner(), narrow=tile, wide=tile, long=None))


def _attend(problem: AttentionProblem, jobs: list[AttentionJobs]) -> None:
    for cache in problem.caches:
        paged_attention_triton(problem.queries, cache, problem.tokens, 0.1, None, jobs)


def _launch_once(tile: AttentionTile) -> None:
    problem = AttentionProblem(MODEL, [1], [64], BLOCK_SIZE, torch.device("meta"))
    _attend(problem, _jobs(problem, tile))


def launches() -> Iterator[Callable[[], None]]:
    """One launch of every variant that tuning will compile."""
    return (partial(_launch_once, tile) for tile in NARROW + WIDE)


def _best(tiles: list[AttentionTile], steps: dict[str, tuple[list[int], list[int]]]) -> AttentionTile:
    """By the geometric mean of its times."""
    problems = [AttentionProblem(MODEL, *step, BLOCK_SIZE, torch.device("cuda")) for step in steps.values()]
    print("microseconds:", *steps, sep=" | ")
    scores = {}
    for tile in tiles:
        with suppress(OutOfResources):
            runs = [(partial(_attend, each, _jobs(each, tile)), len(each.caches)) for each in problems]
            times = [graph_seconds(run) / layers for run, layers in runs]
            print(*map(int, tile), "|", *(f"{time * 1e6:.1f}" for time in times))
            scores[tile] = prod(times)
    return min(scores, key=scores.__getitem__)


def tune() -> dict[str, AttentionTile]:
    narrow = _best(NARROW, DECODE_STEPS)
    splits = [
        narrow._replace(split_programs=programs, split_keys=keys, prefetching=prefetching)
        for programs in (256, 384)
        for keys in (32, 64)
        for prefetching in (0, 128, 512)
    ]
    return {
        "narrow": _best([narrow, *splits], DECODE_STEPS),
        "wide": _best(WIDE, PREFILL_STEPS),
        "long": _best(WIDE, {"1x8192": PREFILL_STEPS["1x8192"]}),
        "invariant": _best(INVARIANT, DECODE_STEPS | {"prompts": PREFILL_STEPS["16x512"]}),
    }
