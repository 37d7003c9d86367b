"""Tune attention's tiles over a spread of decode and prefill steps."""

from collections.abc import Iterable
from functools import partial
from itertools import product
from statistics import geometric_mean

import torch
from torch import Tensor

from paceline_kernels.attention.jobs import AttentionJobs, AttentionTile, JobPlanner
from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.tiles import attention_tiles
from paceline_kernels.tile_cache import Sections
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
# Many long contexts that differ a little in length, which is where an FP8 cache is chosen.
DEEP_STEP = StepShape([1] * 32, list(range(8400, 8528, 4)))


def _jobs(problem: AttentionProblem, tile: AttentionTile) -> list[AttentionJobs]:
    model = problem.model
    group_size = model.num_heads // model.num_kv_heads
    return problem.jobs(
        JobPlanner.create(model.num_kv_heads, group_size, decode_tile=tile, prefill_tile=tile)
    )


def _attend(problem: AttentionProblem, jobs: list[AttentionJobs], cache: Tensor) -> Tensor:
    return paged_attention_triton(
        problem.queries, cache, problem.tokens, scale=0.1, jobs=jobs, cache_scales=problem.cache_scales
    )


def _attend_in_each_layer(problem: AttentionProblem, jobs: list[AttentionJobs]) -> None:
    for cache in problem.caches:
        _attend(problem, jobs, cache)


def _one_token(model: ModelShape, fp8_cache: bool = False) -> AttentionProblem:
    return AttentionProblem(model, [1], [64], BLOCK_SIZE, torch.device("meta"), fp8_cache)


def _launch_once(model: ModelShape, tile: AttentionTile, fp8_cache: bool = False) -> None:
    problem = _one_token(model, fp8_cache)
    _attend(problem, _jobs(problem, tile), problem.caches[0])


def _candidates(model: ModelShape) -> tuple[list[AttentionTile], list[AttentionTile]]:
    """Return the decode tiles and the prefill tiles to try."""
    if model.head_size <= 128:
        return DECODE_TILES, PREFILL_TILES
    # The float32 output must leave a thread some registers.
    fitting = [tile for tile in WIDE_PREFILL_TILES if tile.block_m * model.head_size <= 4096 * tile.num_warps]
    return WIDE_DECODE_TILES, fitting


class AttentionTrial:
    """Several steps under one tile. Their time is the geometric mean."""

    def __init__(
        self, model: ModelShape, steps: Iterable[StepShape], device: torch.device, fp8_cache: bool = False
    ) -> None:
        torch.cuda.empty_cache()
        self._problems = [AttentionProblem(model, *step, BLOCK_SIZE, device, fp8_cache) for step in steps]

    def seconds(self, tiles: Tiles) -> float:
        (tile,) = tiles.values()
        return geometric_mean(
            graph_seconds(partial(_attend_in_each_layer, problem, _jobs(problem, tile))) / len(problem.caches)
            for problem in self._problems
        )

    def results(self, tiles: Tiles, name: str) -> list[Tensor]:
        return [_attend(each, _jobs(each, tiles[name]), each.caches[0]) for each in self._problems]

    def fastest(self, name: str, current: AttentionTile, tiles: Iterable[AttentionTile]) -> AttentionTile:
        best = {name: current}
        improve(self, best, name, tiles, margin=0.003)
        report(name, self, {name: current}, best)
        return best[name]


def attention_job(model: ModelShape, section: str, device: torch.device) -> TuningJob:
    launches = (partial(_launch_once, model, tile) for tiles in _candidates(model) for tile in tiles)
    return TuningJob(section, launches, lambda: {section: _tune(model, device)})


def fp8_decode_job(model: ModelShape, section: str, device: torch.device) -> TuningJob:
    """Return the job for decoding over an FP8 cache. It is bound by arithmetic, so it needs more programs."""
    tiles = _candidates(model)[0]

    def tune() -> Sections:
        trial = AttentionTrial(model, [*DECODE_STEPS.values(), DEEP_STEP], device, fp8_cache=True)
        variants = (
            tile._replace(split_programs=programs) for tile, programs in product(tiles, (256, 512, 768, 1024))
        )
        best = trial.fastest("fp8 decode", _one_token(model, fp8_cache=True).planner().decode_tile, variants)
        variants = (best._replace(min_split_keys=keys) for keys in (32, 64, 128))
        return {section: {"fp8 decode": trial.fastest("split-KV", best, variants)}}

    launches = (partial(_launch_once, model, tile, fp8_cache=True) for tile in tiles)
    return TuningJob(f"{section}, over an FP8 cache", launches, tune)


def _tune(model: ModelShape, device: torch.device) -> dict[str, AttentionTile]:
    def fastest(
        name: str, current: AttentionTile, tiles: list[AttentionTile], steps: Iterable[StepShape]
    ) -> AttentionTile:
        return AttentionTrial(model, steps, device).fastest(name, current, tiles)

    step = _one_token(model)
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
