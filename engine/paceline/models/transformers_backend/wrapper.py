"""Build a transformers model without weights, and route its attention calls to a function of ours.

Each token enters the model as a sequence of length one. Only attention can then pass information between
tokens, so the tokens of many requests can share a batch.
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

ATTENTION_IMPLEMENTATION = "paceline"
ROUTER_NAMES = {"gate", "router"}


class AttentionCall(NamedTuple):
    """The arguments of one call to transformers' attention interface."""

    module: nn.Module
    queries: Tensor  # [tokens, heads, head size]
    keys: Tensor
    values: Tensor  # padded to the size of the keys
    mask: Any  # it has a `rule` if it is the one that `_record_mask` made, unchanged by the model
    options: dict[str, Any]


Attend = Callable[[AttentionCall], Tensor]
_current_attend: ContextVar[Attend] = ContextVar("attend")


def _forward_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    size, value_size = key.shape[-1], value.shape[-1]
    padded_value = F.pad(value, (0, max(size - value_size, 0)))
    queries, keys, values = (x.squeeze(2) for x in (query, key, padded_value))
    out = _current_attend.get()(AttentionCall(module, queries, keys, values, attention_mask, options))
    return out.view(len(query), 1, -1, size)[..., :value_size].to(value.dtype).contiguous(), None


def _record_mask(batch_size: int, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    """Return a placeholder mask that carries the model's masking rule, for the probe to examine."""
    mask: Any = torch.zeros(batch_size, 1, 1, 1, dtype=options.get("dtype"), device=options.get("device"))
    mask.rule = mask_function
    return mask


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _forward_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _record_mask)


class LinearModule(nn.Module):
    """Wraps one of our linear layers, so that it can replace an `nn.Linear`."""

    def __init__(self, layer: Callable[[Tensor], Tensor], replaced: nn.Linear) -> None:
        super().__init__()
        self.layer = layer
        self.weight = replaced.weight.detach().to("meta")  # some models read its dtype

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.reshape(-1, x.shape[-1]).contiguous()).view(*x.shape[:-1], -1)


class _LargeTensorsOnMeta(TorchFunctionMode):
    """Creates large tensors on the meta device.

    A stack of experts might not fit in memory even for the moment before `_move_to_meta` sees it.
    """

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            meta_tensor = func(*args, **(kwargs or {}) | {"device": "meta"})
            if meta_tensor.numel() > 1 << 24:
                return meta_tensor
        return func(*args, **kwargs or {})


def _move_to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)


class ModelWrapper:
    """A transformers causal LM whose decoder and LM head can be run apart."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, settings: EngineConfig) -> None:
        if config.model_type in CONFIG_MAPPING:
            model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        else:  # the checkpoint's own code. Its config could be read only with trust_remote_code
            reference = config.auto_map["AutoModelForCausalLM"]
            model_class = get_class_from_dynamic_module(reference, settings.model, revision=settings.revision)
        # Only parameters go to the meta device: buffers hold tables that no checkpoint has.
        with register_module_parameter_registration_hook(_move_to_meta), _LargeTensorsOnMeta():
            self.model: Any = model_class._from_config(
                deepcopy(config),
                dtype=dtype,
                attn_implementation=ATTENTION_IMPLEMENTATION,
                experts_implementation="eager",
            ).eval()
        self.dtype = dtype
        self.output_type: Any = dict  # the class that the decoder returns, which `logits` imitates
        self._decoder = getattr(self.model.base_model, "decoder", self.model.base_model)

    def replaceable_linears(self) -> Iterator[tuple[str, nn.Linear]]:
        """Yield every `nn.Linear` but the LM head, which may be tied, and routers, which stay unquantised."""
        head = self.model.get_output_embeddings()
        for name, module in list(self.model.named_modules()):
            if type(module) is nn.Linear and module is not head and ROUTER_NAMES.isdisjoint(name.split(".")):
                yield name, module

    def hidden_states(self, ids: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Run the decoder, with `attend` as every layer's attention."""
        ids = ids.long()[:, None]
        reset_token = _current_attend.set(attend)
        try:
            output = self._decoder(
                input_ids=ids,
                position_ids=positions.long()[:, None],
                attention_mask=torch.ones_like(ids),
                use_cache=False,
            )
        finally:
            _current_attend.reset(reset_token)
        self.output_type = type(output)
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the whole model with its decoder stubbed out, because many models scale or cap their logits."""
        hidden = hidden[:, None]
        self._decoder.forward = lambda *args, **options: self.output_type(last_hidden_state=hidden)
        try:
            return self.model(inputs_embeds=hidden, use_cache=False).logits[:, 0].contiguous()
        finally:
            del self._decoder.forward
