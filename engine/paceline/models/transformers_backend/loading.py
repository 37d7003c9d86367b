"""Fill a transformers model from a checkpoint, whose tensors the model may rename, transpose or stack."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from paceline.layers.linear import load_linear
from paceline.models.transformers_backend.wrapper import LinearModule, ModelWrapper
from paceline.weights.source import Source


class _KeepViews(TorchFunctionMode):
    """Makes `contiguous` and `clone` do nothing, so that a converted tensor stays a view of its origin."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


def checkpoint_views(model: Any) -> dict[str, dict[str, Tensor]]:
    """Return, for each of the model's tensors, the views of it that a checkpoint stores, by stored name.

    We learn them by asking transformers how it would save the model. A tensor that it would have to copy
    has no views, and cannot be loaded.
    """
    tensors = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    owners = {tensor.untyped_storage(): name for name, tensor in tensors.items()}
    views: dict[str, dict[str, Tensor]] = {name: {} for name in tensors}
    with _KeepViews():
        saved = revert_weight_conversion(model, dict(tensors))
    for name, view in saved.items():
        if owner := owners.get(view.untyped_storage()):
            views[owner][name] = view
    return views


def load_weights(wrapper: ModelWrapper, source: Source) -> None:
    model, checkpoint = wrapper.model, source.checkpoint
    views = checkpoint_views(model)
    _replace_linears(wrapper, source, views)
    names_by_tensor = _group_tied_tensors(model, source, views)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if not buffer.is_meta:  # the probe showed that a buffer on the meta device is never read
            _set_tensor(model, name, buffer.to(source.device))

    for tensor, names in names_by_tensor.items():
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device=source.device)
        # The checkpoint may hold it under any of its names, converted as transformers saves it or not.
        layouts = [views[name] for name in names] + [{name: target} for name in names]
        present = [layout for layout in layouts if _stored_name(model, source, min(layout)) in checkpoint]
        for name, view in (present or layouts)[0].items():
            part = target.as_strided(view.shape, view.stride(), view.storage_offset())
            source.fill(part, _stored_name(model, source, name))
        for name in names:
            is_parameter = isinstance(tensor, nn.Parameter)
            _set_tensor(model, name, nn.Parameter(target, requires_grad=False) if is_parameter else target)
            source.skip(*(_stored_name(model, source, view_name) for view_name in views[name]))
    for pattern in model._keys_to_ignore_on_load_unexpected or ():
        checkpoint.skip_matching(pattern)
    # The worker's dummy run starts at once, and the model's code might index by values that have not arrived.
    checkpoint.wait()


def _replace_linears(wrapper: ModelWrapper, source: Source, views: dict[str, dict[str, Tensor]]) -> None:
    """Put our linear layer in place of each `nn.Linear` whose weight is stored as one plain matrix."""
    for name, linear in wrapper.replaceable_linears():
        (view_name, view), *other_views = views[f"{name}.weight"].items()
        if not other_views and view.stride() == linear.weight.stride() and view_name.endswith(".weight"):
            module_name = _stored_name(wrapper.model, source, view_name).removesuffix(".weight")
            outputs = {module_name: linear.out_features}
            layer = load_linear(source, linear.in_features, outputs, bias=linear.bias is not None)
            wrapper.model.set_submodule(name, LinearModule(layer, linear))


def _group_tied_tensors(
    model: Any, source: Source, views: dict[str, dict[str, Tensor]]
) -> dict[Tensor, list[str]]:
    """Return each tensor's names. Tied tensors are untied if their stored values differ."""
    names_by_tensor: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if earlier := names_by_tensor[tensor]:
            first, second = (_stored_name(model, source, min(views[each])) for each in (earlier[0], name))
            if source.checkpoint.differ(first, second):
                tensor = nn.Parameter(tensor.detach(), requires_grad=False)
        names_by_tensor[tensor].append(name)
    return names_by_tensor


def _stored_name(model: Any, source: Source, name: str) -> str:
    """Return a tensor's name in the checkpoint. One saved without its LM head lacks the decoder's prefix."""
    short_name = name.removeprefix(f"{model.base_model_prefix}.")
    return short_name if name not in source and short_name in source else name


def _set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
