"""`paceline tune`: the layers that it finds in a model, and the command under a fake timer."""

import pytest
import torch
from tiny_hybrids import write_hybrid
from tiny_models import write_tiny_model
from tuning_fakes import H200, META, fake_timer, h200, restart  # noqa: F401

from paceline import cli, tune
from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.layers.linear.gemm import _convert
from paceline_kernels.gemm.tiles import linear_tile
from paceline_kernels.tile_cache import cache_path, read_cached_tiles
from paceline_kernels.tune.problems import GemmShape, ModelShape, MoEShape
from paceline_kernels.tune.weights import BLOCK_FP8, FP8, INT4, MXFP4, PLAIN, WeightFormat

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("llama"), "llama", head_dim=64)


def shapes_of(folder, **settings):
    return tune.read_layer_shapes(EngineConfig(model=str(folder), dtype="bfloat16", **settings), CPU)


@pytest.mark.parametrize("tp_size", [1, 2])
def test_it_finds_a_ranks_part_of_each_layer(llama, tp_size):
    shapes = shapes_of(llama, tensor_parallel_size=tp_size)
    assert shapes.gemms == [
        GemmShape(640 // tp_size, 96),
        GemmShape(96, 384 // tp_size, residual=True, norm=False),
        GemmShape(320 // tp_size, 96, activation="silu"),
        GemmShape(96, 160 // tp_size, residual=True, norm=False),
    ]
    assert shapes.head == GemmShape(512 // tp_size, 96)
    assert shapes.attentions == [ModelShape.of_heads(6 // tp_size, 2 // tp_size, 64)]


def test_it_finds_experts_under_either_kind_of_parallelism(tmp_path):
    folder = write_tiny_model(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=2)
    assert shapes_of(folder, tensor_parallel_size=2).moes == [MoEShape(96, 80, 4, 2)]
    by_expert = shapes_of(folder, tensor_parallel_size=2, enable_expert_parallel=True)
    assert by_expert.moes == [MoEShape(96, 160, 4, 2, num_local_experts=2)]


def test_it_finds_a_hybrids_recurrent_projections(tmp_path):
    shapes = shapes_of(write_hybrid(tmp_path, "qwen3.5"))
    qkvz, ba = 2 * (2 * 16) + 2 * (4 * 32), 2 * 4
    assert GemmShape(qkvz + ba, 64) in shapes.gemms


def test_it_finds_the_weight_format(llama):
    shapes = shapes_of(llama, quantization="fp8")
    assert {
        (gemm.weight_format.levels, gemm.weight_format.quantize_activations) for gemm in shapes.gemms
    } == {("fp8", True)}
    assert shapes.head.weight_format == PLAIN
    assert [job.title.count("16-bit invariant") for job in tune.tuning_jobs(shapes, True, META)] == [0, 1]


@pytest.mark.parametrize("weight_format", [FP8, BLOCK_FP8, INT4, MXFP4, INT4._replace(has_offsets=True)])
@pytest.mark.parametrize("shape", [(64, 256), (2, 64, 256)])
def test_weights_are_timed_as_the_engine_holds_them(h200, weight_format, shape):  # noqa: F811
    weight = weight_format.random(*shape, device=CPU)
    served = _convert(weight, None, torch.bfloat16, may_repack=True)
    assert type(weight_format.as_served(weight)) is type(served)
    found = WeightFormat.of(served)
    imitation = found.as_served(found.random(*shape, device=CPU))
    assert WeightFormat.of(imitation) == found
    assert getattr(imitation, "record_bytes", None) == getattr(served, "record_bytes", None)


@pytest.fixture
def run_tune(monkeypatch, capsys):
    monkeypatch.setattr(cli, "_set_up_process", lambda: None)

    def run(*words):
        with pytest.raises(SystemExit) as ended:
            cli.main(["tune", *words])
        return ended.value.code, "".join(capsys.readouterr())

    return run


@pytest.fixture
def pretended_gpu(h200, fake_timer, monkeypatch):  # noqa: F811
    """The model loads on the CPU, and the timed tensors have no memory."""
    tuning_jobs = tune.tuning_jobs
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(tune, "choose_device", lambda config: CPU)
    monkeypatch.setattr(
        tune, "tuning_jobs", lambda shapes, invariant, _: tuning_jobs(shapes, invariant, META)
    )
    monkeypatch.setattr("paceline_kernels.tune.run.precompile", lambda launches, gpu: None)


@pytest.mark.slow
def test_the_command_stores_tiles_that_the_engine_then_takes(llama, pretended_gpu, run_tune):
    before = linear_tile(256, 96, 160, "16-bit", False)
    status, said = run_tune(llama, "--dtype", "bfloat16", "--port", "8001")
    assert status == 0 and str(cache_path(H200)) in said
    assert read_cached_tiles(H200).keys() == {"attention, 6 and 2 heads of 64", "16-bit"}
    restart()
    after = linear_tile(256, 96, 160, "16-bit", False)
    assert after != before and (after.block_n, after.num_warps) == (64, 4)


def test_what_cannot_be_tuned_is_refused_with_its_cause(llama, pretended_gpu, run_tune, monkeypatch):
    def refusal(*words):
        status, said = run_tune(*words)
        assert status == 2
        return said

    assert "float32 kernels have no tiles" in refusal(llama, "--dtype", "float32")
    assert "does not divide" in refusal(llama, "-tp", "5")
    assert "--device is cpu" in refusal(llama, "--device", "cpu")
    assert not cache_path(H200).exists()
    monkeypatch.setenv("XDG_CACHE_HOME", f"{llama}/config.json")
    assert "cannot write" in refusal(llama, "--dtype", "bfloat16")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "PyTorch finds no GPU" in refusal(llama)


def test_a_mistyped_source_of_tiles_stops_the_engine(llama, monkeypatch):
    monkeypatch.setenv("PACELINE_TILES", "none")
    with pytest.raises(
        ConfigError, match="PACELINE_TILES is 'none', but must be one of tuned, built-in, rule"
    ):
        start_engine(EngineConfig(model=llama))
