"""Tune the two products of a mixture of experts, under even routing."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from paceline_kernels.gemm.mainloop import MatmulTile
from paceline_kernels.moe.fused_moe import experts_triton
from paceline_kernels.tiles import ROW_BUCKETS, cautious_tile
from paceline_kernels.tune.problems import MODELS, ExpertsProblem
from paceline_kernels.tune.search import Tiles, improve, report
from paceline_kernels.tune.timing import graph_seconds

MODEL = MODELS["qwen3-30b-a3b"]
# Outputs, depth, warps, stages.
FEW_ROWS = [
    *[(32, 256, 4, 3), (32, 256, 4, 4), (64, 64, 4, 4), (64, 128, 4, 3), (64, 128, 4, 4), (64, 128, 4, 6)],
    *[(64, 256, 4, 2), (64, 256, 4, 3), (128, 64, 4, 3), (128, 64, 4, 4), (128, 128, 4, 3), (256, 64, 8, 3)],
]
MANY_ROWS = [
    *[
        (64, 128, 64, 4, 3),
        (64, 128, 64, 4, 4),
        (64, 256, 64, 4, 3),
        (64, 256, 64, 8, 4),
        (128, 128, 64, 4, 3),
    ],
    *[(128, 128, 64, 8, 3), (128, 128, 64, 8, 4), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4)],
]


def candidates(rows: float) -> list[MatmulTile]:
    tiles = [(height, *fields) for height in (16, 32) for fields in FEW_ROWS] + MANY_ROWS
    return [MatmulTile(*tile) for tile in tiles if min(rows, 128) <= tile[0] <= max(4 * rows, 16)]


def _run(problem: ExpertsProblem, tiles: Tiles) -> None:
    for logits in problem.logits:
        operands = problem.x, logits, problem.weights, problem.routing
        experts_triton(*operands, "silu", problem.residual, tiles=[*tiles.values()])


def _launch_once(tile: MatmulTile) -> None:
    _run(ExpertsProblem(MODEL, 32, torch.device("meta")), {"up": tile, "down": tile})


def launches() -> Iterator[Callable[[], None]]:
    yield from (partial(_launch_once, tile) for tile in {*candidates(16), *candidates(128)})


def _seconds(problem: ExpertsProblem, tiles: Tiles) -> float:
    return graph_seconds(partial(_run, problem, tiles)) / len(problem.logits)


def tune() -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {"up": {}, "down": {}}
    for tokens in ROW_BUCKETS:
        rows = tokens * MODEL.chosen / MODEL.experts
        seconds = partial(_seconds, ExpertsProblem(MODEL, tokens, torch.device("cuda")))
        best = dict.fromkeys(table, cautious_tile(1.25 * rows, "16-bit"))
        before = seconds(best)
        for part in table:
            after = improve(seconds, best, part, candidates(rows), margin=0.003)
            table[part][f"{rows:g}"] = best[part]
        report(tokens, before, after, best)
    return table
