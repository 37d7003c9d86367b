"""Families that use the kernels' variants, on the GPU's path: Triton, and steps padded for CUDA graphs."""

import pytest
from msgspec.structs import replace
from tiny_encoder_decoders import Model, requests_of
from tiny_engines import TOLERANCE, Rerun, start
from tiny_media_models import Family
from tiny_models import run

from paceline_kernels.gpu import INTERPRETED

pytestmark = [
    pytest.mark.nightly,
    pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # padding holds NaN
]


@pytest.mark.parametrize("name", ["Gemma4", "Gemma4-small", "Qwen3VL"])
def test_image_models_match_transformers(name, tmp_path):
    family = Family(name, tmp_path)
    loop = start(family.folder, max_num_seqs=2, max_num_batched_tokens=32, num_gpu_blocks_override=32)
    loop._executor.capture_graphs(Rerun())
    requests = [replace(family.request(0, (21, 4), [0]), max_tokens=3)]
    assert family.worst_error(requests, run(loop, requests)) < TOLERANCE


@pytest.mark.parametrize("name", ["Bart", "T5-flan"])
def test_encoder_decoders_match_transformers(name, tmp_path):
    model = Model(name, tmp_path)
    loop, graphs = model.start(max_num_seqs=4, max_num_batched_tokens=32, queue_depth=2), Rerun()
    loop._executor.capture_graphs(graphs)
    requests = requests_of([(1, 1), (19, 3), (5, 1)], max_tokens=2)
    assert model.worst_error(requests, run(loop, requests)) < TOLERANCE
    assert graphs.replays == 2 * loop.stats().steps
