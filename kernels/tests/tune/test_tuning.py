"""The tuner under a fake timer, and the tiles that it stores."""

import json
import logging
import sys

import pytest
import torch
from triton.runtime.errors import OutOfResources
from tuning_fakes import H200, META, fake_timer, h200, restart  # noqa: F401

from paceline_kernels import tile_table
from paceline_kernels.attention import tiles
from paceline_kernels.attention.tiles import attention_planner, exact_attention_section
from paceline_kernels.gemm.mainloop import GemmTile
from paceline_kernels.gemm.mixed_tiles import mixed_tile
from paceline_kernels.gemm.tile_rule import tile_by_rule
from paceline_kernels.gemm.tiles import M_BUCKETS, linear_tile
from paceline_kernels.gemm.tma_tiles import TmaTile
from paceline_kernels.gpu import A100, H100, L4
from paceline_kernels.moe.tiles import experts_tile
from paceline_kernels.tile_cache import cache_path
from paceline_kernels.tile_table import measured_tiles, store_in_cache, store_in_table
from paceline_kernels.tune import __main__ as command
from paceline_kernels.tune.attention import attention_job, fp8_decode_job
from paceline_kernels.tune.gemm import LinearSpace, gemm_job
from paceline_kernels.tune.moe import moe_job
from paceline_kernels.tune.problems import GemmShape, ModelShape, MoEProblem, MoEShape
from paceline_kernels.tune.search import improve, report
from paceline_kernels.tune.weights import BLOCK_FP8, INT4, MXFP4, PLAIN

pytestmark = pytest.mark.usefixtures("h200")
ODD_TILE = GemmTile(128, 32, 32, 2, 2)


def everywhere(tile, shape="4096x14336"):
    return {"16-bit": {shape: dict.fromkeys(map(str, M_BUCKETS), tile)}}


def tile_after_restart(n=4096, k=14336):
    restart()
    return linear_tile(100, n, k, "16-bit", False)


def outline(tile):
    return tile.block_n, getattr(tile, "num_warps", None)


@pytest.fixture
def own_table(tmp_path, monkeypatch):
    (path := tmp_path / "tiles.json").write_text(json.dumps({"sm90": measured_tiles(H100)}))
    monkeypatch.setattr(tile_table, "TABLE_PATH", path)
    return path


def test_the_cache_refines_the_card_which_refines_the_architecture(own_table, monkeypatch):
    built_in, other_shape = tile_after_restart(), tile_after_restart(6144, 4096)
    of_card, of_user = ODD_TILE, ODD_TILE._replace(num_stages=3)
    store_in_table("NVIDIA H200", everywhere(of_card))
    assert tile_after_restart() == of_card != built_in
    assert measured_tiles(H100._replace(name="NVIDIA H100")) == measured_tiles(H100)

    store_in_cache(H200, everywhere(of_user))
    store_in_cache(H200, everywhere(of_user, "64x64"))
    assert tile_after_restart() == tile_after_restart(64, 64) == of_user
    assert tile_after_restart(6144, 4096) == other_shape
    monkeypatch.setenv("PACELINE_TILES", "built-in")
    assert tile_after_restart() == of_card
    monkeypatch.setenv("PACELINE_TILES", "rule")
    assert tile_after_restart() == tile_by_rule(H200, 128, 4096, 14336, "16-bit", False, False)
    assert measured_tiles(H200) == {}


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda text: text[:100], "not a file of tiles"),
        (lambda text: "", "not a file of tiles"),
        (lambda text: "[1]", "not a file of tiles"),
        (lambda text: text.replace('"block_k": 32', '"block_k": 33'), "was changed"),
        (lambda text: text.replace('"num_sms": 132', '"num_sms": 60'), "num_sms 60, and this is 132"),
        (lambda text: text.replace('"triton": "', '"triton": "0'), "with triton 03"),
        (lambda text: text.replace('"kernels": "', '"kernels": "0'), "with kernels 0"),
    ],
)
def test_a_broken_or_foreign_cache_is_ignored_aloud_and_kept(caplog, damage, said):
    built_in, path = tile_after_restart(), cache_path(H200)
    store_in_cache(H200, everywhere(ODD_TILE))
    path.write_text(damaged := damage(path.read_text()))
    with caplog.at_level(logging.WARNING, "paceline"):
        assert tile_after_restart() == built_in
    assert str(path) in caplog.text and said in caplog.text
    store_in_cache(H200, everywhere(ODD_TILE))
    assert tile_after_restart() == ODD_TILE and path.with_suffix(".old").read_text() == damaged


