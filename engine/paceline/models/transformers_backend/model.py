"""The `Model` of the transformers back end."""

import logging
import traceback
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.rope import identity_rope_table
from paceline.models.transformers_backend.images import load_image_encoder
from paceline.models.transformers_backend.loading import load_weights
from paceline.models.transformers_backend.probe import ProbeResult
from paceline.models.transformers_backend.recurrence import RecurrentCall, recurring, run_as_one_sequence
from paceline.models.transformers_backend.swaps import AttentionOptions, Rotary
from paceline.models.transformers_backend.wrapper import AttentionCall, ModelWrapper
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source

log = logging.getLogger("paceline")


class TransformersModel:
    """Runs transformers' code for a decoder, with our operations swapped in and our paged KV cache."""

    def __init__(
        self, probe: ProbeResult, config: ModelConfig, source: Source, context: int, *, with_images: bool
    ) -> None:
        self._wrapper = wrapper = ModelWrapper(config, source.dtype, source.config)
        wrapper.output_type = probe.output_type

        @cache
        def rope_table(rotary: Rotary | None, head_size: int) -> Tensor:
            if not rotary:  # the model rotates its queries and keys itself, if at all
                return identity_rope_table(head_size, context, source.device)
            return rotary.table(wrapper.model, torch.arange(context, device=source.device), head_size)

        # Each layer gets its table once the swaps show who rotates.
        self.attentions = [
            Attention(layer.heads, layer.spec, torch.empty(0), layer.scale, soft_cap=layer.soft_cap)
            for layer in probe.layers
        ]
        by_name = {
            layer.name: attention for layer, attention in zip(probe.layers, self.attentions, strict=True)
        }
        self._unfused = list(self.attentions)  # those that transformers' code calls, in its order
        self.recurrent_layers = [replace(layer, dtype=source.dtype) for layer in probe.recurrences]
        self._batch: Batch | None = None

        def fused_attention(module: str, options: AttentionOptions) -> Callable[[Tensor], Tensor]:
            attention = by_name[module]
            attention.cos_sin = rope_table(options.rotary, attention.spec.head_size)
            if options.rotary:
                attention.rotary_dim, attention.interleaved = options.rotary.kernel_options(
                    attention.spec.head_size
                )
            attention.query_norm, attention.key_norm = options.query_norm, options.key_norm
            attention.sinks = options.sinks
            self._unfused.remove(attention)
            return lambda qkv: self._attend(attention, qkv)

        layers = load_weights(wrapper, source, probe.swaps, fused_attention)
        for attention in self._unfused:
            attention.cos_sin = rope_table(None, attention.spec.head_size)
        for layer, attention in zip(probe.layers, self.attentions, strict=True):
            attention.load_scales(layers.source_of(layer.name))
        if with_images and (encoder := load_image_encoder(wrapper, layers, source, context)):
            self.media_encoder = encoder
        on_gpu = source.device.type == "cuda"
        self.capturable = on_gpu and not source.config.enforce_eager and self._never_waits(source.device)

    def forward(self, batch: Batch) -> Tensor:
        self._batch = batch
        try:
            return batch.keep_wanted(self._hidden_states(batch.ids, batch.positions))
        finally:
            self._batch = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self._wrapper.logits(hidden)

    def _hidden_states(self, ids: Tensor, positions: Tensor) -> Tensor:
        attentions, recurrent_layers = iter(self._unfused), iter(self.recurrent_layers)

        def attend(call: AttentionCall) -> Tensor:
            attention = next(attentions)
            attention.sinks = call.options.get("s_aux")
            qkv = torch.cat([call.queries, call.keys, call.values], dim=1)
            return self._attend(attention, qkv.flatten(1).to(self._wrapper.dtype))

        def recur(call: RecurrentCall) -> Any:
            if not (self._batch and self._batch.recurrent):  # in `_never_waits`
                return run_as_one_sequence(call, self._wrapper.dtype)
            return next(recurrent_layers)(call.arguments, self._batch.recurrent)

        with recurring(recur):
            return self._wrapper.hidden_states(
                ids, positions, attend, self._batch.images if self._batch else None
            )

    def _attend(self, attention: Attention, qkv: Tensor) -> Tensor:
        if self._batch is None:  # in `_never_waits`, which runs before there is a KV cache
            return qkv[:, : attention.heads * attention.spec.head_size].contiguous()
        return attention(qkv, self._batch)

    @torch.inference_mode()
    def _never_waits(self, device: torch.device) -> bool:
        """Return whether the model runs without the host waiting for the GPU, as a CUDA graph requires."""
        zeros = torch.zeros(2, dtype=torch.int32, device=device)
        self.logits(self._hidden_states(zeros, zeros))  # a first call may fill caches
        previous_mode = torch.cuda.get_sync_debug_mode()
        try:
            with warnings.catch_warnings(action="ignore"):  # PyTorch calls this mode a prototype
                torch.cuda.set_sync_debug_mode("error")
            self.logits(self._hidden_states(zeros, zeros))
        except RuntimeError as error:
            where = traceback.extract_tb(error.__traceback__)[-1]
            log.warning(
                "the model runs without CUDA graphs, which is slow: it waits for the GPU in %s, line %s",
                where.filename,
                where.lineno,
            )
            return False
        finally:
            torch.cuda.set_sync_debug_mode(previous_mode)
        return True
