"""Families that use the kernels' variants, on the GPU's path: Triton, and steps padded for CUDA graphs."""

import pytest
from msgspec.structs import replace
from tiny_engines import TOLERANCE, start
from tiny_media_models import Family
from tiny_models import run

from paceline_kernels.gpu import INTERPRETED


class Rerun:
    """Stands in for CUDA graphs: a replay runs the same fixed-shape work again."""

    def capture(self, work):
        return work


@pytest.mark.nightly
@pytest.mark.skipif(not INTERPRETED, reason="needs TRITON_INTERPRET=1")
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding holds NaN
@pytest.mark.parametrize("name", ["Gemma4", "Gemma4-small", "Qwen3VL"])
def test_padded_steps_match_transformers(name, tmp_path):
    family = Family(name, tmp_path)
    loop = start(family.folder, max_num_seqs=2, max_num_batched_tokens=32, num_gpu_blocks_override=32)
    loop._executor.capture_graphs(Rerun())
    requests = [replace(family.request(0, (21, 4), [0]), max_tokens=3)]
    assert family.worst_error(requests, run(loop, requests)) < TOLERANCE
