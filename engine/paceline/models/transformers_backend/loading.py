"""Fill a transformers model from a checkpoint, whose tensors the model may rename, transpose or stack."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from paceline.layers.linear import Linear, load_linear
from paceline.layers.linear.stored_layouts import load_stored_gate_up_linear
from paceline.layers.moe import Experts, load_experts, load_router, make_experts
from paceline.models.transformers_backend.swaps import AttentionOptions, ExpertsSwap, Swap, install
from paceline.models.transformers_backend.wrapper import ModelWrapper, set_tensor
from paceline.weights.quantization.matrices import interleave_rows
from paceline.weights.source import Source
from paceline_kernels.moe.fused_moe import ExpertWeights
from paceline_kernels.moe.routing import MoERouting

Views = dict[str, Tensor]  # the views of one of the model's tensors that a checkpoint stores, by stored name
MakeAttention = Callable[[str, AttentionOptions], Callable[[Tensor], Tensor]]

VISION_TOWER = re.compile(r"\bvision_\w+\.")
FIRST_EXPERT = re.compile(r"(.*)\.0\.(\w+)\.weight")


class _KeepViews(TorchFunctionMode):
    """Makes `contiguous` and `clone` do nothing, so that a converted tensor stays a view of its origin."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


def checkpoint_views(model: Any) -> dict[str, Views]:
    """Return, for each of the model's tensors, the views of it that a checkpoint stores, by stored name.

    We learn them by asking transformers how it would save the model. A tensor that it would have to copy
    has no views, and cannot be loaded.
    """
    tensors = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    owners = {tensor.untyped_storage(): name for name, tensor in tensors.items()}
    views: dict[str, Views] = {name: {} for name in tensors}
    with _KeepViews():
        saved = revert_weight_conversion(model, dict(tensors))
    for name, view in saved.items():
        if owner := owners.get(view.untyped_storage()):
            views[owner][name] = view
    return views


def is_plain_matrix(views: Views) -> bool:
    """Return whether a linear module's weight is stored as it is, in one piece."""
    (name, view), *others = views.items()
    return not others and view.is_contiguous() and name.endswith(".weight")


def load_weights(
    wrapper: ModelWrapper, source: Source, swaps: Iterable[Swap], attention: MakeAttention
) -> "CheckpointLayers":
    """Load our layers and swap them in, and then load whichever tensors the model's own code still reads."""
    model = wrapper.model
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if wrapper.is_text(name) and not buffer.is_meta:  # the probe showed that those on meta are never read
            set_tensor(model, name, buffer.to(source.device))
    layers = CheckpointLayers(wrapper, source, attention)
    install(model, swaps, layers)
    layers.load_remaining()
    for pattern in model._keys_to_ignore_on_load_unexpected or ():
        source.checkpoint.skip_matching(pattern)
    text = model.config.get_text_config()
    # MTP layers follow the decoder's. transformers ignores them only at the depths of the published models.
    for index in range(getattr(text, "num_nextn_predict_layers", None) or 0):
        source.checkpoint.skip_matching(rf"\.layers\.{text.num_hidden_layers + index}\.")
    # The worker's dummy run starts at once, and the model's code might index by values that have not arrived.
    source.checkpoint.wait()
    return layers


def _in_our_layout(swap: ExpertsSwap, stacks: list[Tensor], biases: list[Tensor]) -> ExpertWeights:
    up, down = (stack.mT if swap.transposed else stack for stack in stacks)
    if not swap.interleaved:
        up = interleave_rows(list(up.chunk(2, dim=1)))
        biases = [*(torch.stack(bias.chunk(2, dim=1), dim=2).flatten(1) for bias in biases[:1]), *biases[1:]]
    return ExpertWeights(up.contiguous(), down.contiguous(), *biases)


