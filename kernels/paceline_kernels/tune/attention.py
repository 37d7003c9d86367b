"""Tune attention's tiles over a spread of decode and prefill steps."""

from collections.abc import Iterable
from functools import partial
from statistics import geometric_mean

import torch
from torch import Tensor

from paceline_kernels.attention.jobs import AttentionJobs, AttentionTile, JobPlanner
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.tiles import attention_tiles
from paceline_kernels.tune.problems import (
    DECODE_STEPS,
    PREFILL_STEPS,
    AttentionProblem,
    ModelShape,
    StepShape,
)
from paceline_kernels.tune.search import Tiles, TuningJob, improve, report
from paceline_kernels.tune.timing import graph_seconds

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
# Wide heads leave room for fewer keys, and need more warps to hold the output.
WIDE_DECODE_TILES = [
    AttentionTile(16, block_n, num_warps, num_stages, split_programs=256, min_split_keys=64)
    for block_n, num_warps in [(16, 1), (16, 2), (16, 4), (32, 2), (32, 4), (32, 8), (64, 4), (64, 8)]
    for num_stages in (2, 3)
]
WIDE_PREFILL_TILES = [
    AttentionTile(block_m, block_n, num_warps, num_stages, tma=block_m >= 64)
    for block_m, num_warps in [(32, 4), (32, 8), (64, 4), (64, 8), (128, 8)]
    for block_n, num_stages in [(16, 3), (32, 2), (32, 3), (64, 2)]
]


def _jobs(problem: AttentionProblem, tile: AttentionTile) -> list[AttentionJobs]:
    model = problem.model
    group_size = model.num_heads // model.num_kv_heads
    return problem.jobs(
        JobPlanner.create(model.num_kv_heads, group_size, decode_tile=tile, prefill_tile=tile)
    )


def _attend(problem: AttentionProblem, jobs: list[AttentionJobs]) -> None:
    for cache in problem.caches:
        paged_attention_triton(problem.queries, cache, problem.tokens, scale=0.1, jobs=jobs)


def _launch_once(model: ModelShape, tile: AttentionTile) -> None:
    problem = AttentionProblem(model, [1], [64], BLOCK_SIZE, torch.device("meta"))
    _attend(problem, _jobs(problem, tile))


def _candidates(model: ModelShape) -> tuple[list[AttentionTile], list[AttentionTile]]:
    """Return the decode tiles and the prefill tiles to try."""
    if model.head_size <= 128:
        return DECODE_TILES, PREFILL_TILES
    # The float32 output must leave a thread some registers.
    fitting = [tile for tile in WIDE_PREFILL_TILES if tile.block_m * model.head_size <= 4096 * tile.num_warps]
    return WIDE_DECODE_TILES, fitting


class AttentionTrial:
    """Several steps under one tile. Their time is the geometric mean."""

    def __init__(self, model: ModelShape, steps: Iterable[StepShape], device: torch.device) -> None:
        self._problems = [AttentionProblem(model, *step, BLOCK_SIZE, device) for step in steps]

    def seconds(self, tiles: Tiles) -> float:
        (tile,) = tiles.values()
        return geometric_mean(
            graph_seconds(partial(_attend, problem, _jobs(problem, tile))) / len(problem.caches)
            for problem in self._problems
        )

    def results(self, tiles: Tiles, name: str) -> list[Tensor]:
        return [
            paged_attention_triton(
                problem.queries,
                problem.caches[0],
                problem.tokens,
                scale=0.1,
                jobs=_jobs(problem, tiles[name]),
            )
            for problem in self._problems
        ]


def attention_job(model: ModelShape, section: str, device: torch.device) -> TuningJob:
    launches = (partial(_launch_once, model, tile) for tiles in _candidates(model) for tile in tiles)
    return TuningJob(section, launches, lambda: {section: _tune(model, device)})


def _tune(model: ModelShape, device: torch.device) -> dict[str, AttentionTile]:
    def fastest(
        name: str, current: AttentionTile, tiles: list[AttentionTile], steps: Iterable[StepShape]
    ) -> AttentionTile:
        torch.cuda.empty_cache()
        trial, best = AttentionTrial(model, steps, device), {name: current}
        before = trial.seconds(best)
        report(name, before, improve(trial, best, name, tiles, margin=0.003))
        return best[name]

    step = AttentionProblem(model, [1], [64], BLOCK_SIZE, torch.device("meta"))
    planner, invariant_planner = step.planner(), step.planner(invariant=True)
    decode_tiles, prefill_tiles = _candidates(model)
    decode_tile = fastest("decode", planner.decode_tile, decode_tiles, DECODE_STEPS.values())
    split_variants = [
        decode_tile._replace(split_programs=programs, min_split_keys=keys, prefetch_programs=prefetching)
        for programs in (128, 256, 384)
        for keys in (32, 64)
        for prefetching in (0, 128, 512)
    ]
    invariant_tiles = [tile for tile in prefill_tiles if tile.block_m <= 64]
    mixed_steps = [*DECODE_STEPS.values(), PREFILL_STEPS["16x512"]]
    tuned = {
        "decode": fastest("split-KV", decode_tile, split_variants, DECODE_STEPS.values()),
        "invariant": fastest("invariant", invariant_planner.prefill_tile, invariant_tiles, mixed_steps),
    }
    if planner.prefill_tile.cuda:  # Triton's prefill tile is then only a fallback, and is kept as it is
        return tuned | {"prefill": attention_tiles(model.head_size, element_size=2, invariant=False)[1]}
    long_tile = planner.for_long_steps().prefill_tile
    return tuned | {
        "prefill": fastest("prefill", planner.prefill_tile, prefill_tiles, PREFILL_STEPS.values()),
        "long prefill": fastest("long prefill", long_tile, prefill_tiles, [PREFILL_STEPS["1x8192"]]),
    }