def test_a_tile_that_is_wrong_or_does_not_fit_never_wins():
    class Trial:
        def seconds(self, tiles):
            if tiles["a"] == "too large":
                raise OutOfResources(2, 1, "shared memory")
            return {"current": 5, "wrong": 1, "nan": 2, "sound": 3, "barely faster": 4.99}[tiles["a"]]

        def results(self, tiles, name):
            return [torch.tensor([{"wrong": 1.1, "nan": torch.nan}.get(tiles[name], 1.0)])]

    best = {"a": "current"}
    improve(Trial(), best, "a", ["barely faster", "too large"], margin=0.01)
    assert best == {"a": "current"}
    improve(Trial(), best, "a", ["wrong", "nan", "sound"], margin=0.01)
    assert best == {"a": "sound"}


def test_a_gpu_that_slows_as_it_heats_does_not_hide_the_gain(capsys):
    class Trial:
        heat = 0

        def seconds(self, tiles):
            self.heat += 10
            return ({"old": 100, "new": 95}[tiles["a"]] + self.heat) * 1e-6

    report("gain", Trial(), {"a": "old"}, {"a": "new"})
    report("none", Trial(), {"a": "old"}, {"a": "old"})
    assert " ".join(capsys.readouterr().out.split()) == "gain: 125.0 -> 120.0 us none: 115.0 -> 115.0 us"


def test_tuned_gemms_get_their_fastest_tiles_in_each_format(fake_timer):  # noqa: F811
    formats = {"plain": PLAIN, "block": BLOCK_FP8, "4-bit": INT4}
    gemms = {name: GemmShape(16384, 2048, weight_format=each) for name, each in formats.items()}
    record_bytes = gemms["4-bit"].random_weight(META).record_bytes

    def chosen(m):
        tiles = [linear_tile(m, 16384, 2048, kind, False) for kind in ("16-bit", "block-fp8")]
        return [tile and outline(tile) for tile in (*tiles, mixed_tile(m, 16384, 2048, record_bytes, False))]

    invariant_tile = mixed_tile(512, 16384, 2048, record_bytes, True)
    assert (64, 4) not in chosen(512)
    store_in_cache(H200, gemm_job(gemms, None, META).tune())
    restart()
    assert chosen(512) == chosen(20) == [(64, 4)] * 3
    assert mixed_tile(512, 16384, 2048, record_bytes, True) == invariant_tile
    # One step of a block-scaled GEMM takes one scale, and cuBLAS takes none.
    assert all(linear_tile(m, 16384, 2048, "block-fp8", False).block_k <= 128 for m in M_BUCKETS[1:])


@pytest.mark.parametrize("weight_format", [PLAIN, BLOCK_FP8])
def test_tma_tiles_are_tried_and_stored_but_never_under_batch_invariance(weight_format):
    pytest.importorskip("cuda.bindings")
    gemm, tile = GemmShape(2048, 2048, weight_format=weight_format), TmaTile(64, 96)
    for invariant in (False, True):
        space = LinearSpace(gemm, gemm.random_weight(META), torch.bfloat16, invariant)
        store_in_cache(H200, {space.section: {"2048x2048": {"64": tile}}})
        restart()
        assert (tile in space.candidates(64)) == (space.current(64) == tile) == (not invariant)


@pytest.mark.parametrize("weight_format", [PLAIN, MXFP4])
def test_tuned_experts_get_their_fastest_tiles_and_other_experts_keep_theirs(fake_timer, weight_format):  # noqa: F811
    shape = MoEShape(512, 256, num_experts=32, top_k=4, weight_format=weight_format)
    down = MoEProblem(shape, 1, META).weights.down

    def chosen(top_k):
        return experts_tile(down, "down", torch.bfloat16, 100, top_k, 32, False)

    before, of_other = chosen(4), chosen(2)
    store_in_cache(H200, moe_job(shape, META).tune())
    restart()
    assert outline(chosen(4)) == (64, 4) and chosen(4) != before and chosen(2) == of_other


