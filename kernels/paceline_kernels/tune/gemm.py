"""Tune each GEMM inside a whole layer: under dependent launch, a kernel's speed depends on its neighbours."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_triton
from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.linear import linear_with_tile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tile_rule import GemmKind, LinearTile, tile_by_rule
from paceline_kernels.gemm.tiles import M_BUCKETS
from paceline_kernels.gpu import Gpu
from paceline_kernels.launch import ceil_div
from paceline_kernels.tune.problems import COLD_BYTES, AttentionProblem, GemmShape, ModelShape
from paceline_kernels.tune.search import Tiles, improve, report
from paceline_kernels.tune.timing import graph_seconds
from paceline_kernels.tune.weights import normal

# A warp reads 256 columns with one load.
GEMV_TILES = [
    GemvTile(block_n, 256 * num_warps * loads, num_warps)
    for block_n in (2, 4, 8, 16)
    for num_warps in (1, 2, 4, 8)
    for loads in (1, 2)
    if block_n * loads <= 16
]
QUANTIZED_GEMV_TILES = [
    GemvTile(block_n, 256 * num_warps * loads, num_warps)
    for block_n in (2, 4, 8, 16)
    for num_warps in (2, 4, 8)
    for loads in (1, 2, 4, 8)
    if 8 <= block_n * loads <= 32 and loads * num_warps <= 16
]
# Up to 64 tokens, one tile holds them all, so these have their `block_m` replaced.
SMALL_M_TILES = [
    GemmTile(16, block_n=16, block_k=256, num_warps=2, num_stages=4),
    GemmTile(16, block_n=16, block_k=256, num_warps=4, num_stages=6),
    GemmTile(16, block_n=32, block_k=128, num_warps=2, num_stages=6),
    GemmTile(16, block_n=32, block_k=128, num_warps=4, num_stages=6),
    *(GemmTile(16, block_n=32, block_k=256, num_warps=4, num_stages=stages) for stages in (3, 4, 6)),
    GemmTile(16, block_n=64, block_k=64, num_warps=4, num_stages=6),
    *(GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=stages) for stages in (4, 8)),
    *(GemmTile(16, block_n=64, block_k=256, num_warps=4, num_stages=stages) for stages in (3, 4, 5)),
    GemmTile(16, block_n=128, block_k=64, num_warps=4, num_stages=5),
    GemmTile(16, block_n=128, block_k=128, num_warps=4, num_stages=4),
    GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=4, split_k=2),
    GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=6, split_k=2),
    GemmTile(16, block_n=64, block_k=128, num_warps=4, num_stages=4, split_k=4),
    GemmTile(16, block_n=128, block_k=64, num_warps=4, num_stages=5, split_k=4),
]
LARGE_M_TILES = [
    GemmTile(block_m=64, block_n=32, block_k=128, num_warps=4, num_stages=4),
    GemmTile(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=3),
    GemmTile(block_m=64, block_n=64, block_k=128, num_warps=4, num_stages=6),
    GemmTile(block_m=64, block_n=128, block_k=64, num_warps=4, num_stages=4),
    GemmTile(block_m=64, block_n=128, block_k=128, num_warps=4, num_stages=4),
    GemmTile(block_m=128, block_n=64, block_k=64, num_warps=4, num_stages=4),
    GemmTile(block_m=128, block_n=64, block_k=128, num_warps=8, num_stages=4),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=4, num_stages=3),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=3),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6),
    GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=4),
    GemmTile(block_m=256, block_n=128, block_k=64, num_warps=8, num_stages=4),
    GemmTile(block_m=128, block_n=64, block_k=128, num_warps=8, num_stages=4, split_k=2),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6, split_k=2),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=6, split_k=4),
    GemmTile(block_m=128, block_n=128, block_k=64, num_warps=8, num_stages=5, persistent=True),
    GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=3, persistent=True),
    GemmTile(block_m=128, block_n=256, block_k=64, num_warps=8, num_stages=4, persistent=True),
]


class SearchSpace(NamedTuple):
    """The tiles to try for one section of the table."""

    gpu: Gpu
    kind: GemmKind
    invariant: bool

    def first_guess(self, m: int, gemm: GemmShape) -> LinearTile:
        return tile_by_rule(self.gpu, m, gemm.n, gemm.k, self.kind, self.invariant, bool(gemm.activation))

    def candidates(self, m: int, gemm: GemmShape) -> list[LinearTile]:
        if m == 1 and not self.invariant:
            gemv_tiles = GEMV_TILES if self.kind == "16-bit" else QUANTIZED_GEMV_TILES
            return [tile for tile in gemv_tiles if gemm.k / 16 <= tile.block_k <= gemm.k]
        tiles = [tile._replace(block_m=max(m, 16)) for tile in SMALL_M_TILES] if m <= 64 else LARGE_M_TILES
        if m > 1024:
            tiles = [tile for tile in tiles if min(tile.block_m, tile.block_n) >= 128]
        if self.kind == "fp8":  # twice the columns are the same bytes
            tiles = [
                tile._replace(block_k=min(2 * tile.block_k, 256)) for tile in tiles if tile.block_n >= 32
            ]
        elif (
            self.kind == "w4a16"
        ):  # dequantisation is repeated for each row of tiles, and is slow in few warps
            tiles = [tile for tile in tiles if tile.block_n >= 64 and not tile.persistent and m <= 512]
        may_split = not self.invariant and m <= 512 and gemm.n <= 8192
        cublas = [] if self.invariant or m <= 64 else [None]
        return [*cublas, *dict.fromkeys(tile for tile in tiles if tile.split_k == 1 or may_split)]

    def gemm_groups(self, model: ModelShape) -> list[dict[str, GemmShape]]:
        """Return the GEMMs that are timed together: a layer's, then the LM head, which is never quantised."""
        layer = model.gemms
        head = {"head": layer.pop("head")}
        return [layer, head] if self.kind == "16-bit" else [layer]


