"""Build a transformers model without weights, and route its attention calls to a function of ours.

Each token enters the model as a sequence of length one. Only attention and the recurrent operations can
then pass information between tokens, so the tokens of many requests can share a batch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AttentionInterface,
    AttentionMaskInterface,
    PreTrainedModel,
)
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from paceline.config import EngineConfig
from paceline.layers.attention.paged import CacheSpec
from paceline.layers.batch import ImageEmbeddings
from paceline.models.transformers_backend.recurrence import intercept_recurrences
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


class AttentionInfo(NamedTuple):
    """What the probe saw of one attention layer."""

    name: str  # of its module
    heads: int
    spec: CacheSpec
    scale: float
    soft_cap: float | None


Attend = Callable[[AttentionCall], Tensor]
current_attend: ContextVar[Attend] = ContextVar("attend")


def _forward_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    size, value_size = key.shape[-1], value.shape[-1]
    padded_value = F.pad(value, (0, max(size - value_size, 0)))
    queries, keys, values = (x.squeeze(2) for x in (query, key, padded_value))
    out = current_attend.get()(AttentionCall(module, queries, keys, values, attention_mask, options))
    return out.view(len(query), 1, -1, size)[..., :value_size].to(value.dtype).contiguous(), None


def _record_mask(batch_size: int, mask_function: Callable[..., Tensor], **options: Any) -> Tensor:
    """Return a placeholder mask that carries the model's masking rule, for the probe to examine."""
    mask: Any = torch.zeros(batch_size, 1, 1, 1, dtype=options.get("dtype"), device=options.get("device"))
    mask.rule = mask_function
    return mask


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _forward_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _record_mask)


@contextmanager
def attending(attend: Attend) -> Iterator[None]:
    """Make `attend` every layer's attention."""
    reset_token = current_attend.set(attend)
    try:
        yield
    finally:
        current_attend.reset(reset_token)


def set_tensor(model: nn.Module, name: str, tensor: Tensor) -> None:
    """Replace a parameter or a buffer."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    is_parameter = isinstance(getattr(owner, attribute), nn.Parameter) and not isinstance(
        tensor, nn.Parameter
    )
    setattr(owner, attribute, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)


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


def is_multimodal(config: ModelConfig) -> bool:
    return config.get_text_config() is not config


def find_model_class(config: ModelConfig, settings: EngineConfig) -> Any:
    """Return the class that generates text from this config, or None if transformers has none."""
    if config.model_type not in CONFIG_MAPPING:  # its config could be read only with trust_remote_code
        reference = config.auto_map["AutoModelForCausalLM"]
        return get_class_from_dynamic_module(reference, settings.model, revision=settings.revision)
    if is_multimodal(config):  # the published class, whose tensors have the checkpoint's names
        published = getattr(transformers, (config.architectures or [""])[0], None)
        return published or MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)
    return MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)


class ModelWrapper:
    """A transformers model whose text decoder and LM head can be run apart. Neither runs a tower."""

    def __init__(self, config: ModelConfig, dtype: torch.dtype, settings: EngineConfig) -> None:
        model_class = find_model_class(config, settings)
        # Only parameters go to the meta device: buffers hold tables that no checkpoint has.
        with register_module_parameter_registration_hook(_move_to_meta), _LargeTensorsOnMeta():
            self.model: Any = model_class._from_config(
                deepcopy(config),
                dtype=dtype,
                attn_implementation=ATTENTION_IMPLEMENTATION,
                experts_implementation="eager",
            ).eval()
        intercept_recurrences(self.model)
        self.dtype = dtype
        self.output_type: Any = dict  # the class that `body` returns, which `logits` imitates
        names = {module: name for name, module in self.model.named_modules()}
        self.head_name: str = names.get(self.model.get_output_embeddings(), "")
        # The model that holds the LM head, and all that it runs before the head.
        self._language_model = self.model.get_submodule(self.head_name.rpartition(".")[0])
        if not isinstance(self._language_model, PreTrainedModel):
            self._language_model = self.model
        base_model = self._language_model.base_model
        self.body = self.decoder = getattr(base_model, "decoder", base_model)
        self._text_prefixes: tuple[str, ...] = ("",)
        if is_multimodal(config):  # the decoder is the innermost model that holds the token embedding
            embedding = self.model.get_input_embeddings()
            models = [module for module in names if isinstance(module, PreTrainedModel)]
            self.decoder = [model for model in models if embedding in model.modules()][-1]
            self._text_prefixes = f"{names[self.decoder]}.", f"{self.head_name}."

    def is_text(self, name: str) -> bool:
        """Return whether a module or a tensor is needed for text, and so is not part of a tower."""
        return f"{name}.".startswith(self._text_prefixes)

    def replaceable_linears(self) -> Iterator[tuple[str, nn.Linear]]:
        """Yield every `nn.Linear` but a tied LM head and the routers, which stay unquantised."""
        embedding = self.model.get_input_embeddings().weight
        for name, module in self.model.named_modules():
            is_own_matrix = type(module) is nn.Linear and module.weight is not embedding
            if is_own_matrix and self.is_text(name) and ROUTER_NAMES.isdisjoint(name.split(".")):
                yield name, module

    def hidden_states(
        self, ids: Tensor, positions: Tensor, attend: Attend, images: ImageEmbeddings | None = None
    ) -> Tensor:
        """Run the decoder, with `attend` as the attention of every layer that still calls for it."""
        ids = ids.long()[:, None]
        inputs = {"input_ids": ids}
        if images:
            inputs = {
                "inputs_embeds": images.merge_into(self.model.get_input_embeddings()(ids)[:, 0])[:, None]
            }
        with attending(attend):
            output = self.decoder(
                **inputs,
                position_ids=positions.long()[:, None],
                attention_mask=torch.ones_like(ids),
                use_cache=False,
            )
        return output.last_hidden_state[:, 0]

    def logits(self, hidden: Tensor) -> Tensor:
        """Run the model with its body stubbed out, because many models scale or cap their logits."""
        hidden = hidden[:, None]
        self.body.forward = lambda *args, **options: self.output_type(last_hidden_state=hidden)
        try:
            return self._language_model(inputs_embeds=hidden, use_cache=False).logits[:, 0].contiguous()
        finally:
            del self.body.forward
