"""Route a transformers model's recurrent operations to our kernels and our paged states.

The hybrids of transformers pass all that crosses tokens through a few functions, under the same names in
every family. We stand in for those, so the gates, norms and multipliers around them stay the model's own.
As with attention, each token arrives as a sequence of length one.
"""

import sys
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from paceline.config import ConfigError
from paceline.layers.recurrent.base import RecurrentLayer, StatePart, checkpoints_and_rings
from paceline_kernels import ops
from paceline_kernels.recurrent.conv import conv_pages
from paceline_kernels.recurrent.mamba2 import DeltaRule, ScanWeights, scan_shape
from paceline_kernels.recurrent.state import DeltaNetShape, Paged, RecurrentBatch, StatePages

Arguments = dict[str, Any]  # of one call, by name


@dataclass(eq=False)
class Recurrence(RecurrentLayer):
    """One of the model's calls of such a function, with the state that it needs."""

    positional: ClassVar[tuple[str, ...]]  # the function's first parameters
    dtype: torch.dtype  # of the model's activations

    @classmethod
    @abstractmethod
    def of(cls, arguments: Arguments, dtype: torch.dtype) -> "Recurrence":
        """Read the sizes off a call, or refuse options that our kernel lacks."""

    @abstractmethod
    def __call__(self, arguments: Arguments, batch: RecurrentBatch) -> Any:
        """Return what the function would, if the tokens had come as the batch's sequences."""


@dataclass(eq=False)
class Convolution(Recurrence):
    positional = "hidden_states", "weight", "bias", "activation"
    channels: int
    width: int

    @classmethod
    def of(cls, arguments: Arguments, dtype: torch.dtype) -> Recurrence:
        if arguments.get("activation") not in (None, "silu", "swish") or arguments.get("dilation", 1) != 1:
            raise ConfigError("its convolution is dilated, or has another activation than SiLU")
        return cls(dtype, *arguments["weight"].shape)

    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        return [StatePart(*conv_pages(self.channels, self.width, max_decode_len), self.dtype)]

    def bind_state(self, parts: Sequence[Paged]) -> None:
        (self._history,) = parts

    def __call__(self, arguments: Arguments, batch: RecurrentBatch) -> Tensor:
        x, weight = arguments["hidden_states"], arguments["weight"].contiguous()
        rows = x[:, :, 0].to(self.dtype)
        rows = rows if rows.stride(1) == 1 else rows.contiguous()
        out = ops.causal_conv(
            rows,
            weight,
            arguments.get("bias"),
            self._history,
            batch,
            activate=bool(arguments.get("activation")),
        )
        return out[:, :, None].to(x.dtype)


@dataclass(eq=False)
class _Scan(Recurrence):
    """A recurrence with a matrix for each head."""

    shape: DeltaNetShape

    @classmethod
    def _of_heads(cls, keys: Tensor, values: Tensor, dtype: torch.dtype) -> Recurrence:
        (key_heads, key_size), (heads, value_size) = keys.shape[2:], values.shape[2:]
        return cls(dtype, scan_shape(key_heads, heads, key_size, value_size, max_decode_len=1))

    def plan_state(self, max_decode_len: int) -> Sequence[StatePart]:
        self.shape = self.shape._replace(max_decode_len=max_decode_len)
        return checkpoints_and_rings(self.shape, self.dtype)

    def bind_state(self, parts: Sequence[Paged]) -> None:
        self._pages = StatePages(*parts)

    def _scan(
        self, inputs: Sequence[Tensor], gates: Tensor, weights: ScanWeights | DeltaRule, batch: RecurrentBatch
    ) -> Tensor:
        """`inputs` are the values, the keys and the queries."""
        gates = gates[:, 0].contiguous()
        # The kernel reads its weights before `pdl_wait`, so this ordinary launch must follow their making.
        joined = torch.cat([each.flatten(1) for each in inputs], dim=1).to(self.dtype)
        out = ops.selective_scan(joined, gates, weights, self.shape, self._pages, batch)
        return out.view(inputs[0].shape).to(inputs[0].dtype)


