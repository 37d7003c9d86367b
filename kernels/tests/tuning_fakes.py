"""A pretended card with an empty cache, and a fake timer, on which the tuner runs with no GPU."""

import math

import pytest
import torch

from paceline_kernels import gpu as gpu_module
from paceline_kernels import tile_table
from paceline_kernels.cuda import kernel
from paceline_kernels.gemm.mixed_tiles import mixed_moe_tile, mixed_tile
from paceline_kernels.gemm.tiles import linear_tile
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import H100, current_gpu
from paceline_kernels.moe.tiles import moe_tile
from paceline_kernels.quant import repack
from paceline_kernels.tune import attention, gemm, moe, problems

H200 = H100._replace(name="NVIDIA H200")
META = torch.device("meta")


def restart():
    """Forget every tile, as a new process would have."""
    for cached in (current_gpu, tile_table.measured_tiles, linear_tile, mixed_tile, mixed_moe_tile, moe_tile):
        cached.cache_clear()
    kernel._is_supported.cache_clear()


@pytest.fixture
def h200(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("PACELINE_TILES", raising=False)
    monkeypatch.setattr(gpu_module, "_pretended", H200)
    monkeypatch.setattr(repack, "runs_cuda_kernels", lambda: True)
    restart()
    yield H200
    restart()


def fake_seconds(tile):
    """Favours 64 columns in 4 warps, and then few stages, which no rule does."""
    if tile is None or isinstance(tile, TmaTile):
        return 100.0
    return (
        1 + abs(math.log2(tile.block_n / 64)) + abs(tile.num_warps - 4) + getattr(tile, "num_stages", 0) / 10
    )


@pytest.fixture
def fake_timer(monkeypatch):
    """No kernel runs. Work takes the `fake_seconds` of the tiles that it launches."""
    launched = []

    def launch(*tiles):
        launched.extend(tiles)
        return torch.ones(1)

    def graph_seconds(work, for_seconds=None):
        launched.clear()
        work()
        return sum(map(fake_seconds, launched))

    for module in (gemm, moe, attention):
        monkeypatch.setattr(module, "graph_seconds", graph_seconds)
    for module in (gemm, problems):
        monkeypatch.setattr(module, "MAX_COPIES", 1)
    monkeypatch.setattr(gemm, "run_linear", lambda x, weight, fused, tile: launch(tile))
    monkeypatch.setattr(gemm.LayerStack, "attend", lambda self, layer: None)
    monkeypatch.setattr(moe, "fused_moe_triton", lambda *operands, tiles: launch(*tiles))
    monkeypatch.setattr(attention, "_jobs", lambda problem, tile: [tile])
    monkeypatch.setattr(attention, "paged_attention_triton", lambda *_, jobs, **__: launch(*jobs))