def _launch_once(m: int, gemm: GemmShape, kind: GemmKind, tile: LinearTile) -> None:
    device = torch.device("meta")
    x = normal(m, gemm.k, device=device)
    linear_with_tile(x, gemm.random_weight(kind, device), *gemm.fused_arguments(m, device), tile)


def launches(model: ModelShape, space: SearchSpace) -> Iterator[Callable[[], None]]:
    """Yield one launch of every kernel variant that tuning will compile."""
    variants = {}
    for gemm in (each for group in space.gemm_groups(model) for each in group.values()):
        for m in M_BUCKETS:
            # The GEMV is compiled for its N and K, and a quantised GEMM for its K.
            variant = gemm if m == 1 else gemm._replace(n=0, k=0 if space.kind == "16-bit" else gemm.k)
            for tile in filter(None, [space.first_guess(m, gemm), *space.candidates(m, gemm)]):
                variants[tile, variant] = partial(_launch_once, m, gemm, space.kind, tile)
    yield from variants.values()


class LayerStack:
    """Enough layers that L2 cannot hold their weights, with a short attention between their GEMMs."""

    def __init__(self, model: ModelShape, gemms: dict[str, GemmShape], kind: GemmKind) -> None:
        device = torch.device("cuda")
        self.gemms = gemms
        self._num_layers = ceil_div(COLD_BYTES, sum(gemm.weight_bytes(kind) for gemm in gemms.values())) + 1
        self._weights = {
            name: [gemm.random_weight(kind, device) for _ in range(self._num_layers)]
            for name, gemm in gemms.items()
        }
        self._attention = AttentionProblem(model, [1], [256], 64, device)
        self._jobs = self._attention.jobs()

    def seconds(self, m: int, tiles: Tiles) -> float:
        """Return the time of one layer."""
        step = self._attention
        operands = {
            name: (normal(m, gemm.k, device=step.device), gemm.fused_arguments(m, step.device))
            for name, gemm in self.gemms.items()
        }

        def run() -> None:
            for layer in range(self._num_layers):
                for name, (x, fused) in operands.items():
                    linear_with_tile(x, self._weights[name][layer], *fused, tiles[name])
                    if name == "qkv":
                        cache = step.caches[layer]
                        queries = rope_and_cache_triton(step.qkv, cache, step.tokens, step.cos_sin)
                        paged_attention_triton(queries, cache, step.tokens, scale=0.1, jobs=self._jobs)

        return graph_seconds(run, 0.05 if m > 1024 else 0.004) / self._num_layers


def _fastest_tiles(layers: LayerStack, m: int, space: SearchSpace) -> Tiles:
    gemms, seconds = layers.gemms, partial(layers.seconds, m)
    best = {name: space.first_guess(m, gemm) for name, gemm in gemms.items()}
    before, margin = seconds(best), 0.001 if m <= 128 else 0.01
    for name in [*reversed(best)] * (2 if m <= 64 else 1):
        after = improve(seconds, best, name, space.candidates(m, gemms[name]), margin)
    for name, tile in best.items():
        if tile and m <= 64:
            amounts = (2048, 4096, 8192) if isinstance(tile, GemvTile) else (256, 1024, 2048, 4096)
            after = improve(seconds, best, name, [tile._replace(prefetch=each) for each in amounts], margin)
    report(m, before, after, best)
    return best


def tune(model: ModelShape, space: SearchSpace) -> dict[str, dict[str, LinearTile]]:
    table: dict[str, dict[str, LinearTile]] = {}
    for gemms in space.gemm_groups(model):
        layers = LayerStack(model, gemms, space.kind)
        print(*gemms)
        for m in M_BUCKETS:
            if m <= 1024 or "head" not in gemms:  # the LM head's largest bucket keeps the tile before it
                best = _fastest_tiles(layers, m, space)
            for name, gemm in gemms.items():
                table.setdefault(f"{gemm.n}x{gemm.k}", {})[str(m)] = best[name]
            torch.cuda.empty_cache()
    return table
