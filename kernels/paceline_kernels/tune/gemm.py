"""Tune each GEMM inside a whole layer: under dependent launch, a kernel's speed depends on its neighbours."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from paceline_kernels.attention.paged import paged_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_triton
from paceline_kernels.cuda.kernel import runs_cuda_kernels
from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.linear import linear_triton, linear_with_tile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed import repacked_linear
from paceline_kernels.gemm.mixed_tiles import mixed_section, mixed_tile
from paceline_kernels.gemm.tile_rule import LinearTile, tma_tiles
from paceline_kernels.gemm.tiles import M_BUCKETS, linear_kind, linear_tile, shape_key, table_section
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import current_gpu
from paceline_kernels.launch import ceil_div
from paceline_kernels.quant.layout import Weight
from paceline_kernels.quant.repack import Repacked, dequantize_repacked
from paceline_kernels.tile_cache import Sections
from paceline_kernels.tune.gemm_candidates import mixed_candidates, triton_candidates
from paceline_kernels.tune.problems import (
    COLD_BYTES,
    MAX_COPIES,
    AttentionProblem,
    FusedArguments,
    GemmShape,
    ModelShape,
)
from paceline_kernels.tune.search import Tiles, TuningJob, improve, report
from paceline_kernels.tune.timing import graph_seconds
from paceline_kernels.tune.weights import normal

META = torch.device("meta")
MAX_HEAD_TOKENS = 1024  # more rows of logits are seldom computed at once, and may not fit in memory


class LinearSpace:
    """The tiles of one GEMM whose weight is not repacked: their section of the table, and which to try."""

    def __init__(self, gemm: GemmShape, weight: Weight, dtype: torch.dtype, invariant: bool) -> None:
        self.gemm, self._kind, self._invariant = gemm, linear_kind(weight, dtype), invariant
        self.section = table_section(self._kind, invariant)

    def current(self, m: int) -> LinearTile:
        return linear_tile(
            m, self.gemm.n, self.gemm.k, self._kind, self._invariant, bool(self.gemm.activation)
        )

    def candidates(self, m: int) -> list[LinearTile]:
        problem = current_gpu(), m, self.gemm.n, self.gemm.k, self._kind
        tiles = triton_candidates(*problem, self._invariant)
        if self.gemm.norm and not self.gemm.residual:
            tiles += [tile._replace(separate_norm=True) for tile in tiles if isinstance(tile, GemvTile)]
        return [*tiles, *tma_tiles(*problem)] if runs_cuda_kernels() and not self._invariant else tiles

    def with_prefetch(self, tile: LinearTile) -> list[LinearTile]:
        if tile is None or isinstance(tile, TmaTile):
            return []
        amounts = (2048, 4096, 8192) if isinstance(tile, GemvTile) else (256, 1024, 2048, 4096)
        return [tile._replace(prefetch=amount) for amount in amounts]

    def variant(self, m: int, tile: LinearTile) -> object:
        """Identify what is compiled. The GEMV is compiled for its N and K, and a quantised GEMM for its K."""
        return tile, self.gemm if isinstance(tile, GemvTile) else self.gemm._replace(
            n=0, k=self.gemm.k * (self._kind != "16-bit")
        )


class MixedSpace:
    """The same for the mixed-input kernel."""

    def __init__(self, gemm: GemmShape, weight: Repacked) -> None:
        self.gemm, self._record_bytes = gemm, weight.record_bytes
        self.section = mixed_section(weight.record_bytes)

    def current(self, m: int) -> LinearTile:
        return mixed_tile(m, self.gemm.n, self.gemm.k, self._record_bytes, False)

    def candidates(self, m: int) -> list[LinearTile]:
        if m == 1:  # its GEMV takes no tile
            return []
        tiles = mixed_candidates(current_gpu(), m, self.gemm.n, self.gemm.k, self._record_bytes)
        return [*tiles, None] if m >= 256 else [*tiles]

    def with_prefetch(self, tile: LinearTile) -> list[LinearTile]:
        return []

    def variant(self, m: int, tile: LinearTile) -> object:
        if m == 1 or not isinstance(tile, GemmTile):
            return m == 1, self.gemm
        return tile._replace(split_k=1), self.gemm._replace(n=0, k=0)


Space = LinearSpace | MixedSpace


def gemm_job(
    gemms: dict[str, GemmShape],
    attention: ModelShape | None,
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    invariant: bool = False,
) -> TuningJob:
    """Return the job for GEMMs that are timed together, with a short `attention` after the first.

    One that is named "head" is an LM head. `dtype` is the model's; the timing itself is in bfloat16.
    """
    spaces: dict[str, Space] = {}
    for name, gemm in gemms.items():
        weight = gemm.random_weight(META)
        assert not invariant or isinstance(weight, Tensor), "only 16-bit tiles all sum in one order"
        if isinstance(weight, Repacked):
            spaces[name] = MixedSpace(gemm, weight)
        else:
            spaces[name] = LinearSpace(gemm, weight, dtype, invariant)
    shapes = (f"{shape_key(space.gemm.n, space.gemm.k)} ({space.section})" for space in spaces.values())
    return TuningJob(
        f"GEMMs {', '.join(shapes)}", _launches(spaces), partial(_tune, spaces, attention, device)
    )


def run_linear(x: Tensor, weight: Weight | Repacked, fused: FusedArguments, tile: LinearTile) -> Tensor:
    if not isinstance(weight, Repacked):
        return linear_with_tile(x, weight, *fused, tile)
    if isinstance(tile, GemmTile):
        return repacked_linear(x, weight, *fused, tile=tile)
    return linear_triton(x, dequantize_repacked(weight, x.dtype), *fused, weight_is_fresh=True)


def _launch_once(m: int, gemm: GemmShape, tile: LinearTile) -> None:
    run_linear(normal(m, gemm.k, device=META), gemm.random_weight(META), gemm.fused_arguments(m, META), tile)


def _launches(spaces: dict[str, Space]) -> Iterator[Callable[[], None]]:
    variants = {
        space.variant(m, tile): partial(_launch_once, m, space.gemm, tile)
        for space in spaces.values()
        for m in M_BUCKETS
        for tile in filter(None, [space.current(m), *space.candidates(m)])
    }
    yield from variants.values()


class LayerStack:
    """Enough layers that L2 cannot hold their weights."""

    def __init__(
        self, gemms: dict[str, GemmShape], attention: ModelShape | None, device: torch.device
    ) -> None:
        self.gemms, self.device = gemms, device
        num_layers = ceil_div(COLD_BYTES, sum(gemm.weight_bytes for gemm in gemms.values())) + 1
        self.layers = [
            {name: gemm.random_weight(device) for name, gemm in gemms.items()}
            for _ in range(min(num_layers, MAX_COPIES))
        ]
        self._attention = AttentionProblem(attention, [1], [256], 64, device) if attention else None
        self._jobs = self._attention.jobs() if self._attention else []

    def attend(self, layer: int) -> None:
        if step := self._attention:
            cache = step.caches[layer % len(step.caches)]
            queries = rope_and_cache_triton(step.qkv, cache, step.tokens, step.cos_sin)
            paged_attention_triton(queries, cache, step.tokens, scale=0.1, jobs=self._jobs)


class LayerTrial:
    """`m` tokens that pass through a stack of layers."""

    def __init__(self, stack: LayerStack, m: int) -> None:
        self._stack, self._m = stack, m
        self._operands = {
            name: (normal(m, gemm.k, device=stack.device), gemm.fused_arguments(m, stack.device))
            for name, gemm in stack.gemms.items()
        }

    def seconds(self, tiles: Tiles) -> float:
        """Return the time of one layer."""

        def run() -> None:
            for layer, weights in enumerate(self._stack.layers):
                for place, (name, (x, fused)) in enumerate(self._operands.items()):
                    run_linear(x, weights[name], fused, tiles[name])
                    if place == 0:
                        self._stack.attend(layer)

        return graph_seconds(run, 0.05 if self._m > 1024 else 0.004) / len(self._stack.layers)

    def results(self, tiles: Tiles, name: str) -> list[Tensor]:
        x, fused = self._operands[name]
        if fused.residual is not None:
            fused = fused._replace(residual=torch.zeros_like(fused.residual))
        return [run_linear(x, self._stack.layers[0][name], fused, tiles[name])]


def _fastest_tiles(trial: LayerTrial, m: int, spaces: dict[str, Space]) -> Tiles:
    best = {name: space.current(m) for name, space in spaces.items()}
    before, margin = best.copy(), 0.001 if m <= 128 else 0.01
    for name in [*reversed(best)] * (2 if m <= 64 else 1):
        improve(trial, best, name, spaces[name].candidates(m), margin)
    if m <= 64:
        for name, space in spaces.items():
            improve(trial, best, name, space.with_prefetch(best[name]), margin)
    report(f"{m} tokens", trial, before, best)
    return best


def _tune(spaces: dict[str, Space], attention: ModelShape | None, device: torch.device) -> Sections:
    stack = LayerStack({name: space.gemm for name, space in spaces.items()}, attention, device)
    sections: Sections = {}
    for m in M_BUCKETS:
        if m <= MAX_HEAD_TOKENS or "head" not in spaces:  # otherwise the bucket before it gives the tile
            best = _fastest_tiles(LayerTrial(stack, m), m, spaces)
        for name, space in spaces.items():
            shapes = sections.setdefault(space.section, {})
            shapes.setdefault(shape_key(space.gemm.n, space.gemm.k), {})[str(m)] = best[name]
        torch.cuda.empty_cache()
    return sections
