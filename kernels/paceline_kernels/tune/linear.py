"""Tune each product inside a whole layer: with dependent launch, its speed depends on its neighbours."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_triton
from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.linear import linear_with_tile
from paceline_kernels.gemm.mainloop import MatmulTile
from paceline_kernels.tiles import ROW_BUCKETS, Kind, LinearTile, default_linear_tile
from paceline_kernels.tune.problems import (
    COLD_BYTES,
    AttentionProblem,
    ModelShape,
    Product,
    normal,
)
from paceline_kernels.tune.search import Tiles, improve, report
from paceline_kernels.tune.timing import graph_seconds

ONE_ROW = [
    (outputs, 256 * warps * loads, warps)
    for outputs in (2, 4, 8, 16)
    for warps in (1, 2, 4, 8)
    for loads in (1, 2)
    if outputs * loads <= 16
]
ONE_QUANTIZED_ROW = [
    (outputs, 256 * warps * loads, warps)
    for outputs in (2, 4, 8, 16)
    for warps in (2, 4, 8)
    for loads in (1, 2, 4, 8)
    if 8 <= outputs * loads <= 32 and loads * warps <= 16
]
# Outputs, depth, warps, stages, splits.
FEW_ROWS = [
    *[(16, 256, 2, 4), (32, 128, 4, 6), (32, 256, 4, 4), (32, 256, 4, 6), (64, 64, 4, 6), (64, 128, 4, 4)],
    *[(64, 128, 4, 8), (64, 256, 4, 3), (128, 64, 4, 5), (128, 128, 4, 4)],
    *[(64, 256, 4, 4), (64, 256, 4, 5), (32, 256, 4, 3), (32, 128, 2, 6), (16, 256, 4, 6)],
    *[(64, 128, 4, 4, 2), (64, 128, 4, 6, 2), (64, 128, 4, 4, 4), (128, 64, 4, 5, 4)],
]
MANY_ROWS = [
    *[
        (64, 32, 128, 4, 4),
        (64, 64, 128, 4, 3),
        (64, 64, 128, 4, 6),
        (64, 128, 64, 4, 4),
        (64, 128, 128, 4, 4),
    ],
    *[
        (128, 64, 64, 4, 4),
        (128, 64, 128, 8, 4),
        (128, 128, 64, 4, 3),
        (128, 128, 64, 8, 3),
        (128, 128, 64, 8, 6),
    ],
    *[(128, 256, 64, 8, 4), (256, 128, 64, 8, 4), (128, 64, 128, 8, 4, 2), (128, 128, 64, 8, 6, 2)],
    *[(128, 128, 64, 8, 6, 4)],
]
PERSISTENT = [(128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (128, 128, 64, 8, 5)]


class Tuning(NamedTuple):
    kind: Kind
    invariant: bool
    multiprocessors: int

    def candidates(self, rows: int, product: Product) -> list[LinearTile]:
        if rows == 1 and not self.invariant:
            choices = ONE_ROW if self.kind == "16-bit" else ONE_QUANTIZED_ROW
            return [GemvTile(*tile) for tile in choices if product.depth / 16 <= tile[1] <= product.depth]
        if rows <= 64:
            tiles = [MatmulTile(max(rows, 16), *fields) for fields in FEW_ROWS]
        else:
            tiles = [MatmulTile(*fields) for fields in MANY_ROWS]
            tiles += [MatmulTile(*fields)._replace(programs=self.multiprocessors) for fields in PERSISTENT]
        if rows > 1024:
            tiles = [tile for tile in tiles if min(tile.rows, tile.outputs) >= 128]
        if self.kind == "fp8":  # the same bytes a step
            tiles = [tile._replace(depth=min(2 * tile.depth, 256)) for tile in tiles if tile.outputs >= 32]
        elif self.kind == "4-bit":  # widening is repeated for each band of rows, and is slow in few warps
            tiles = [tile for tile in tiles if tile.outputs >= 64 and not tile.programs and rows <= 512]
        may_split = not self.invariant and rows <= 512 and product.outputs <= 8192
        library = [] if self.invariant or rows <= 64 else [None]
        return [*library, *dict.fromkeys(tile for tile in tiles if tile.splits == 1 or may_split)]

    def parts(self, model: ModelShape) -> list[dict[str, Product]]:
        """The products of a layer, then the head, which stays in 16 bits."""
        products = model.products
        head = {"head": products.pop("head")}
        return [products, head] if self.kind == "16-bit" else [products]


def _launch_once(rows: int, product: Product, kind: Kind, tile: LinearTile) -> None:
    device = torch.device("meta")
    x = normal(rows, product.depth, device=device)
    linear_with_tile(x, product.weight(kind, device), *product.neighbours(rows, device), tile)


def launches(model: ModelShape, tuning: Tuning) -> Iterator[Callable[[], None]]:
    """One launch of every variant that tuning will compile."""
    variants = {}
    for product in (each for part in tuning.parts(model) for each in part.values()):
        for rows in ROW_BUCKETS:
            for tile in filter(None, tuning.candidates(rows, product)):
                variant = product if rows == 1 else product[2:] if tuning.kind == "16-bit" else product[1:]
                variants[tile, variant] = partial(_launch_once, rows, product, tuning.kind, tile)
    yield from variants.values()


class Layers:
    """Some layers of a model, with a short attention between their products."""

    def __init__(self, model: ModelShape, products: dict[str, Product], kind: Kind) -> None:
        self.products, self._model, device = products, model, torch.device("cuda")
        size = {"fp8": 1, "4-bit": 0.5}.get(kind, 2) * sum(
            each.outputs * each.depth for each in products.values()
        )
        count = -int(-COLD_BYTES // size) + 1
        self._weights = {
            name: [each.weight(kind, device) for _ in range(count)] for name, each in products.items()
        }
        self._attention = AttentionProblem(model, [1], [256], 64, device)
        self._jobs = self._attention.jobs()
        self._count = count

    def seconds(self, rows: int, tiles: Tiles) -> float:
        step = self._attention
        operands = {
            name: (normal(rows, each.depth, device=step.device), each.neighbours(rows, step.device))
            for name, each in self.products.items()
        }

        def run() -> None:
            for layer in range(self._count):
                for name, (x, neighbours) in operands.items():
                    linear_with_tile(x, self._weights[name][layer], *neighbours, tiles[name])
                    if name == "qkv":
                        queries = rope_and_cache_triton(
                            step.qkv, step.caches[layer], step.tokens, step.cos_sin
                        )
                        paged_attention_triton(
                            queries, step.caches[layer], step.tokens, 0.1, None, self._jobs
                        )

        return graph_seconds(run, 0.05 if rows > 1024 else 0.004) / self._count


def _best_tiles(layers: Layers, rows: int, tuning: Tuning) -> Tiles:
    products, seconds = layers.products, partial(layers.seconds, rows)
    best = {name: default_linear_tile(rows, each.depth, *tuning[:2]) for name, each in products.items()}
    before, margin = seconds(best), 0.001 if rows <= 128 else 0.01
    for name in [*reversed(best)] * (2 if rows <= 64 else 1):
        after = improve(seconds, best, name, tuning.candidates(rows, products[name]), margin)
    for name, tile in best.items():
        if tile and rows <= 64:
            amounts = (2048, 4096, 8192) if isinstance(tile, GemvTile) else (256, 1024, 2048, 4096)
            after = improve(seconds, best, name, [tile._replace(prefetch=each) for each in amounts], margin)
    report(rows, before, after, best)
    return best


def tune(model: ModelShape, tuning: Tuning) -> dict[str, dict[str, Any]]:
    table: dict[str, dict[str, Any]] = {}
    for products in tuning.parts(model):
        layers = Layers(model, products, tuning.kind)
        print(*products)
        for rows in ROW_BUCKETS:
            if rows <= 1024 or "head" not in products:
                best = _best_tiles(layers, rows, tuning)
            for name, product in products.items():
                table.setdefault(f"{product.outputs}x{product.depth}", {})[str(rows)] = best[name]
            torch.cuda.empty_cache()
    return table