def test_tuned_attention_serves_only_its_own_heads_and_cache_type(fake_timer, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tiles, "runs_cuda_kernels", lambda: False)  # the CUDA kernel's tile is not tuned

    def planner(num_heads, cache_element_size=2, invariant=False):
        return attention_planner(num_heads, 8, 64, 2, cache_element_size, invariant)

    others = planner(32), planner(64, cache_element_size=1)
    job = attention_job(ModelShape.of_heads(64, 8, 64), exact_attention_section(64, 8, 64), META)
    store_in_cache(H200, job.tune())
    tuned = planner(64)
    assert {outline(tuned.decode_tile), outline(tuned.prefill_tile), outline(tuned.long_prefill_tile)} == {
        (64, 4)
    }
    assert tuned.decode_tile.split_programs and not planner(64, invariant=True).decode_tile.split_programs
    assert (planner(32), planner(64, cache_element_size=1)) == others


def test_a_tile_tuned_for_an_fp8_cache_serves_only_its_decoding(fake_timer):  # noqa: F811
    def planner(cache_element_size, invariant=False):
        return attention_planner(64, 8, 64, 2, cache_element_size, invariant)

    before, others = planner(1), (planner(2), planner(1, invariant=True))
    store_in_cache(H200, fp8_decode_job(ModelShape.of_heads(64, 8, 64), "attention", META).tune())
    assert outline(planner(1).decode_tile) == (64, 4) != outline(before.decode_tile)
    assert planner(1).prefill_tile == before.prefill_tile
    assert (planner(2), planner(1, invariant=True)) == others


def test_a_card_may_have_a_tile_for_an_fp8_cache_and_no_other(fake_timer, monkeypatch):  # noqa: F811
    monkeypatch.setenv("PACELINE_TILES", "rule")
    restart()
    by_rule = attention_planner(64, 8, 64, 2, 2, invariant=False)
    only_fp8 = {"attention": {"fp8 decode": by_rule.decode_tile._replace(num_stages=5)._asdict()}}
    monkeypatch.setattr(tiles, "measured_tiles", lambda gpu: only_fp8)
    assert attention_planner(64, 8, 64, 2, 2, invariant=False) == by_rule
    assert attention_planner(64, 8, 64, 2, 1, invariant=False).decode_tile.num_stages == 5


@pytest.mark.parametrize(("gpu", "has_fp8"), [(A100, False), (L4, True)])
def test_attention_over_an_fp8_cache_is_tuned_only_where_it_compiles(monkeypatch, gpu, has_fp8):
    monkeypatch.setattr(command, "current_gpu", lambda: gpu)
    assert any(command.tuning_jobs("fp8-attention", [], META)) == has_fp8


def test_tuning_stores_no_tile_of_the_cuda_kernel(fake_timer, monkeypatch):  # noqa: F811
    monkeypatch.setattr(tiles, "runs_cuda_kernels", lambda: True)
    [tuned] = attention_job(ModelShape.of_heads(64, 8, 64), "attention", META).tune().values()
    assert not any(tile.cuda for tile in tuned.values()) and "prefill" in tuned


@pytest.mark.parametrize(("flags", "entry"), [([], "sm90"), (["--card"], "NVIDIA H200")])
def test_the_module_rewrites_an_entry_of_the_table(fake_timer, own_table, monkeypatch, flags, entry):  # noqa: F811
    def run_jobs(jobs, gpu, store):
        for job in jobs:
            store(job.tune())

    tuning_jobs, before = command.tuning_jobs, json.loads(own_table.read_text())
    monkeypatch.setattr(command, "tuning_jobs", lambda part, models, device: tuning_jobs(part, models, META))
    monkeypatch.setattr(command, "run_jobs", run_jobs)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(sys, "argv", ["tune", "--only", "moe", *flags])
    command.main()
    after = json.loads(own_table.read_text())
    assert after[entry]["moe"] != before["sm90"]["moe"]
    assert after[entry]["moe"]["up"].keys() == before["sm90"]["moe"]["up"].keys()
    assert after["sm90"]["16-bit"] == before["sm90"]["16-bit"]
