"""Probe a transformers model before its weights download: learn its attention, or refuse it.

A few tokens pass through the whole model on the CPU, once as transformers would run it and once as we would.
Its weights are noise that takes no memory. If anything but attention passes information between tokens, the
two results differ.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

from paceline.config import ConfigError, EngineConfig
from paceline.layers.attention.paged import CacheSpec
from paceline.models.transformers_backend.loading import checkpoint_views
from paceline.models.transformers_backend.wrapper import (
    ATTENTION_IMPLEMENTATION,
    AttentionCall,
    LinearModule,
    ModelWrapper,
)
from paceline.weights.model_config import ModelConfig
from paceline_kernels.attention.paged import paged_attention_reference
from paceline_kernels.attention.rope import PagedTokens

PROBE_TOKENS = 8
TOLERANCE = 1e-4
FOLDED_INPUTS = 64
# The options of an attention call that we implement, that the mask repeats, or that change nothing.
KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "dropout", "position_ids"}
KNOWN_OPTIONS |= {"cache_position", "use_cache", "output_attentions", "output_router_logits"}


class AttentionInfo(NamedTuple):
    """What the probe saw of one attention layer."""

    name: str  # of its module
    heads: int
    spec: CacheSpec
    scale: float
    soft_cap: float | None


class ProbeResult(NamedTuple):
    layers: list[AttentionInfo]
    output_type: Any  # the class that the decoder returns


def probe_model(config: ModelConfig, settings: EngineConfig) -> ProbeResult:
    """Describe the model's attention layers, or raise a ConfigError that gives only the reason."""
    _check_config(config, settings)
    try:
        with torch.random.fork_rng([]), torch.inference_mode():
            torch.default_generator.manual_seed(0)
            wrapper = ModelWrapper(config, torch.float32, settings)
            _check_model(wrapper.model, config)
            return _compare_with_eager(wrapper, config)
    except ConfigError:
        raise
    except Exception as error:  # the model's code may raise anything
        raise ConfigError(f"its code fails around our attention, with {error!r:.200}") from error


def _check_config(config: ModelConfig, settings: EngineConfig) -> None:
    if config.is_encoder_decoder or config.get_text_config() is not config:
        raise ConfigError("it has an encoder, or takes more than text")
    if config.model_type in CONFIG_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError("it does not generate text")
    if settings.batch_invariant:
        raise ConfigError("transformers' code is not batch_invariant")
    rope = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in rope.values() if isinstance(value, dict)]
    for parameters in (rope, *by_layer_type):
        original_length = parameters.get("original_max_position_embeddings", 0)
        if (
            parameters.get("rope_type") == "longrope"
            and (settings.max_model_len or torch.inf) > original_length
        ):
            raise ConfigError(
                f"its LongRoPE would depend on the batch, unless max_model_len is {original_length} or less"
            )


def _check_model(model: Any, config: ModelConfig) -> None:
    if type(model).__name__ not in (config.architectures or [type(model).__name__]):
        raise ConfigError(f"transformers generates with {type(model).__name__} for {config.model_type}")
    if any(isinstance(module, nn.Conv1d) for module in model.modules()):  # no need for the slow comparison
        raise ConfigError("it keeps state outside attention, for a convolution over tokens")
    if getattr(config, "max_position_embeddings", 0) < PROBE_TOKENS:
        raise ConfigError("its config gives no max_position_embeddings")
    for name, views in checkpoint_views(model).items():
        if not views:
            raise ConfigError(f"its tensor {name} is not stored in a form that can be streamed")
    if getattr(config, "quantization_config", None) and any(p.ndim > 2 for p in model.parameters()):
        raise ConfigError("its experts are quantised")


