"""The operations that models call. Each runs the implementation for the device of its first argument."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from paceline_kernels.adapters import (
    adapted_linear_torch,
    adapted_linear_triton,
    add_updates_torch,
    add_updates_triton,
)
from paceline_kernels.attention import paged_attention_torch, paged_attention_triton
from paceline_kernels.cpu import library
from paceline_kernels.cpu.calls import sample_cpu, with_team
from paceline_kernels.cpu.paged import paged_attention_cpu, rope_and_cache_cpu
from paceline_kernels.drafts import (
    accept_drafts_torch,
    accept_drafts_triton,
    look_up_drafts_torch,
    look_up_drafts_triton,
)
from paceline_kernels.experts import experts_torch, experts_triton
from paceline_kernels.latent import cache_latent_torch, cache_latent_triton
from paceline_kernels.launch import INTERPRETED
from paceline_kernels.linear import linear_torch, linear_triton
from paceline_kernels.norm import rms_norm_torch, rms_norm_triton
from paceline_kernels.rope import rope_and_cache_torch, rope_and_cache_triton
from paceline_kernels.rows import (
    advance_rows_torch,
    advance_rows_triton,
    gather_inputs_torch,
    gather_inputs_triton,
)
from paceline_kernels.sampling import sample_torch, sample_triton

Operation = TypeVar("Operation", bound=Callable[..., Any])
Result = TypeVar("Result")


def runs_triton(device: torch.device) -> bool:
    return INTERPRETED or device.type == "cuda"


def runs_c(device: torch.device, dtype: torch.dtype) -> bool:
    return device.type == "cpu" and dtype == torch.float32 and not INTERPRETED and library.available()


def back_to_back(device: torch.device, dtype: torch.dtype, work: Callable[[], Result]) -> Result:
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


linear = _by_device(linear_torch, triton=linear_triton)
adapted_linear = _by_device(adapted_linear_torch, triton=adapted_linear_triton)
add_updates = _by_device(add_updates_torch, triton=add_updates_triton)
rms_norm = _by_device(rms_norm_torch, triton=rms_norm_triton)
experts = _by_device(experts_torch, triton=experts_triton)
rope_and_cache = _by_device(rope_and_cache_torch, triton=rope_and_cache_triton, c=rope_and_cache_cpu)
cache_latent = _by_device(cache_latent_torch, triton=cache_latent_triton)
paged_attention = _by_device(paged_attention_torch, triton=paged_attention_triton, c=paged_attention_cpu)
sample = _by_device(sample_torch, triton=sample_triton, c=sample_cpu)
gather_inputs = _by_device(gather_inputs_torch, triton=gather_inputs_triton)
look_up_drafts = _by_device(look_up_drafts_torch, triton=look_up_drafts_triton)
accept_drafts = _by_device(accept_drafts_torch, triton=accept_drafts_triton)
advance_rows = _by_device(advance_rows_torch, triton=advance_rows_triton)
