"""The operations that models call. Each runs the implementation for the device of its first argument."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from paceline_kernels.attention.gate import sigmoid_gate_reference, sigmoid_gate_triton
from paceline_kernels.attention.mla import mla_rope_and_cache_reference, mla_rope_and_cache_triton
from paceline_kernels.attention.mla_absorb import per_head_linear_reference, per_head_linear_triton
from paceline_kernels.attention.mla_prefill import expanded_attention_reference, expanded_attention_triton
from paceline_kernels.attention.paged import paged_attention_reference, paged_attention_triton
from paceline_kernels.attention.relative_bias import (
    relative_bias_attention_reference,
    relative_bias_attention_triton,
)
from paceline_kernels.attention.rope import rope_and_cache_reference, rope_and_cache_triton
from paceline_kernels.cpu import library
from paceline_kernels.cpu.calls import sample_cpu, with_team
from paceline_kernels.cpu.paged import paged_attention_cpu, relative_bias_attention_cpu, rope_and_cache_cpu
from paceline_kernels.cpu.recurrent import (
    causal_conv_cpu,
    gated_delta_net_cpu,
    gated_group_norm_cpu,
    mamba1_scan_cpu,
    selective_scan_cpu,
)
from paceline_kernels.gemm.linear import linear_reference, linear_triton
from paceline_kernels.gpu import INTERPRETED
from paceline_kernels.lora.linear import (
    add_lora_reference,
    add_lora_triton,
    lora_linear_reference,
    lora_linear_triton,
)
from paceline_kernels.moe.fused_moe import fused_moe_reference, fused_moe_triton
from paceline_kernels.moe.router import router_logits_reference, router_logits_triton
from paceline_kernels.norm import (
    rms_norm_reference,
    rms_norm_triton,
    sandwich_norm_reference,
    sandwich_norm_triton,
)
from paceline_kernels.recurrent.conv import causal_conv_reference, causal_conv_triton
from paceline_kernels.recurrent.delta_net import gated_delta_net_triton
from paceline_kernels.recurrent.gated_norm import gated_group_norm_reference, gated_group_norm_triton
from paceline_kernels.recurrent.mamba1 import mamba1_scan_reference, mamba1_scan_triton
from paceline_kernels.recurrent.mamba2 import (
    selective_scan_reference,
    selective_scan_triton,
)
from paceline_kernels.recurrent.reference import gated_delta_net_reference
from paceline_kernels.sampling.bitmask import apply_bitmasks_reference, apply_bitmasks_triton
from paceline_kernels.sampling.draft_heads import gather_head_inputs_reference, gather_head_inputs_triton
from paceline_kernels.sampling.drafts import (
    ngram_drafts_reference,
    ngram_drafts_triton,
    verify_drafts_reference,
    verify_drafts_triton,
)
from paceline_kernels.sampling.filters import filter_logits_reference, filter_logits_triton
from paceline_kernels.sampling.logprobs import logprobs_reference, logprobs_triton
from paceline_kernels.sampling.penalties import apply_penalties_reference, apply_penalties_triton
from paceline_kernels.sampling.sample import sample_reference, sample_triton
from paceline_kernels.slots import (
    advance_slots_reference,
    advance_slots_triton,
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
    """Run `work`, a long series of these operations. A CPU starts its threads once for all of them."""
    return with_team(work) if runs_c(device, dtype) else work()


def _by_device(reference: Operation, *, triton: Operation, c: Operation | None = None) -> Operation:
    def operation(first: torch.Tensor, *args: Any, **options: Any) -> Any:
        if INTERPRETED or first.is_cuda:
            return triton(first, *args, **options)
        if c and first.is_cpu and first.dtype is torch.float32 and library.available():
            return c(first, *args, **options)
        return reference(first, *args, **options)

    return cast(Operation, operation)


linear = _by_device(linear_reference, triton=linear_triton)
lora_linear = _by_device(lora_linear_reference, triton=lora_linear_triton)
add_lora = _by_device(add_lora_reference, triton=add_lora_triton)
rms_norm = _by_device(rms_norm_reference, triton=rms_norm_triton)
sandwich_norm = _by_device(sandwich_norm_reference, triton=sandwich_norm_triton)
router_logits = _by_device(router_logits_reference, triton=router_logits_triton)
fused_moe = _by_device(fused_moe_reference, triton=fused_moe_triton)
rope_and_cache = _by_device(rope_and_cache_reference, triton=rope_and_cache_triton, c=rope_and_cache_cpu)
mla_rope_and_cache = _by_device(mla_rope_and_cache_reference, triton=mla_rope_and_cache_triton)
per_head_linear = _by_device(per_head_linear_reference, triton=per_head_linear_triton)
expanded_attention = _by_device(expanded_attention_reference, triton=expanded_attention_triton)
paged_attention = _by_device(paged_attention_reference, triton=paged_attention_triton, c=paged_attention_cpu)
relative_bias_attention = _by_device(
    relative_bias_attention_reference, triton=relative_bias_attention_triton, c=relative_bias_attention_cpu
)
sigmoid_gate = _by_device(sigmoid_gate_reference, triton=sigmoid_gate_triton)
gated_delta_net = _by_device(gated_delta_net_reference, triton=gated_delta_net_triton, c=gated_delta_net_cpu)
causal_conv = _by_device(causal_conv_reference, triton=causal_conv_triton, c=causal_conv_cpu)
mamba1_scan = _by_device(mamba1_scan_reference, triton=mamba1_scan_triton, c=mamba1_scan_cpu)
selective_scan = _by_device(selective_scan_reference, triton=selective_scan_triton, c=selective_scan_cpu)
gated_group_norm = _by_device(
    gated_group_norm_reference, triton=gated_group_norm_triton, c=gated_group_norm_cpu
)

gather_inputs = _by_device(gather_inputs_reference, triton=gather_inputs_triton)
apply_penalties = _by_device(apply_penalties_reference, triton=apply_penalties_triton)
apply_bitmasks = _by_device(apply_bitmasks_reference, triton=apply_bitmasks_triton)
sample = _by_device(sample_reference, triton=sample_triton, c=sample_cpu)
filter_logits = _by_device(filter_logits_reference, triton=filter_logits_triton)
logprobs = _by_device(logprobs_reference, triton=logprobs_triton)
advance_slots = _by_device(advance_slots_reference, triton=advance_slots_triton)
ngram_drafts = _by_device(ngram_drafts_reference, triton=ngram_drafts_triton)
verify_drafts = _by_device(verify_drafts_reference, triton=verify_drafts_triton)
gather_head_inputs = _by_device(gather_head_inputs_reference, triton=gather_head_inputs_triton)