class _CheapGemms(TorchFunctionMode):
    """Sums a linear layer's input down to a few columns, so that probing a large model is quick."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and args[0].shape[-1] > FOLDED_INPUTS:
            x, weight, *rest = args
            folded = F.pad(x, (0, -x.shape[-1] % FOLDED_INPUTS)).unflatten(-1, (-1, FOLDED_INPUTS)).sum(-2)
            args = folded, weight[:, :FOLDED_INPUTS], *rest
        return func(*args, **kwargs or {})


def _noise(shape: torch.Size) -> Tensor:
    """Return random weights that take almost no memory: each row is the row before it, shifted by one."""
    values = torch.randn(sum(shape) + 1)
    values = values * max(shape[-1], 1) ** -0.5 if len(shape) > 1 else values * 0.1 + 0.5
    return values.as_strided(shape, [1] * len(shape))


def _compare_with_eager(wrapper: ModelWrapper, config: ModelConfig) -> ProbeResult:
    model, layers = wrapper.model, list[AttentionInfo]()
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(_noise(parameter.shape), requires_grad=False))
    names = {module: name for name, module in model.named_modules()}
    ids, positions = torch.randint(config.vocab_size, (PROBE_TOKENS,)), torch.arange(PROBE_TOKENS)
    tokens = PagedTokens(torch.zeros_like(positions), positions, torch.zeros(1, 1, dtype=torch.long))

    def attend(call: AttentionCall) -> Tensor:
        layers.append(layer := _describe_attention(call, names[call.module], config.max_position_embeddings))
        cache = torch.stack([call.keys, call.values]).transpose(1, 2)[None]
        return paged_attention_reference(
            call.queries,
            cache,
            tokens,
            layer.scale,
            window=layer.spec.window,
            soft_cap=layer.soft_cap,
            sinks=call.options.get("s_aux"),
        )

    with _CheapGemms():
        model.config._attn_implementation = "eager"
        expected = model(input_ids=ids[None], use_cache=False).logits[0]
        model.config._attn_implementation = ATTENTION_IMPLEMENTATION
        for name, linear in wrapper.replaceable_linears():
            model.set_submodule(name, LinearModule(partial(nn.Linear.forward, linear), linear))
        states = wrapper.hidden_states(ids, positions, attend)
        actual = wrapper.logits(states)

    if not layers:
        raise ConfigError("it does not use transformers' attention interface")
    if (states.shape[1:], actual.shape[1:]) != ((config.hidden_size,), (config.vocab_size,)):
        raise ConfigError("its head does not take hidden_size numbers to vocab_size")
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    if not errors.median() < TOLERANCE:  # the median, since rounding may send one token to another expert
        raise ConfigError("it keeps state outside attention, or marks positions in a way of its own")
    return ProbeResult(layers, wrapper.output_type)


def _describe_attention(call: AttentionCall, name: str, context: int) -> AttentionInfo:
    options, (_, kv_heads, size) = call.options, call.keys.shape
    for option, value in options.items():
        if option not in KNOWN_OPTIONS and value is not None:
            raise ConfigError(f"its attention takes {option}")
    if call.values.shape != call.keys.shape or size % 2:
        raise ConfigError("its values are larger than its keys, or its heads have an odd size")
    spec = CacheSpec(kv_heads, size, _sliding_window(call.mask, context))
    return AttentionInfo(
        name, call.queries.shape[1], spec, options.get("scaling") or size**-0.5, options.get("softcap")
    )


def _sliding_window(mask: Any, context: int) -> int | None:
    """Return the mask's sliding window, or None for plain causal attention. Refuse any other mask.

    The mask's rule is evaluated for a few queries, from the first position to the last.
    """
    if not hasattr(mask, "rule") or mask.any():
        raise ConfigError("it makes its own attention mask or bias")
    queries, keys = torch.tensor([[0], [context // 3], [context - 2], [context - 1]]), torch.arange(context)
    zero = torch.tensor(0)
    seen = mask.rule(zero, zero, queries, keys[None]).expand(len(queries), context)
    window = int(seen[-1].sum())
    if not torch.equal(seen, (keys <= queries) & (keys > queries - window)):
        raise ConfigError("its attention is bidirectional or chunked")
    return window if window < context else None