class Mamba2Scan(_Scan):
    positional = "hidden_states", "dt", "A", "B", "C"

    @classmethod
    def of(cls, arguments: Arguments, dtype: torch.dtype) -> Recurrence:
        if not arguments.get("dt_softplus") or arguments.get("D") is None or arguments.get("dt_bias") is None:
            raise ConfigError("its Mamba-2 scan lacks the softplus, D or dt_bias")
        return cls._of_heads(arguments["B"], arguments["hidden_states"], dtype)

    def __call__(self, arguments: Arguments, batch: RecurrentBatch) -> Tensor:
        a_log, (min_dt, max_dt) = arguments["A"].neg().log(), arguments.get("dt_limit") or (0.0, torch.inf)
        weights = ScanWeights(a_log, arguments["dt_bias"], arguments["D"], (min_dt, max_dt))
        inputs = [arguments[name] for name in ("hidden_states", "B", "C")]
        return self._scan(inputs, arguments["dt"], weights, batch)


class GatedDeltaRule(_Scan):
    positional = "query", "key", "value", "g", "beta"

    @classmethod
    def of(cls, arguments: Arguments, dtype: torch.dtype) -> Recurrence:
        if not arguments.get("use_qk_l2norm_in_kernel") or arguments["g"].ndim != 3:
            raise ConfigError("its delta rule has keys of any length, or a decay for each channel")
        return cls._of_heads(arguments["key"], arguments["value"], dtype)

    def __call__(self, arguments: Arguments, batch: RecurrentBatch) -> tuple[Tensor, None]:
        inputs = [arguments[name] for name in ("value", "key", "query")]
        rule = DeltaRule(arguments["beta"][:, 0].contiguous())
        return self._scan(inputs, arguments["g"], rule, batch), None


RECURRENCES: dict[str, type[Recurrence]] = {  # by the name of the function
    "causal_conv1d_fn": Convolution,
    "mamba2_chunk_scan": Mamba2Scan,
    "torch_chunk_gated_delta_rule": GatedDeltaRule,
}


class RecurrentCall(NamedTuple):
    kind: type[Recurrence]
    arguments: Arguments
    original: Callable[..., Any]  # transformers' function, with the arguments bound


Recur = Callable[[RecurrentCall], Any]
_current_recur: ContextVar[Recur | None] = ContextVar("recur", default=None)


@contextmanager
def recurring(recur: Recur) -> Iterator[None]:
    """Send every recurrent call to `recur`."""
    reset_token = _current_recur.set(recur)
    try:
        yield
    finally:
        _current_recur.reset(reset_token)


class _Intercepted:
    """One of transformers' functions. Outside `recurring` it is unchanged, for others in this process."""

    def __init__(self, kind: type[Recurrence], original: Callable[..., Any]) -> None:
        self._kind, self.__wrapped__ = kind, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (recur := _current_recur.get()):
            return self.__wrapped__(*args, **kwargs)
        arguments = dict(zip(self._kind.positional, args, strict=False)) | kwargs
        return recur(RecurrentCall(self._kind, arguments, partial(self.__wrapped__, *args, **kwargs)))


def intercept_recurrences(model: nn.Module) -> None:
    """Wrap the functions in the model's source files. Unlike for attention, transformers has no registry."""
    for file in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, kind in RECURRENCES.items():
            function = vars(file).get(name)
            if function and not isinstance(function, _Intercepted):
                setattr(file, name, _Intercepted(kind, function))


def has_unknown_scan(model: nn.Module) -> bool:
    """Return whether a module has a state's decay rates, and its source file none of the scans above."""
    scans = [name for name, kind in RECURRENCES.items() if kind is not Convolution]
    files = {sys.modules[type(module).__module__] for module in model.modules() if hasattr(module, "A_log")}
    return any(vars(file).keys().isdisjoint(scans) for file in files)


def run_as_one_sequence(call: RecurrentCall, dtype: torch.dtype = torch.float32) -> Any:
    """Run a call's tokens as one new sequence, on a state that is then dropped. It needs no KV cache."""
    layer, like = call.kind.of(call.arguments, dtype), call.arguments[call.kind.positional[0]]
    layer.bind_state(
        [
            Paged(like.new_zeros(1, part.num_pages, *part.page_shape, dtype=part.dtype), 0)
            for part in layer.plan_state(max_decode_len=1)
        ]
    )
    positions = torch.arange(len(like), dtype=torch.int32, device=like.device)
    batch = RecurrentBatch(
        query_start_loc=torch.arange(2, dtype=torch.int32, device=like.device) * len(like),
        request_slots=torch.zeros_like(positions),
        positions=positions,
        block_table=positions.new_zeros(1, 2, 1),
        snapshot_positions=positions.new_zeros(1, 1),
    )
    return layer(call.arguments, batch)
