"""Tune the two grouped GEMMs of a MoE layer, under uniform routing."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tiles import M_BUCKETS, gemm_kind
from paceline_kernels.gpu import current_gpu
from paceline_kernels.moe.fused_moe import fused_moe_triton
from paceline_kernels.moe.tiles import Projection, experts_place, experts_tile
from paceline_kernels.quant.layout import Weight
from paceline_kernels.quant.repack import Repacked
from paceline_kernels.tile_cache import Sections
from paceline_kernels.tune.gemm_candidates import adapt_to_kind, mixed_candidates
from paceline_kernels.tune.problems import MoEProblem, MoEShape
from paceline_kernels.tune.search import Tiles, TuningJob, improve, report
from paceline_kernels.tune.timing import graph_seconds

META = torch.device("meta")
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


class MoESpace:
    """The tiles of one layer's up and down GEMMs: their places in the table, and which to try."""

    def __init__(self, shape: MoEShape, dtype: torch.dtype) -> None:
        self.shape, self._dtype = shape, dtype
        weights = MoEProblem(shape, 1, META).weights
        self.stacks: dict[Projection, Weight | Repacked] = {"up": weights.up, "down": weights.down}

    def place(self, projection: Projection) -> tuple[str, str]:
        top_k, num_experts = self.shape.top_k, self.shape.num_experts
        return experts_place(self.stacks[projection], projection, self._dtype, top_k, num_experts)

    def current(self, num_tokens: int) -> Tiles:
        top_k, num_experts = self.shape.top_k, self.shape.num_experts
        return {
            projection: experts_tile(stack, projection, self._dtype, num_tokens, top_k, num_experts, False)
            for projection, stack in self.stacks.items()
        }

    def candidates(self, num_tokens: int, projection: Projection) -> list[GemmTile]:
        stack, num_pairs = self.stacks[projection], num_tokens * self.shape.top_k
        tokens_per_expert = num_pairs / self.shape.num_experts
        if isinstance(stack, Repacked):
            (num_held, n, k), record_bytes = stack.shape, stack.record_bytes
            tiles = mixed_candidates(
                current_gpu(), tokens_per_expert, n, k, record_bytes, num_matrices=min(num_pairs, num_held)
            )
            return tiles if num_tokens > 1 else []  # its GEMV takes no tile
        tiles = [tile._replace(block_m=block_m) for block_m in (16, 32) for tile in SMALL_M_TILES]
        lowest, highest = min(tokens_per_expert, 128), max(4 * tokens_per_expert, 16)
        tiles = [tile for tile in tiles + LARGE_M_TILES if lowest <= tile.block_m <= highest]
        return adapt_to_kind(current_gpu(), tiles, gemm_kind(stack, self._dtype))


class MoETrial:
    def __init__(self, shape: MoEShape, num_tokens: int, device: torch.device) -> None:
        self._problem, self._activation = MoEProblem(shape, num_tokens, device), shape.activation

    def seconds(self, tiles: Tiles) -> float:
        def run() -> None:
            for router_logits in self._problem.router_logits:
                self._run(router_logits, tiles)

        return graph_seconds(run) / len(self._problem.router_logits)

    def results(self, tiles: Tiles, name: str) -> list[Tensor]:
        return [self._run(self._problem.router_logits[0], tiles)]

    def _run(self, router_logits: Tensor, tiles: Tiles) -> Tensor:
        moe, pair = self._problem, [tiles["up"], tiles["down"]]
        return fused_moe_triton(moe.x, router_logits, moe.weights, moe.routing, self._activation, tiles=pair)


def moe_job(shape: MoEShape, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> TuningJob:
    """Return the job whose tiles are for exactly this shape. `dtype` is the model's."""
    space = MoESpace(shape, dtype)

    def tune() -> Sections:
        sections: Sections = {}
        by_tokens = {m: _fastest_tiles(space, m, device) for m in M_BUCKETS}
        for projection in space.stacks:
            section, key = space.place(projection)
            sections.setdefault(section, {})[key] = {
                str(m): best[projection] for m, best in by_tokens.items()
            }
        return sections

    return TuningJob(": ".join(space.place("up")), _launches(space), tune)


def any_size_moe_job(shape: MoEShape, device: torch.device) -> TuningJob:
    """Return the job whose tiles serve 16-bit experts of any size, by their mean number of tokens."""
    space = MoESpace(shape, torch.bfloat16)

    def tune() -> Sections:
        by_mean = {
            f"{m * shape.top_k / shape.num_experts:g}": _fastest_tiles(space, m, device) for m in M_BUCKETS
        }
        return {"moe": {each: {mean: best[each] for mean, best in by_mean.items()} for each in space.stacks}}

    return TuningJob("moe", _launches(space), tune)


def _launch_once(shape: MoEShape, num_tokens: int, tiles: Tiles) -> None:
    MoETrial(shape, num_tokens, META).results(tiles, "up")


def _launches(space: MoESpace) -> Iterator[Callable[[], None]]:
    variants = {}
    for m in M_BUCKETS:
        current = space.current(m)
        for projection in space.stacks:
            for tile in [current[projection], *space.candidates(m, projection)]:
                launch = partial(_launch_once, space.shape, m, current | {projection: tile})
                variants[projection, tile._replace(split_k=1)] = launch
    yield from variants.values()


def _fastest_tiles(space: MoESpace, num_tokens: int, device: torch.device) -> Tiles:
    torch.cuda.empty_cache()
    trial, best = MoETrial(space.shape, num_tokens, device), space.current(num_tokens)
    before = best.copy()
    for projection in space.stacks:
        improve(trial, best, projection, space.candidates(num_tokens, projection), margin=0.003)
    report(f"{num_tokens} tokens", trial, before, best)
    return best
