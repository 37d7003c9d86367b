"""TMA, mbarriers and wgmma agree on their layouts, in the emulator as on a GPU."""

from pathlib import Path

import pytest
import torch
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import DEVICE, ON_GPU

from paceline_kernels.cuda.kernel import launch_cuda
from paceline_kernels.cuda.tensor_map import TensorMap

pytestmark = [pytest.mark.gpu, needs_cuda_kernels, *([] if ON_GPU else [pytest.mark.nightly])]


@pytest.mark.parametrize(("dtype", "transposed"), [(torch.bfloat16, True), (torch.float8_e4m3fn, False)])
def test_a_product_of_boxes_that_cross_their_tensors_edges(dtype, transposed):
    width = 128 // dtype.itemsize
    m, n, k = 50, 112, width - 16
    a, b = (torch.randint(-3, 4, shape, device=DEVICE).to(dtype) for shape in ((2, 3, m, k), (n, k)))
    out = torch.zeros(2, m, n, dtype=torch.float16, device=DEVICE)
    emulate_cuda(launch_cuda)(
        Path(__file__).with_name("hopper_primitives.cu"),
        (1, 1),
        a=TensorMap(a, (1, 1, 64, width)),
        b=TensorMap(b.T.contiguous() if transposed else b, (64, width)),
        out=TensorMap(out, (1, 64, 64)),
        N=128,
        TRANSPOSED=transposed,
        THREADS=128,
        SHARED_BYTES=64 << 10,
    )
    assert torch.equal(out[1].float(), a[1, 2].float() @ b.float().T) and not out[0].any()
