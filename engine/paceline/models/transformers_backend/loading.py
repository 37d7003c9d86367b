"""Fill a transformers model from our checkpoint, whose tensors it may rename, transpose or stack."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion

from paceline.layers.linear import load_linear
from paceline.models.transformers_backend.wrapper import Bridge, ForeignLinear
from paceline.weights.source import Source


class _KeepViews(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **kwargs or {})


def stored_parts(model: Any) -> dict[str, dict[str, Tensor]]:
    """For each of the model's tensors, the views of it that a checkpoint stores, by their names there.

    transformers is asked how it would save them. One that it would have to copy has no parts.
    """
    tensors = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.state_dict().items()}
    owners = {tensor.untyped_storage(): name for name, tensor in tensors.items()}
    parts: dict[str, dict[str, Tensor]] = {name: {} for name in tensors}
    with _KeepViews():
        saved = revert_weight_conversion(model, dict(tensors))
    for name, view in saved.items():
        if owner := owners.get(view.untyped_storage()):
            parts[owner][name] = view
    return parts


def load_weights(bridge: Bridge, source: Source) -> None:
    model, checkpoint, parts = bridge.model, source.checkpoint, stored_parts(bridge.model)

    def found(name: str) -> str:
        """A checkpoint saved without its head lacks the decoder's prefix."""
        short = name.removeprefix(f"{model.base_model_prefix}.")
        return short if name not in checkpoint and short in checkpoint else name

    for name, linear in bridge.linears():
        (stored, view), *others = parts[f"{name}.weight"].items()
        if not others and view.stride() == linear.weight.stride() and stored.endswith(".weight"):
            outputs = {found(stored).removesuffix(".weight"): linear.out_features}
            product = load_linear(source, linear.in_features, outputs, linear.bias is not None)
            model.set_submodule(name, ForeignLinear(product, linear))

    aliases: dict[Tensor, list[str]] = defaultdict(list)  # tied tensors have several names
    for name, tensor in model.state_dict(keep_vars=True).items():
        if aliases[tensor] and checkpoint.differ(*(found(min(parts[n])) for n in (aliases[tensor][0], name))):
            tensor = nn.Parameter(tensor.detach(), False)  # what is stored outranks the config
        aliases[tensor].append(name)
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if not buffer.is_meta:  # the trial showed that such a one is never read
            _replace(model, name, buffer.to(source.device))
    for tensor, names in aliases.items():
        target = torch.empty(tensor.shape, dtype=tensor.dtype, device=source.device)
        layouts = [parts[name] for name in names] + [{name: target} for name in names]
        present = [layout for layout in layouts if found(next(iter(layout))) in checkpoint]
        for stored, view in (present or layouts)[0].items():
            source.fill(target.as_strided(view.shape, view.stride(), view.storage_offset()), found(stored))
        for name in names:
            _replace(model, name, nn.Parameter(target, False) if isinstance(tensor, nn.Parameter) else target)
            for stored in parts[name]:
                checkpoint.skip(found(stored))
    for pattern in model._keys_to_ignore_on_load_unexpected or ():
        checkpoint.skip_matching(pattern)
    checkpoint.wait()  # the worker rehearses at once, and this code might index by what has not arrived


def _replace(model: nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)
