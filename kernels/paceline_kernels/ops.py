"""The operations that models call. Each runs the implementation for the device of its first argument."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from paceline_kernels.attention.mla import cache_latent_reference, cache_latent_triton
from paceline_kernels.attention.paged import paged_attention_reference, paged_attention_triton
from paceline_kernels.attention.rope import rope_and_cache_reference, rope_and_cache_triton
from paceline_kernels.cpu import library
from paceline_kernels.cpu.calls import sample_cpu, with_team
from paceline_kernels.cpu.paged import paged_attention_cpu, rope_and_cache_cpu
from paceline_kernels.gemm.linear import linear_reference, linear_triton
from paceline_kernels.launch import INTERPRETED
from paceline_kernels.lora.shrink import (
    adapted_linear_reference,
    adapted_linear_triton,
    add_updates_reference,
    add_updates_triton,
)
from paceline_kernels.moe.fused_moe import experts_reference, experts_triton
from paceline_kernels.norm import rms_norm_reference, rms_norm_triton
from paceline_kernels.sampling.drafts import (
    accept_drafts_reference,
    accept_drafts_triton,
    look_up_drafts_reference,
    look_up_drafts_triton,
)
from paceline_kernels.sampling.sample import sample_reference, sample_triton
from paceline_kernels.slots import (
    advance_rows_reference,
    advance_rows_triton,
    gather_inputs_reference,
    gather_inputs_triton,
)

Operation = TypeVar("Operation", bound=Callable[..., Any])
Result = TypeVar("Result")


def runs_triton(device: torch.device) -> bool:
    return INTERPRETED or device.type == "cuda"


def runs_c(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and not INTERPRETED and library.available()


def with_cpu_threads(device: torch.device, dtype: torch.dtype, work: Callable[[], Result]) -> Result:
    """Run `work`, a long series of these operations. A CPU then gathers its threads once, not for each."""
    return with_team(work) if runs_c(device, dtype) else work()


def _by_device(twin: Operation, *, triton: Operation, c: Operation | None = None) -> Operation:
    def operation(first: torch.Tensor, *args: Any, **options: Any) -> Any:
        if INTERPRETED or first.is_cuda:
            return triton(first, *args, **options)
        if c and first.is_cpu and first.dtype is torch.float32 and library.available():
            return c(first, *args, **options)
        return twin(first, *args, **options)

    return cast(Operation, operation)


linear = _by_device(linear_reference, triton=linear_triton)
adapted_linear = _by_device(adapted_linear_reference, triton=adapted_linear_triton)
add_updates = _by_device(add_updates_reference, triton=add_updates_triton)
rms_norm = _by_device(rms_norm_reference, triton=rms_norm_triton)
experts = _by_device(experts_reference, triton=experts_triton)
rope_and_cache = _by_device(rope_and_cache_reference, triton=rope_and_cache_triton, c=rope_and_cache_cpu)
cache_latent = _by_device(cache_latent_reference, triton=cache_latent_triton)
paged_attention = _by_device(paged_attention_reference, triton=paged_attention_triton, c=paged_attention_cpu)
sample = _by_device(sample_reference, triton=sample_triton, c=sample_cpu)
gather_inputs = _by_device(gather_inputs_reference, triton=gather_inputs_triton)
look_up_drafts = _by_device(look_up_drafts_reference, triton=look_up_drafts_triton)
accept_drafts = _by_device(accept_drafts_reference, triton=accept_drafts_triton)
advance_rows = _by_device(advance_rows_reference, triton=advance_rows_triton)
