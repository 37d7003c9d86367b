"""Probe a transformers model before its weights download: learn its attention and our swaps, or refuse it.

A few tokens pass through the whole model on the CPU, once as transformers would run it and once as we would,
with our operations swapped in. Its weights are noise that takes no memory. If anything but attention and the
recurrences that we know passes information between tokens, or a swap computes something else than its module
did, the two results differ.
"""

import logging
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.config import ConfigError, EngineConfig
from paceline.layers.attention.paged import CacheSpec
from paceline.models.transformers_backend.loading import checkpoint_views, is_plain_matrix
from paceline.models.transformers_backend.noise import (
    CheapGemms,
    ReferenceLayers,
    fill_with_noise,
    one_sequence,
)
from paceline.models.transformers_backend.recognition import Recognizer, mix_heads, tracing
from paceline.models.transformers_backend.recurrence import (
    Recurrence,
    RecurrentCall,
    has_unknown_scan,
    recurring,
    run_as_one_sequence,
)
from paceline.models.transformers_backend.swaps import ExpertsSwap, Swap, install
from paceline.models.transformers_backend.wrapper import (
    ATTENTION_IMPLEMENTATION,
    AttentionCall,
    AttentionInfo,
    ModelWrapper,
    attending,
    find_model_class,
    set_tensor,
)
from paceline.weights.model_config import ModelConfig, context_lengths
from paceline_kernels.attention.paged import paged_attention_reference

log = logging.getLogger("paceline")

PROBE_TOKENS = 8
TOLERANCE = 1e-4
# The options of an attention call that we implement, that the mask repeats, or that change nothing.
KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "dropout", "position_ids"}
KNOWN_OPTIONS |= {"cache_position", "use_cache", "output_attentions", "output_router_logits"}
KNOWN_OPTIONS |= {"output_hidden_states", "return_dict"}


class ProbeResult(NamedTuple):
    layers: list[AttentionInfo]
    recurrences: list[Recurrence]  # in the order in which the model calls them
    output_type: Any  # the class that the model's body returns
    swaps: list[Swap]


def probe_model(config: ModelConfig, settings: EngineConfig) -> ProbeResult:
    """Describe the model's attention layers, or raise a ConfigError that gives only the reason."""
    try:
        _check_config(config, settings)
        with torch.random.fork_rng([]), torch.inference_mode():
            torch.default_generator.manual_seed(0)
            wrapper = ModelWrapper(config, torch.float32, settings)
            _check_model(wrapper, config)
            with CheapGemms(), recurring(run_as_one_sequence):
                return _Probe(wrapper, settings).run()
    except ConfigError:
        raise
    except Exception as error:  # the model's code may raise anything
        raise ConfigError(f"its code fails around our attention, with {error!r:.200}") from error


def _check_config(config: ModelConfig, settings: EngineConfig) -> None:
    if config.is_encoder_decoder:
        raise ConfigError("it has an encoder")
    if not find_model_class(config, settings):
        raise ConfigError("it does not generate text")
    if settings.batch_invariant:
        raise ConfigError("transformers' code is not batch_invariant")
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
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


def _check_model(wrapper: ModelWrapper, config: ModelConfig) -> None:
    name = type(wrapper.model).__name__
    if name not in (config.architectures or [name]):
        raise ConfigError(f"transformers generates with {name} for {config.model_type}")
    if has_unknown_scan(wrapper.decoder):  # spares the slow comparison
        raise ConfigError("it keeps a state that our kernels lack")
    if getattr(config.get_text_config(), "max_position_embeddings", 0) < PROBE_TOKENS:
        raise ConfigError("its config gives no max_position_embeddings")


