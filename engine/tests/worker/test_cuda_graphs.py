"""Capturing CUDA graphs."""

import pytest
import torch

from paceline.worker.cuda_graphs import GraphCapturer


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="CUDA graphs need a GPU")
def test_the_gpu_can_be_used_after_a_capture_ran_out_of_memory():
    x = torch.ones(4, device="cuda")
    with pytest.raises(torch.OutOfMemoryError):
        GraphCapturer().capture(lambda: (x + 1).new_empty(2**40))
    torch.cuda.synchronize()
    assert GraphCapturer().capture(lambda: x + torch.rand_like(x).floor())().tolist() == [1] * 4
