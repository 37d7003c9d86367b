"""Tune the two grouped GEMMs of a MoE layer, under uniform routing."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.moe.fused_moe import fused_moe_triton
from paceline_kernels.moe.tiles import moe_tile_by_rule
from paceline_kernels.tune.problems import MODELS, MoEProblem
from paceline_kernels.tune.search import Tiles, improve, report
from paceline_kernels.tune.timing import graph_seconds

MODEL = MODELS["qwen3-30b-a3b"]
# These have their `block_m` replaced by 16 and by 32.
SMALL_M_TILES = [
    *(GemmTile(16, block_n=32, block_k=256, num_warps=4, num_stages=stages) for stages in (3, 4)),
    GemmTile(16, block_n=64, block_k=64, num_warps=4, num_stages=4),
    *(GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=stages) for stages in (3, 4, 6)),
    *(GemmTile(16, block_n=64, block_k=256, num_warps=4, num_stages=stages) for stages in (2, 3)),
    *(GemmTile(16, block_n=128, block_k=64, num_warps=4, num_stages=stages) for stages in (3, 4)),
    GemmTile(16, block_n=128, block_k=128, num_warps=4, num_stages=3),
    GemmTile(16, block_n=256, block_k=64, num_warps=8, num_stages=3),
]
LARGE_M_TILES = [
    *(GemmTile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=stages) for stages in (3, 4)),
    GemmTile(block_m=64, block_n=256, block_k=64, num_warps=4, num_stages=3),
    GemmTile(block_m=64, block_n=256, block_k=64, num_warps=8, num_stages=4),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=4, num_stages=3),
    *(GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=stages) for stages in (3, 4)),
    *(GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=stages) for stages in (3, 4)),
]


def candidates(tokens_per_expert: float) -> list[GemmTile]:
    tiles = [tile._replace(block_m=block_m) for block_m in (16, 32) for tile in SMALL_M_TILES] + LARGE_M_TILES
    lowest, highest = min(tokens_per_expert, 128), max(4 * tokens_per_expert, 16)
    return [tile for tile in tiles if lowest <= tile.block_m <= highest]


def _run(problem: MoEProblem, tiles: Tiles) -> None:
    for router_logits in problem.router_logits:
        fused_moe_triton(
            problem.x,
            router_logits,
            problem.weights,
            problem.routing,
            activation="silu",
            residual=problem.residual,
            tiles=[tiles["up"], tiles["down"]],
        )


def _launch_once(tile: GemmTile) -> None:
    _run(MoEProblem(MODEL.moe, 32, torch.device("meta")), {"up": tile, "down": tile})


def launches() -> Iterator[Callable[[], None]]:
    """Yield one launch of every kernel variant that tuning will compile."""
    yield from (partial(_launch_once, tile) for tile in {*candidates(16), *candidates(128)})


def _seconds(problem: MoEProblem, tiles: Tiles) -> float:
    return graph_seconds(partial(_run, problem, tiles)) / len(problem.router_logits)


def tune() -> dict[str, dict[str, GemmTile]]:
    table: dict[str, dict[str, GemmTile]] = {"up": {}, "down": {}}
    for num_tokens in M_BUCKETS:
        tokens_per_expert = num_tokens * MODEL.top_k / MODEL.num_experts
        seconds = partial(_seconds, MoEProblem(MODEL.moe, num_tokens, torch.device("cuda")))
        best = dict.fromkeys(table, moe_tile_by_rule(tokens_per_expert, "16-bit"))
        before = seconds(best)
        for projection in table:
            after = improve(seconds, best, projection, candidates(tokens_per_expert), margin=0.003)
            table[projection][f"{tokens_per_expert:g}"] = best[projection]
        report(num_tokens, before, after, best)
    return table
