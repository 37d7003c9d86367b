"""Tune attention's tiles over a spread of decode and prefill steps."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from math import prod

import torch
from triton.runtime.errors import OutOfResources

from paceline_kernels.attention.jobs import AttentionJobs, AttentionTile, JobPlanner
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.tune.problems import DECODE_STEPS, MODELS, PREFILL_STEPS, AttentionProblem, StepShape
from paceline_kernels.tune.timing import graph_seconds

MODEL = MODELS["llama-8b"]
BLOCK_SIZE = 64
DECODE_TILES = [
    AttentionTile(16, block_n, num_warps, num_stages, split_programs=256, min_split_keys=64)
    for block_n, num_warps in [(16, 1), (32, 1), (32, 2), (64, 1), (64, 2), (64, 4)]
    for num_stages in (2, 3, 4, 5)
]
PREFILL_TILES = [
    tile._replace(tma=tma)
    for tile in (
        AttentionTile(block_m=64, block_n=32, num_warps=4, num_stages=3),
        AttentionTile(block_m=64, block_n=32, num_warps=4, num_stages=4),
        AttentionTile(block_m=64, block_n=64, num_warps=4, num_stages=2),
        AttentionTile(block_m=64, block_n=64, num_warps=4, num_stages=3),
        AttentionTile(block_m=128, block_n=32, num_warps=4, num_stages=4),
        AttentionTile(block_m=128, block_n=64, num_warps=4, num_stages=2),
        AttentionTile(block_m=128, block_n=64, num_warps=8, num_stages=2, max_registers=128),
        AttentionTile(block_m=128, block_n=64, num_warps=8, num_stages=3),
        AttentionTile(block_m=256, block_n=64, num_warps=16, num_stages=3),
        AttentionTile(block_m=256, block_n=64, num_warps=8, num_stages=3),
    )
    for tma in (False, True)
]
INVARIANT_TILES = [tile for tile in PREFILL_TILES if tile.block_m == 64]


def _jobs(problem: AttentionProblem, tile: AttentionTile) -> list[AttentionJobs]:
    group_size = MODEL.num_heads // MODEL.num_kv_heads
    return problem.jobs(
        JobPlanner.create(MODEL.num_kv_heads, group_size, decode_tile=tile, prefill_tile=tile)
    )


def _attend(problem: AttentionProblem, jobs: list[AttentionJobs]) -> None:
    for cache in problem.caches:
        paged_attention_triton(problem.queries, cache, problem.tokens, scale=0.1, jobs=jobs)


def _launch_once(tile: AttentionTile) -> None:
    problem = AttentionProblem(MODEL, [1], [64], BLOCK_SIZE, torch.device("meta"))
    _attend(problem, _jobs(problem, tile))


def launches() -> Iterator[Callable[[], None]]:
    """Yield one launch of every kernel variant that tuning will compile."""
    return (partial(_launch_once, tile) for tile in DECODE_TILES + PREFILL_TILES)


def _fastest(tiles: list[AttentionTile], steps: dict[str, StepShape]) -> AttentionTile:
    """Return the tile whose times on `steps` have the lowest geometric mean."""
    problems = [AttentionProblem(MODEL, *step, BLOCK_SIZE, torch.device("cuda")) for step in steps.values()]
    print("microseconds:", *steps, sep=" | ")
    scores = {}
    for tile in tiles:
        with suppress(OutOfResources):
            times = [
                graph_seconds(partial(_attend, problem, _jobs(problem, tile))) / len(problem.caches)
                for problem in problems
            ]
            print(*map(int, tile), "|", *(f"{time * 1e6:.1f}" for time in times))
            scores[tile] = prod(times)
    return min(scores, key=scores.__getitem__)


def tune() -> dict[str, AttentionTile]:
    decode_tile = _fastest(DECODE_TILES, DECODE_STEPS)
    split_variants = [
        decode_tile._replace(split_programs=programs, min_split_keys=keys, prefetch_programs=prefetching)
        for programs in (256, 384)
        for keys in (32, 64)
        for prefetching in (0, 128, 512)
    ]
    return {
        "decode": _fastest([decode_tile, *split_variants], DECODE_STEPS),
        "prefill": _fastest(PREFILL_TILES, PREFILL_STEPS),
        "long prefill": _fastest(PREFILL_TILES, {"1x8192": PREFILL_STEPS["1x8192"]}),
        "invariant": _fastest(INVARIANT_TILES, DECODE_STEPS | {"prompts": PREFILL_STEPS["16x512"]}),
    }