class _Probe:
    def __init__(self, wrapper: ModelWrapper, settings: EngineConfig) -> None:
        self._wrapper, self._model = wrapper, wrapper.model
        self._text = wrapper.model.config.get_text_config()
        views = checkpoint_views(self._model)
        for name in views:
            if wrapper.is_text(name) and not views[name]:
                raise ConfigError(f"its tensor {name} is not stored in a form that can be streamed")
        self._linears = {
            name: linear
            for name, linear in wrapper.replaceable_linears()
            if is_plain_matrix(views[f"{name}.weight"])
        }
        self._tensors = fill_with_noise(self._model)
        # A multimodal model would look for an image wherever it saw one of its special tokens.
        special_ids = [value for key, value in vars(self._model.config).items() if "token_i" in key]
        drawn = torch.randint(self._text.vocab_size, (8 * PROBE_TOKENS,)).tolist()
        self._ids = torch.tensor([token for token in drawn if token not in special_ids][:PROBE_TOKENS])
        longest = context_lengths(self._text)[0]
        self._context = min(settings.max_model_len or longest, longest)
        self._attentions: list[AttentionInfo] = []
        self._recurrences: list[Recurrence] = []

    def run(self) -> ProbeResult:
        expected = self._eager_logits()
        recognizer = self._recognize()
        if not self._attentions:
            raise ConfigError("it does not use transformers' attention interface")
        plain = recognizer.plain_swaps()
        if getattr(self._model.config, "quantization_config", None):
            self._check_quantized_experts(plain)
        # A module may do more than return a result, such as keep its keys for a later layer.
        with suppress(Exception):
            if self._matches(fused := recognizer.fused_swaps(), expected):
                return ProbeResult(self._attentions, self._recurrences, self._wrapper.output_type, fused)
        if not self._matches(plain, expected):
            raise ConfigError(
                "it keeps a state that our kernels lack, or marks positions in a way of its own"
            )
        log.warning("the model's results change with our fused layers, so it runs without them, more slowly")
        return ProbeResult(self._attentions, self._recurrences, self._wrapper.output_type, plain)

    def _eager_logits(self) -> Tensor:
        def note_output_type(module: nn.Module, args: Any, output: Any) -> None:
            self._wrapper.output_type = type(output)

        self._model.config._attn_implementation = "eager"
        with self._wrapper.body.register_forward_hook(note_output_type), recurring(_run_in_short_chunks):
            logits = self._model(input_ids=self._ids[None], use_cache=False).logits[0]
        self._model.config._attn_implementation = ATTENTION_IMPLEMENTATION
        return logits

    def _recognize(self) -> Recognizer:
        """Trace the decoder, note its attention layers, and find what its modules compute."""
        names = {module: name for name, module in self._model.named_modules()}
        positions = torch.linspace(0, self._context - 1, PROBE_TOKENS).long()

        def describe(call: AttentionCall) -> Tensor:
            context = self._text.max_position_embeddings
            self._attentions.append(_describe_attention(call, names[call.module], context))
            return mix_heads(call)

        def note_recurrence(call: RecurrentCall) -> Any:
            self._recurrences.append(call.kind.of(call.arguments, torch.float32))
            return run_as_one_sequence(call)

        with tracing(self._model) as trace, recurring(note_recurrence):
            self._wrapper.hidden_states(self._ids, positions, describe)
        layers = ReferenceLayers(self._model, self._tensors, self._attentions, positions)
        with attending(mix_heads):
            return Recognizer(
                self._model, trace, layers, self._linears, {each.name for each in self._attentions}
            )

    def _check_quantized_experts(self, swaps: list[Swap]) -> None:
        experts = [swap for swap in swaps if isinstance(swap, ExpertsSwap)]
        readable = {name for swap in experts if not (swap.interleaved or swap.biases) for name in swap.stacks}
        for name, tensor in self._tensors.items():
            if tensor.ndim > 2 and self._wrapper.is_text(name) and name not in readable:
                raise ConfigError(
                    "its experts are quantised, and are not gated MLPs that our kernels can run"
                )

    def _matches(self, swaps: list[Swap], expected: Tensor) -> bool:
        """Run the model as the engine would, and return whether it gives the expected logits."""
        tokens, attentions = one_sequence(PROBE_TOKENS), iter(self._attentions)

        def attend(call: AttentionCall) -> Tensor:
            layer = next(attentions)
            return paged_attention_reference(
                call.queries,
                torch.stack([call.keys, call.values]).transpose(1, 2)[None],
                tokens,
                layer.scale,
                window=layer.spec.window,
                soft_cap=layer.soft_cap,
                sinks=call.options.get("s_aux"),
            )

        layers = ReferenceLayers(self._model, self._tensors, self._attentions, tokens.positions)
        with ExitStack() as undo:
            for module in install(self._model, swaps, layers):
                undo.callback(delattr, module, "forward")
            for name in layers.used:  # once loaded, only our layers will hold these
                set_tensor(self._model, name, self._tensors[name].to("meta"))
                undo.callback(set_tensor, self._model, name, self._tensors[name])
            states = self._wrapper.hidden_states(self._ids, tokens.positions, attend)
            actual = self._wrapper.logits(states)
        if (states.shape[1:], actual.shape[1:]) != ((self._text.hidden_size,), (self._text.vocab_size,)):
            raise ConfigError("its head does not take hidden_size numbers to vocab_size")
        errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
        # The median, since rounding may send a token to another expert.
        return bool(errors.median() < TOLERANCE)


def _run_in_short_chunks(call: RecurrentCall) -> Any:
    """Run transformers' own function. It pads to a whole chunk, which takes gigabytes at Mamba-2's 256."""
    return call.original(chunk_size=PROBE_TOKENS) if "chunk_size" in call.arguments else call.original()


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
