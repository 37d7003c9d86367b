"""The probe's arithmetic: weights of noise that take no memory, and reference layers on them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from paceline.layers.linear.base import Linear, UnfusedLinear
from paceline.layers.rope import identity_rope_table
from paceline.models.transformers_backend.swaps import AttentionOptions, ExpertsSwap
from paceline.models.transformers_backend.wrapper import (
    AttentionCall,
    AttentionInfo,
    current_attend,
    set_tensor,
)
from paceline.weights.quantization.matrices import interleave_rows
from paceline_kernels.activation import activation_reference
from paceline_kernels.attention.rope import PagedTokens, rope_and_cache_reference
from paceline_kernels.moe.fused_moe import unfused_moe
from paceline_kernels.moe.routing import MoERouting
from paceline_kernels.norm import Norm, rms_norm_reference

FOLDED_INPUTS = 64


class CheapGemms(TorchFunctionMode):
    """Sums a linear layer's input down to a few columns, so that probing a large model is quick."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args[0].shape[-1] > FOLDED_INPUTS:
            x, weight, *rest = args
            folded = F.pad(x, (0, -x.shape[-1] % FOLDED_INPUTS)).unflatten(-1, (-1, FOLDED_INPUTS)).sum(-2)
            args = folded, weight[:, :FOLDED_INPUTS], *rest
        return func(*args, **kwargs or {})


def fill_with_noise(model: nn.Module) -> dict[str, Tensor]:
    """Replace every tensor that a checkpoint would hold, and return the new ones by name.

    That includes buffers: one that starts as zeros or ones would hide the operation that reads it.
    """
    tensors = {}
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            values = torch.randn(sum(tensor.shape) + 1)
            values = values * max(tensor.shape[-1], 1) ** -0.5 if tensor.ndim > 1 else values * 0.1 + 0.5
            # Each row is the row before it, shifted by one.
            tensors[name] = values.as_strided(tensor.shape, [1] * tensor.ndim)
            set_tensor(model, name, tensors[name])
    return tensors


def one_sequence(num_tokens: int) -> PagedTokens:
    """Return the metadata of a sequence that fills one block."""
    positions = torch.arange(num_tokens)
    return PagedTokens(torch.zeros_like(positions), positions, torch.zeros(1, 1, dtype=torch.long))


@dataclass(frozen=True)
class _ReferenceLinear(UnfusedLinear):
    parts: list[tuple[Tensor, Tensor | None]]  # the weight and the bias of each module
    interleaved: bool = False

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        x = rms_norm_reference(x, norm) if norm else x
        y = torch.cat([F.linear(x, weight, bias) for weight, bias in self.parts], dim=1)
        return _interleave_halves(y) if self.interleaved else y


def _interleave_halves(y: Tensor) -> Tensor:
    return interleave_rows(list(y.T.chunk(2))).T


class ReferenceLayers:
    """The `Layers` of the probe, for tokens at the given positions. `used` names the tensors that it read."""

    dtype = torch.float32

    def __init__(
        self,
        model: nn.Module,
        tensors: Mapping[str, Tensor],
        attentions: list[AttentionInfo],
        positions: Tensor,
    ) -> None:
        self._model, self._tensors, self._positions = model, tensors, positions
        self._specs = {attention.name: attention.spec for attention in attentions}
        self._rope_table = cache(lambda rotary, head_size: rotary.table(model, positions, head_size))
        self.used: set[str] = set()

    def vector(self, name: str, finish: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        self.used.add(name)
        return finish(self._tensors[name]) if finish else self._tensors[name]

    def linear(self, modules: tuple[str, ...]) -> Linear:
        return _ReferenceLinear(list(map(self._weight_and_bias, modules)))

    def gate_up_linear(self, modules: tuple[str, ...]) -> Linear:
        return _ReferenceLinear(list(map(self._weight_and_bias, modules)), interleaved=True)

    def router(self, module: str, float32: bool) -> Callable[[Tensor], Tensor]:
        return self.linear((module,))

    def experts(self, swap: ExpertsSwap, routing: MoERouting) -> Callable[..., Tensor]:
        stacks, biases = list(map(self.vector, swap.stacks)), list(map(self.vector, swap.biases))

        def project(x: Tensor, stack: int, expert: int) -> Tensor:
            weight = stacks[stack][expert]
            y = x @ weight if swap.transposed else F.linear(x, weight)  # `CheapGemms` tells them apart
            return y + biases[stack][expert] if biases else y

        def run_expert(expert: int, x: Tensor) -> Tensor:
            gate_up = project(x, 0, expert)
            gate_up = gate_up if swap.interleaved else _interleave_halves(gate_up)
            return project(activation_reference(gate_up, swap.activation), 1, expert)

        return lambda x, router_logits, residual=None: unfused_moe(
            x, router_logits, routing, run_expert, residual
        )

    def attention(self, module: str, options: AttentionOptions) -> Callable[[Tensor], Tensor]:
        spec, num_tokens = self._specs[module], len(self._positions)
        rotary, query_norm, key_norm, sinks = options
        if rotary:
            table = self._rope_table(rotary, spec.head_size)
        else:
            table = identity_rope_table(spec.head_size, num_tokens, self._positions.device)

        rotary_dim, interleaved = rotary.kernel_options(spec.head_size) if rotary else (None, False)

        def attend(qkv: Tensor) -> Tensor:
            cache = torch.empty(1, *spec.page_shape(num_tokens))
            queries = rope_and_cache_reference(
                qkv,
                cache,
                one_sequence(num_tokens),
                table,
                query_norm=query_norm,
                key_norm=key_norm,
                rotary_dim=rotary_dim,
                interleaved=interleaved,
            )
            keys, values = cache[0].transpose(1, 2)
            call = AttentionCall(
                self._model.get_submodule(module), queries, keys, values, None, {"s_aux": sinks}
            )
            return current_attend.get()(call).flatten(1)

        return attend

    def _weight_and_bias(self, module: str) -> tuple[Tensor, Tensor | None]:
        bias = self.vector(f"{module}.bias") if f"{module}.bias" in self._tensors else None
        return self.vector(f"{module}.weight"), bias
