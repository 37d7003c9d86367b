"""Find the modules of a transformers model that compute what one of our fused operations does.

Names play no part. The calls of one traced forward pass suggest some swaps for each module. A swap is
accepted if it gives the module's own output at positions all over the context, and on tokens from very small
to very large, which shows up an epsilon or a clamp.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import permutations, product
from typing import Any, NamedTuple, TypeVar, get_args

import torch
from torch import Tensor, nn

from paceline.models.transformers_backend.noise import ReferenceLayers
from paceline.models.transformers_backend.swaps import (
    AttentionSwap,
    BlockSwap,
    ExpertsSwap,
    GatedNormSwap,
    LinearSwap,
    MLPSwap,
    MoESwap,
    NormSwap,
    Rotary,
    Swap,
    first_tensor,
)
from paceline.models.transformers_backend.wrapper import AttentionCall
from paceline_kernels.activation import GatedActivation
from paceline_kernels.moe.routing import MoERouting, route_reference

TOLERANCE = 2e-5  # tight enough to tell GELU from its tanh approximation
TOKEN_SIZES = (1.0, 1e-3, 1e3, 1.0)  # in turn

ModuleSwap = NormSwap | GatedNormSwap | MLPSwap | ExpertsSwap | MoESwap | AttentionSwap | BlockSwap
Kind = TypeVar("Kind")


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


Trace = dict[str, list[Call]]  # each module's calls, in the order in which the modules first returned


@contextmanager
def tracing(model: nn.Module) -> Iterator[Trace]:
    trace: Trace = {}
    names = {module: name for name, module in model.named_modules()}

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        trace.setdefault(names[module], []).append(Call(args, kwargs))

    with ExitStack() as hooks:
        for module in names:
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        yield trace


def mix_heads(call: AttentionCall) -> Tensor:
    """Stand in for attention. Unlike a softmax, it shows every change to its inputs, at any size."""
    group = call.queries.shape[1] // call.keys.shape[1]
    mixed = call.queries + (2 * call.keys + 3 * call.values).repeat_interleave(group, 1)
    sinks = call.options.get("s_aux")
    return mixed if sinks is None else mixed * sinks[:, None]


class Recognizer:
    """Works from the innermost modules outwards. `mix_heads` must be the model's attention meanwhile."""

    def __init__(
        self,
        model: Any,
        trace: Trace,
        layers: ReferenceLayers,
        linears: Mapping[str, nn.Linear],
        attentions: set[str],
    ) -> None:
        """`linears` are the linear modules that may be swapped. `attentions` call attention."""
        self._model, self._trace, self._layers = model, trace, layers
        self._linears, self._attentions = linears, attentions
        self._children: dict[str, list[str]] = defaultdict(list)
        for name in filter(None, trace):
            self._children[name.rpartition(".")[0]].append(name)
        self._rotaries: list[Rotary] = []
        for rotary in dict.fromkeys(self._rotary_calls()):
            with suppress(Exception):  # it may return something else than cosines and sines
                self._rotaries += self._rotary_variants(rotary)
        self._found: dict[str, ModuleSwap] = {}
        for name in trace:
            # A module may reject an input that is not what a candidate takes it for.
            with suppress(Exception):
                self._recognize(name)

    def fused_swaps(self) -> list[Swap]:
        """Return the outermost swaps, and those of the linear modules that lie outside them."""
        outermost = {name: swap for name, swap in self._found.items() if not _is_inside(name, self._found)}
        groups: dict[object, list[str]] = defaultdict(list)
        for name in dict.fromkeys([*self._trace, *self._linears]):
            if name in self._linears and not _is_inside(name, outermost):
                groups[self._fusion_key(name)].append(name)
        return [*outermost.values(), *map(self._linear_swap, groups.values())]

    def plain_swaps(self) -> list[Swap]:
        """Return only the swaps that quantised weights and CUDA graphs need: linear modules and experts."""
        experts = [swap for swap in self._found.values() if isinstance(swap, ExpertsSwap)]
        return [*experts, *(self._linear_swap([name]) for name in self._linears)]

    def _recognize(self, name: str) -> None:
        if len(self._trace[name]) > 1 or name in self._linears:
            return
        finders: list[Callable[[str], Iterator[ModuleSwap]]]
        finders = [self._norms, self._gated_norms, self._mlps, self._experts, self._moes]
        finders += [self._attention_modules, self._blocks]
        for find in finders:
            if not (candidates := list(find(name))):
                continue
            run = self._test_case(candidates[0])
            expected = run(self._model.get_submodule(name))
            for swap in candidates:
                with suppress(RuntimeError, ValueError, IndexError, TypeError):  # its shapes do not fit
                    if _same_output(run(swap.forwards(self._layers)[name]), expected):
                        self._found[name] = swap
                        return

    def _test_case(self, swap: ModuleSwap) -> Callable[[Callable[..., Any]], Any]:
        """Return a function that repeats the module's traced call on any callable, with new hidden states."""
        args, kwargs = self._trace[swap.module][0]
        traced = first_tensor(args, kwargs)
        x = torch.randn(traced.shape)
        if not isinstance(swap, MoESwap):  # large router logits would tie, and its parts have been tested
            sizes = torch.tensor(TOKEN_SIZES).repeat(len(x))[: len(x)]
            x *= sizes.view(-1, *[1] * (x.ndim - 1))
        if isinstance(swap, ExpertsSwap):  # a few experts will do
            args = traced, torch.rand(args[1].shape).argsort(), torch.randn(args[2].shape)

        def substitute(value: Any) -> Any:
            return x.clone() if value is traced else value

        return lambda function: function(
            *map(substitute, args), **{key: substitute(value) for key, value in kwargs.items()}
        )

    def _norms(self, name: str) -> Iterator[NormSwap]:
        module = self._model.get_submodule(name)
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or weight.ndim != 1 or not self._takes_one_tensor(name):
            return
        # On inputs this small, the epsilon alone is under the square root.
        tiny = torch.full(first_tensor(*self._trace[name][0]).shape, 1e-12)
        for offset in (0.0, 1.0):
            eps = (tiny * (weight + offset) / module(tiny)).square().median().item()
            yield NormSwap(name, float(f"{eps:.5g}"), offset)

    def _gated_norms(self, name: str) -> Iterator[GatedNormSwap]:
        module, (args, kwargs) = self._model.get_submodule(name), self._trace[name][0]
        weight = getattr(module, "weight", None)
        if not isinstance(weight, Tensor) or weight.ndim != 1 or len(args) != 2 or kwargs:
            return
        # Among the module's own numbers are its epsilon, and any size or count of groups.
        width, numbers = len(weight), list(vars(module).values())
        divisors = [each for each in numbers if type(each) is int and each > 0 and width % each == 0]
        for eps in (each for each in numbers if isinstance(each, float)):
            for group_size in (width, *divisors, *(width // count for count in divisors)):
                yield GatedNormSwap(name, eps, group_size, None)
            for activation in (nn.functional.silu, torch.sigmoid):
                yield GatedNormSwap(name, eps, None, activation)

    def _mlps(self, name: str) -> Iterator[MLPSwap]:
        linears = self._child_linears(name)
        if len(linears) in (2, 3) and self._takes_one_tensor(name) and self._can_fuse(linears[:-1]):
            for activation, gate_up in product(get_args(GatedActivation), permutations(linears[:-1])):
                yield MLPSwap(name, gate_up, linears[-1], activation)

    def _experts(self, name: str) -> Iterator[ExpertsSwap]:
        args, kwargs = self._trace[name][0]
        tensors = dict(self._model.get_submodule(name).named_parameters(name, recurse=False))
        stacks = sorted(
            (key for key in tensors if tensors[key].ndim == 3), key=lambda key: -tensors[key].numel()
        )
        biases = tuple(key for key in tensors if tensors[key].ndim == 2)
        if len(stacks) != 2 or len(biases) not in (0, 2) or len(args) != 3 or kwargs:
            return
        num_experts, top_k = len(tensors[stacks[0]]), args[1].shape[1]
        for activation, transposed, interleaved in product(get_args(GatedActivation), *[(False, True)] * 2):
            yield ExpertsSwap(
                name, tuple(stacks), biases, num_experts, top_k, transposed, interleaved, activation
            )

    def _moes(self, name: str) -> Iterator[MoESwap]:
        found, shared = self._child_swaps(name, ExpertsSwap), self._child_swaps(name, MLPSwap)
        if len(found) != 1 or not self._takes_one_tensor(name):
            return
        experts = found[0]
        x, topk_ids, topk_weights = self._trace[experts.module][0].args
        expected = torch.zeros(len(x), experts.num_experts).scatter_(1, topk_ids, topk_weights)
        tensors = self._model.get_submodule(name).state_dict(prefix=f"{name}.")
        routers = [
            key.removesuffix(".weight")
            for key, tensor in tensors.items()
            if key.endswith(".weight") and tensor.shape == (experts.num_experts, x.shape[1])
        ]
        biases = [key for key, tensor in tensors.items() if tensor.shape == (experts.num_experts,)]
        for router, bias, routing in product(routers, [*biases, None], self._routings(experts.top_k)):
            swap = MoESwap(name, router, routing, bias, experts, shared[0] if shared else None)
            weights, ids = route_reference(
                self._layers.router(router, True)(x), swap.full_routing(self._layers)
            )
            if _same_output(torch.zeros_like(expected).scatter_(1, ids, weights), expected):
                yield swap

    def _routings(self, top_k: int) -> Iterator[MoERouting]:
        """Yield our routing rules, with the groups and the scaling factor that the config suggests."""
        config = self._model.config.get_text_config()
        groups = getattr(config, "n_group", None) or 1, getattr(config, "topk_group", None) or 1
        factor = getattr(config, "routed_scaling_factor", None) or 1.0
        for (num_groups, topk_groups), scaling, sigmoid, renormalize in product(
            dict.fromkeys([groups, (1, 1)]), dict.fromkeys([factor, 1.0]), (False, True), (True, False)
        ):
            yield MoERouting(
                top_k,
                renormalize=renormalize,
                sigmoid=sigmoid,
                num_groups=num_groups,
                topk_groups=topk_groups,
                routed_scaling_factor=scaling,
            )

    def _attention_modules(self, name: str) -> Iterator[AttentionSwap]:
        linears, norms = self._child_linears(name), tuple(self._child_swaps(name, NormSwap))
        fits = len(linears) in (2, 4) and len(norms) in (0, 2) and self._can_fuse(linears[:-1])
        if name in self._attentions and fits:
            own_tensors = dict(self._model.get_submodule(name).named_parameters(name, recurse=False))
            for rotary, sinks in product([*self._rotaries, None], [*own_tensors, None]):
                yield AttentionSwap(name, tuple(linears[:-1]), linears[-1], norms, rotary, sinks)

    def _blocks(self, name: str) -> Iterator[BlockSwap]:
        norms, attentions = self._child_swaps(name, NormSwap), self._child_swaps(name, AttentionSwap)
        mlps: list[MLPSwap | MoESwap] = [*self._child_swaps(name, MLPSwap), *self._child_swaps(name, MoESwap)]
        if (len(norms), len(attentions), len(mlps)) == (2, 1, 1):
            yield BlockSwap(name, norms[0], attentions[0], norms[1], mlps[0])

    def _rotary_calls(self) -> Iterator[Rotary]:
        """Yield the calls, of modules without weights, that take hidden states and then position ids."""
        for name, calls in self._trace.items():
            for args, kwargs in calls:
                values = [*args, *kwargs.values()]
                if len(values) in (2, 3) and isinstance(values[1], Tensor) and values[1].dtype == torch.long:
                    layer_type = values[2] if len(values) == 3 else None
                    if (
                        isinstance(layer_type, str | None)
                        and not self._model.get_submodule(name).state_dict()
                    ):
                        yield Rotary(name, tuple(values[1].shape[:-2]), layer_type)

    def _rotary_variants(self, rotary: Rotary) -> list[Rotary]:
        """A module gives each frequency once, or once in each half, or twice in a row."""
        width = rotary.cos_sin(self._model, torch.arange(2))[0].shape[1]
        return [
            rotary._replace(rotary_dim=rotary_dim, interleaved=interleaved, column_step=column_step)
            for rotary_dim, column_step in ((width, 1), (2 * width, 1), (width, 2))
            for interleaved in (False, True)
        ]

    def _child_linears(self, name: str) -> list[str]:
        return [child for child in self._children[name] if child in self._linears]

    def _child_swaps(self, name: str, kind: type[Kind]) -> list[Kind]:
        return [swap for child in self._children[name] if isinstance(swap := self._found.get(child), kind)]

    def _takes_one_tensor(self, name: str) -> bool:
        args, kwargs = self._trace[name][0]
        return sum(isinstance(value, Tensor) for value in (*args, *kwargs.values())) == 1

    def _can_fuse(self, linears: list[str]) -> bool:
        return len(set(map(self._fusion_key, linears))) == 1

    def _fusion_key(self, linear: str) -> object:
        """Sibling modules can share a GEMM if each is called once, on the very same tensor."""
        if len(calls := self._trace.get(linear, [])) != 1:
            return linear
        return linear.rpartition(".")[0], id(first_tensor(*calls[0])), self._linears[linear].bias is None

    def _linear_swap(self, names: list[str]) -> LinearSwap:
        return LinearSwap(tuple(names), tuple(self._linears[name].out_features for name in names))


def _is_inside(name: str, modules: Mapping[str, object]) -> bool:
    return any(name[:end] in modules for end, character in enumerate(name) if character == ".")


def _same_output(actual: Any, expected: Any) -> bool:
    """Compare token by token. An attention module returns a pair, of which only the first is of use."""
    if isinstance(actual, tuple) and isinstance(expected, tuple) and len(actual) == len(expected):
        actual, expected = actual[0], expected[0]
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)) or actual.shape != expected.shape:
        return False
    errors, sizes = (tensor.double().flatten(1).norm(dim=1) for tensor in (actual - expected, expected))
    return bool((errors <= TOLERANCE * sizes).all())