class CheckpointLayers:
    """The `Layers` that read a checkpoint."""

    def __init__(self, wrapper: ModelWrapper, source: Source, attention: MakeAttention) -> None:
        self.dtype, self._make_attention = source.dtype, attention
        self._wrapper, self._source = wrapper, source
        self._views = checkpoint_views(wrapper.model)
        self._tensors: dict[str, Tensor] = wrapper.model.state_dict(keep_vars=True)
        self._loaded: set[str] = set()
        self._aliases: dict[Tensor, list[str]] = defaultdict(list)  # layers may share weights, as in Zamba2
        for name, tensor in self._tensors.items():
            self._aliases[tensor].append(name)
        self._linears: dict[tuple[str, ...], Linear] = {}  # by their stored names, so that each loads once

    def vector(self, name: str, finish: Callable[[Tensor], Tensor] | None = None) -> Tensor:
        values = self._load(self._names_of(name), torch.float32)
        return self._source.derive(finish, values) if finish else values

    def linear(self, modules: tuple[str, ...]) -> Linear:
        is_head = modules == (self._wrapper.head_name,)
        source = self._source.without_online_quantization() if is_head else self._source
        inputs, outputs, has_bias = self._claim_linears(modules)
        if (key := tuple(outputs)) not in self._linears:
            self._linears[key] = load_linear(source, inputs, outputs, has_bias)
        return self._linears[key]

    def gate_up_linear(self, modules: tuple[str, ...]) -> Linear:
        inputs, outputs, has_bias = self._claim_linears(modules)
        if len(modules) == 2:
            return load_linear(self._source, inputs, outputs, has_bias, interleaved=True)
        ((name, rows),) = outputs.items()
        return load_stored_gate_up_linear(self._source, name, inputs, rows // 2, has_bias)

    def router(self, module: str, float32: bool) -> Callable[[Tensor], Tensor]:
        inputs, outputs, has_bias = self._claim_linears((module,))
        ((name, num_experts),) = outputs.items()
        return load_router(self._source, name, inputs, num_experts, has_bias, float32)

    def experts(self, swap: ExpertsSwap, routing: MoERouting) -> Callable[..., Tensor]:
        experts = (
            self._quantized_experts(swap) if self._source.checkpoint.format else self._plain_experts(swap)
        )
        return make_experts(self._source, experts, routing, swap.activation)

    def attention(self, module: str, options: AttentionOptions) -> Callable[[Tensor], Tensor]:
        return self._make_attention(module, options)

    def source_of(self, module: str) -> Source:
        """Return the `Source` for a module's extra checkpoint tensors, such as KV cache scales."""
        inside = [name for name in self._views if name.startswith(f"{module}.")]
        depth = inside[0].count(".") - module.count(".") if inside else 0
        saved_name = min(self._views[inside[0]]).rsplit(".", depth)[0] if inside else module
        return self._source / self._stored_module(saved_name, module)

    def load_remaining(self) -> None:
        """Load the text model's tensors that no layer of ours has taken, and skip those of the towers."""
        towers = [name for name in self._tensors if not self._wrapper.is_text(name)]
        stored = {self._stored_name(view) for name in towers for view in (name, *self._views[name])}
        self._source.skip(*stored)
        self._source.skip_modules(*{name.removesuffix(".weight") for name in stored})
        for names in self._tied_groups(self._tensors.keys() - self._loaded - set(towers)):
            target = self._load(names, self._tensors[names[0]].dtype)
            for name in names:
                set_tensor(self._wrapper.model, name, target)

    def load_towers(self) -> None:
        """Load what `load_remaining` skipped, apart from any audio tower, and wait for it."""
        model, device = self._wrapper.model, self._source.device
        self._source = replace(self._source, optional_in_updates=True)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            if not buffer.is_meta:
                set_tensor(model, name, buffer.to(device))
        for name in self._vision_tensors():
            set_tensor(model, name, self._load([name], self._tensors[name].dtype))
        self._source.checkpoint.wait()

    def drop_towers(self) -> None:
        for name in self._vision_tensors():
            set_tensor(self._wrapper.model, name, self._tensors[name])

    def _vision_tensors(self) -> list[str]:
        return [name for name in self._tensors if not self._wrapper.is_text(name) and "audio" not in name]

    def _plain_experts(self, swap: ExpertsSwap) -> ExpertWeights:
        stacks = [self._load([name], self.dtype) for name in swap.stacks]
        biases = [self._load([name], self.dtype) for name in swap.biases]
        return self._source.derive(partial(_in_our_layout, swap), stacks, biases)

    def _quantized_experts(self, swap: ExpertsSwap) -> Experts:
        """Quantisers number the experts, even where the unquantised checkpoint stacks them."""
        self._loaded.update(swap.stacks)
        hidden, intermediate = self._tensors[swap.stacks[1]].shape[1:][:: -1 if swap.transposed else 1]
        first_expert = [
            match
            for stack in swap.stacks
            for name, view in sorted(self._views[stack].items(), key=lambda item: item[1].storage_offset())
            if view.ndim == 2 and (match := FIRST_EXPERT.fullmatch(name))
        ]
        if len(first_expert) != 3:
            stored = self._stored_module(min(self._views[swap.stacks[1]]).rpartition(".")[0], swap.module)
            return load_experts(self._source / stored, swap.num_experts, hidden, intermediate)
        gate, up, down = (match[2] for match in first_expert)
        source = self._source / self._stored_module(first_expert[0][1], swap.module)
        return load_experts(source, swap.num_experts, hidden, intermediate, names=(gate, up, down))

    def _claim_linears(self, modules: tuple[str, ...]) -> tuple[int, dict[str, int], bool]:
        """Return the modules' inputs, each one's outputs by its stored name, and whether they have a bias."""
        outputs = {}
        for module in modules:
            self._loaded |= {f"{module}.weight", f"{module}.bias"}
            candidates = [
                self._stored_module(
                    min(self._views[name]).removesuffix(".weight"), name.removesuffix(".weight")
                )
                for name in self._names_of(f"{module}.weight")
            ]
            stored = next(filter(self._source.checkpoint.has_module, candidates), candidates[0])
            outputs[stored], inputs = self._tensors[f"{module}.weight"].shape
        return inputs, outputs, f"{modules[0]}.bias" in self._tensors

    def _names_of(self, name: str) -> list[str]:
        """Return a tensor's name, and if the checkpoint lacks that, its other names too."""
        if self._stored_name(min(self._views[name])) in self._source:
            return [name]
        return list(dict.fromkeys([name, *self._aliases[self._tensors[name]]]))

    def _load(self, names: list[str], dtype: torch.dtype) -> Tensor:
        """Start loading a tensor, which has several names if it is tied."""
        source = self._source
        target = replace(source, dtype=dtype).empty(*self._tensors[names[0]].shape)
        # The checkpoint may hold it under any of its names, converted as transformers saves it or not.
        layouts = [self._views[name] for name in names] + [{name: target} for name in names]
        present = [layout for layout in layouts if self._stored_name(min(layout)) in source]
        for name, view in self._with_stored_lengths((present or layouts)[0], target).items():
            source.fill(
                target.as_strided(view.shape, view.stride(), view.storage_offset()), self._stored_name(name)
            )
        source.skip(*(self._stored_name(name) for layout in present for name in layout))
        self._loaded.update(names)
        return target

    def _with_stored_lengths(self, views: Views, target: Tensor) -> Views:
        """transformers loads a tensor from pieces of any lengths, though it would save equal ones."""
        if len(views) == 1 or any(view.stride() != target.stride() for view in views.values()):
            return views
        names = sorted(views, key=lambda name: views[name].storage_offset())
        shapes = [self._source.stored_shape(self._stored_name(name)) for name in names]
        if all(shapes) and sum(shape[0] for shape in shapes) == len(target):
            return dict(zip(names, target.split([shape[0] for shape in shapes]), strict=True))
        return views

    def _tied_groups(self, names: set[str]) -> list[list[str]]:
        """Group the names of each tensor. Tied tensors are untied if their stored values differ."""
        groups: dict[object, list[str]] = defaultdict(list)
        for name in filter(names.__contains__, self._tensors):
            key: object = self._tensors[name]
            if key in groups:
                first, second = (self._stored_name(min(self._views[each])) for each in (groups[key][0], name))
                key = name if self._source.checkpoint.differ(first, second) else key
            groups[key].append(name)
        return list(groups.values())

    def _stored_name(self, name: str) -> str:
        """Return a tensor's name in the checkpoint.

        One saved without its LM head lacks a prefix, and an older one nests its CLIP or SigLIP tower deeper.
        """
        short_name = name.removeprefix(f"{self._wrapper.model.base_model_prefix}.")
        nested_name = VISION_TOWER.sub(r"\g<0>vision_model.", name, count=1)
        return next(filter(self._source.__contains__, (name, short_name, nested_name)), name)

    def _stored_module(self, saved_name: str, own_name: str) -> str:
        """Return a module's name in the checkpoint, which need not be the one that transformers saves."""
        short_name = saved_name.removeprefix(f"{self._wrapper.model.base_model_prefix}.")
        return next(
            filter(self._source.checkpoint.has_module, (saved_name, own_name, short_name)), saved_name
        )
