"""A transformers model with no weights yet, which hands us its attention.

Each token enters as a sequence of its own, so nothing but attention can carry one token to another.
"""

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from paceline.config import EngineConfig
from paceline.weights.model_config import ModelConfig

IMPLEMENTATION = "paceline"
ROUTERS = {"gate", "router"}


class AttentionCall(NamedTuple):
    module: nn.Module
    queries: Tensor  # [tokens, heads, head size]
    keys: Tensor
    values: Tensor  # padded to the size of the keys
    mask: Any  # if it is still the one that `_mask` made, it has a `rule`
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]
_attend: ContextVar[Attend] = ContextVar("attend")


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    size, value_size = key.shape[-1], value.shape[-1]
    heads = (x.squeeze(2) for x in (query, key, F.pad(value, (0, max(size - value_size, 0)))))
    out = _attend.get()(AttentionCall(module, next(heads), next(heads), next(heads), attention_mask, options))
    return out.view(len(query), 1, -1, size)[..., :value_size].to(value.dtype).contiguous(), None


def _mask(batch_size: int, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    mask: Any = torch.zeros(batch_size, 1, 1, 1, dtype=options.get("dtype"), device=options.get("device"))
    mask.rule = mask_function
    return mask


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


class ForeignLinear(nn.Module):
    """One of our linear layers in the place of PyTorch's."""

    def __init__(self, product: Callable[[Tensor], Tensor], replaced: nn.Linear) -> None:
        super().__init__()
        self.product, self.weight = product, replaced.weight.detach().to("meta")  # models ask for its type

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


class _NothingLarge(TorchFunctionMode):
    """A stack of experts might not fit in memory even for the moment before it is registered."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            shell = func(*args, **(kwargs or {}) | {"device": "meta"})
            if shell.numel() > 1 << 24:
                return shell
        return func(*args, **kwargs or {})


def _without_storage(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


class Bridge:
    def __init__(self, config: ModelConfig, dtype: torch.dtype, settings: EngineConfig) -> None:
        if config.model_type in CONFIG_MAPPING:
            kind = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        else:  # reading such a config already took trust_remote_code
            reference = config.auto_map["AutoModelForCausalLM"]
            kind = get_class_from_dynamic_module(reference, settings.model, revision=settings.revision)
        # Only parameters go to the meta device: buffers hold tables that no checkpoint has.
        with register_module_parameter_registration_hook(_without_storage), _NothingLarge():
            self.model: Any = kind._from_config(
                deepcopy(config),
                dtype=dtype,
                attn_implementation=IMPLEMENTATION,
                experts_implementation="eager",
            ).eval()
        self.dtype, self.output_type = dtype, dict
        self._decoder = getattr(self.model.base_model, "decoder", self.model.base_model)

    def linears(self) -> Iterator[tuple[str, nn.Linear]]:
        """The layers that ours may replace. The head may be tied, and a router is never quantised."""
        head = self.model.get_output_embeddings()
        for name, module in list(self.model.named_modules()):
            if type(module) is nn.Linear and module is not head and ROUTERS.isdisjoint(name.split(".")):
                yield name, module

    def states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        ids, token = ids.long()[:, None], _attend.set(attend)
        try:
            output = self._decoder(
                input_ids=ids,
                position_ids=positions.long()[:, None],
                attention_mask=torch.ones_like(ids),
                use_cache=False,
            )
        finally:
            _attend.reset(token)
        self.output_type = type(output)
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the whole model but its decoder, since many scale or cap what their head gives."""
        hidden = hidden[:, None]
        self._decoder.forward = lambda *args, **options: self.output_type(last_hidden_state=hidden)
        try:
            return self.model(inputs_embeds=hidden, use_cache=False).logits[:, 0].contiguous()
        finally:
            del self._decoder.forward
