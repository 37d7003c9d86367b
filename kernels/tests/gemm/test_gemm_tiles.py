"""Which tile a GEMM gets: from the table, or by the rule."""

import logging
import math

import pytest

from paceline_kernels import tile_table
from paceline_kernels.gemm import mixed_tiles, tiles
from paceline_kernels.gemm.gemv import GemvTile
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.tile_rule import tile_by_rule
from paceline_kernels.gemm.tiles import M_BUCKETS, linear_tile
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import A100, H100, L4
from paceline_kernels.slow_paths import log_slow_path
from paceline_kernels.tile_table import measured_tiles, store_in_table

GATED_SHAPES = {(28672, 4096), (6144, 1024)}


@pytest.fixture
def use_gpu(monkeypatch):
    def use(gpu, runs_cuda=True):
        monkeypatch.setattr(tiles, "runs_cuda_kernels", lambda: runs_cuda and gpu.architecture == 90)
        monkeypatch.setattr(tiles, "current_gpu", lambda: gpu)
        linear_tile.cache_clear()
        log_slow_path.cache_clear()

    yield use
    linear_tile.cache_clear()
    measured_tiles.cache_clear()


def test_any_gpu_of_an_architecture_gets_its_measured_tiles(use_gpu):
    use_gpu(H100._replace(num_sms=114))
    assert linear_tile(1, 4096, 4096, "16-bit", False) == GemvTile(16, 2048, num_warps=8, prefetch=2048)
    assert linear_tile(100, 4096, 14336, "16-bit", False) == TmaTile(128, 64, split_k=2)
    assert linear_tile(200, 4096, 4096, "16-bit", False) is None


def test_without_cuda_kernels_neither_the_table_nor_the_rule_gives_a_tma_tile(use_gpu):
    use_gpu(H100, runs_cuda=False)
    assert isinstance(linear_tile(100, 4096, 14336, "16-bit", False), GemmTile)
    assert linear_tile(100, 4096, 4096, "block-fp8", False) == linear_tile(100, 4096, 4096, "w8a8", False)


@pytest.mark.parametrize(
    ("kind", "m", "n", "k", "expected"),
    [
        ("block-fp8", 32, 12288, 4096, TmaTile(32, 96)),
        ("block-fp8", 128, 12288, 4096, TmaTile(128, 96)),
        ("block-fp8", 8192, 12288, 4096, TmaTile(128, 192)),
        ("block-fp8", 256, 2048, 4096, TmaTile(64, 64)),
        ("block-fp8", 8192, 2048, 4096, TmaTile(128, 128)),
        ("block-fp8", 1, 2048, 4096, None),
        ("block-fp8", 64, 2056, 4096, None),
        ("16-bit", 64, 4096, 4096, TmaTile(64, 64, split_k=2)),
        ("16-bit", 64, 10240, 4096, TmaTile(64, 80)),
        ("16-bit", 128, 12352, 4096, TmaTile(128, 96)),
        ("16-bit", 128, 24576, 4096, TmaTile(128, 192)),
        ("16-bit", 256, 24576, 4096, None),
        ("16-bit", 64, 4096, 2048, None),
        ("16-bit", 64, 6144, 4096, None),
    ],
)
def test_the_rule_gives_tma_gemm_the_shapes_that_it_won(kind, m, n, k, expected):
    tile = tile_by_rule(H100, m, n, k, kind, False, False)
    assert (tile if isinstance(tile, TmaTile) else None) == expected


def test_one_token_takes_the_gemm_kernel_on_a_wide_head(use_gpu):
    for gpu, n, k in [(H100, 201088, 2880), (H100._replace(name="NVIDIA H200"), 151936, 1024)]:
        use_gpu(gpu)
        assert linear_tile(1, n, k, "16-bit", False) == linear_tile(16, n, k, "16-bit", False)
    assert isinstance(tile_by_rule(A100, 1, 201088, 2880, "16-bit", False, False), GemvTile)


