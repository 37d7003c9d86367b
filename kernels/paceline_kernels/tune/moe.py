"""Tune the two grouped GEMMs of a MoE layer, under uniform routing."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import ROW_BUCKETS
from paceline_kernels.moe.fused_moe import experts_triton
from paceline_kernels.moe.tiles import moe_tile_by_rule
from paceline_kernels.tune.problems import MODELS, MoEProblem
from paceline_kernels.tune.search import Tiles, improve, report
from paceline_kernels.tune.timing import graph_seconds

MODEL = MODELS["qwen3-30b-a3b"]
# For each (block_n, block_k, num_warps), the numbers of stages to try. block_m is 16 or 32.
SMALL_M = {
    (32, 256, 4): (3, 4),
    (64, 64, 4): (4,),
    (64, 128, 4): (3, 4, 6),
    (64, 256, 4): (2, 3),
    (128, 64, 4): (3, 4),
    (128, 128, 4): (3,),
    (256, 64, 8): (3,),
}
# The same for each (block_m, block_n, block_k, num_warps).
LARGE_M = {
    (64, 128, 64, 4): (3, 4),
    (64, 256, 64, 4): (3,),
    (64, 256, 64, 8): (4,),
    (128, 128, 64, 4): (3,),
    (128, 128, 64, 8): (3, 4),
    (128, 256, 64, 8): (3, 4),
}


def candidates(tokens_per_expert: float) -> list[GemmTile]:
    shapes = {
        (block_m, *shape): stages for block_m in (16, 32) for shape, stages in SMALL_M.items()
    } | LARGE_M
    tiles = [GemmTile(*shape, num_stages) for shape, stages in shapes.items() for num_stages in stages]
    lowest, highest = min(tokens_per_expert, 128), max(4 * tokens_per_expert, 16)
    return [tile for tile in tiles if lowest <= tile.block_m <= highest]


def _run(problem: MoEProblem, tiles: Tiles) -> None:
    for router_logits in problem.router_logits:
        experts_triton(
            problem.x,
            router_logits,
            problem.weights,
            problem.routing,
            activation="silu",
            residual=problem.residual,
            tiles=[tiles["up"], tiles["down"]],
        )


def _launch_once(tile: GemmTile) -> None:
    _run(MoEProblem(MODEL, 32, torch.device("meta")), {"up": tile, "down": tile})


def launches() -> Iterator[Callable[[], None]]:
    """Yield one launch of every kernel variant that tuning will compile."""
    yield from (partial(_launch_once, tile) for tile in {*candidates(16), *candidates(128)})


def _seconds(problem: MoEProblem, tiles: Tiles) -> float:
    return graph_seconds(partial(_run, problem, tiles)) / len(problem.router_logits)


def tune() -> dict[str, dict[str, GemmTile]]:
    table: dict[str, dict[str, GemmTile]] = {"up": {}, "down": {}}
    for num_tokens in ROW_BUCKETS:
        tokens_per_expert = num_tokens * MODEL.top_k / MODEL.num_experts
        seconds = partial(_seconds, MoEProblem(MODEL, num_tokens, torch.device("cuda")))
        best = dict.fromkeys(table, moe_tile_by_rule(tokens_per_expert, "16-bit"))
        before = seconds(best)
        for projection in table:
            after = improve(seconds, best, projection, candidates(tokens_per_expert), margin=0.003)
            table[projection][f"{tokens_per_expert:g}"] = best[projection]
        report(num_tokens, before, after, best)
    return table