def test_repacked_experts_get_the_tile_height_that_was_fastest_for_gpt_oss(monkeypatch):
    monkeypatch.setattr(mixed_tiles, "current_gpu", lambda: H100)
    uncached = mixed_tiles.mixed_moe_tile.__wrapped__
    heights = {m: uncached(m, 4, 32, 5760, 2880, 2304, False).block_m for m in (16, 24, 128, 320, 512, 2048)}
    assert heights == {16: 8, 24: 16, 128: 32, 320: 64, 512: 64, 2048: 128}


def test_tuned_tiles_are_stored_by_name_and_read_back(use_gpu, tmp_path, monkeypatch):
    (path := tmp_path / "tiles.json").write_text("{}")
    monkeypatch.setattr(tile_table, "TABLE_PATH", path)
    tuned = {"1": GemvTile(4, 512, 2), "16": GemmTile(16, 32, 64, 2, 5, persistent=True), "32": None}
    store_in_table("sm80", {"16-bit": {"96x512": tuned}})
    use_gpu(A100)
    assert {m: linear_tile(int(m), 96, 512, "16-bit", False) for m in tuned} == tuned
    assert '"1": {"block_n": 4, "block_k": 512, "num_warps": 2},' in path.read_text()


def outline(tile):
    """The part of a tile that decides how the work is divided among programs."""
    return tile and (
        getattr(tile, "block_m", 1),
        tile.block_n,
        getattr(tile, "split_k", None) or tile.block_k,
    )


@pytest.mark.parametrize("section", ["16-bit", "16-bit invariant", "fp8", "w4a16"])
def test_the_rule_predicts_measured_tiles_better_than_the_nearest_other_shape_does(use_gpu, section):
    use_gpu(H100)
    kind, invariant = section.removesuffix(" invariant"), section.endswith("invariant")
    shapes = [tuple(map(int, shape.split("x"))) for shape in measured_tiles(H100)[section]]
    by_rule = by_nearest = 0
    for n, k in shapes:
        others = (shape for shape in shapes if shape != (n, k))
        nearest = min(others, key=lambda shape: abs(math.log(shape[0] / n)) + abs(math.log(shape[1] / k)))
        for m in M_BUCKETS:
            measured = outline(linear_tile(m, n, k, kind, invariant))
            by_rule += measured == outline(
                tile_by_rule(H100, m, n, k, kind, invariant, (n, k) in GATED_SHAPES)
            )
            by_nearest += measured == outline(linear_tile(m, *nearest, kind, invariant))
    print(f"{section}: rule {by_rule}, nearest {by_nearest}, of {len(shapes) * len(M_BUCKETS)}")
    assert by_rule > by_nearest and by_rule > 0.55 * len(shapes) * len(M_BUCKETS)


@pytest.mark.parametrize("gpu", [A100, L4, H100])
@pytest.mark.parametrize("kind", ["16-bit", "32-bit", "fp8", "block-fp8", "w8a8", "w4a16", "w8a16"])
def test_invariant_tiles_never_split_and_a_bucket_has_one_tile(use_gpu, gpu, kind):
    use_gpu(gpu)
    for n, k in [(128, 7168), (896, 4864), (37888, 3584)]:
        for previous, bucket in zip((0, *M_BUCKETS), M_BUCKETS, strict=False):
            assert linear_tile(bucket, n, k, kind, True).split_k == 1
            # Warm-up compiles one size of each bucket, so another tile would compile in mid-serving.
            assert linear_tile(previous + 1, n, k, kind, False) == linear_tile(bucket, n, k, kind, False)


def test_the_rule_follows_the_number_of_multiprocessors():
    def tile(num_sms):
        return tile_by_rule(H100._replace(num_sms=num_sms), 64, 3584, 8192, "16-bit", False, False, False)

    assert [(tile(num_sms).block_n, tile(num_sms).split_k) for num_sms in (32, 78, 132, 528)] == [
        (128, 1),
        (64, 1),
        (32, 1),
        (32, 2),
    ]


def test_a_slow_path_is_logged_once(use_gpu, caplog):
    caplog.set_level(logging.WARNING, "paceline")
    for gpu, expected in ((H100, 0), (L4, 1)):
        use_gpu(gpu)
        for m in M_BUCKETS:
            linear_tile(m, 896, 4864, "16-bit", False)
        assert len(caplog.messages) == expected
    assert "sm_89" in caplog.messages[0]
