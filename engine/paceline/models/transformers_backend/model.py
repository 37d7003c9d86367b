"""The `Model` of the transformers back end."""

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.rope import identity_rope_table
from paceline.models.transformers_backend.loading import load_weights
from paceline.models.transformers_backend.probe import ProbeResult
from paceline.models.transformers_backend.wrapper import AttentionCall, ModelWrapper
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class TransformersModel:
    """Runs transformers' code for a decoder, and answers its attention calls from our paged KV cache."""

    capturable = False  # transformers' code may wait for the device, which a CUDA graph cannot

    def __init__(self, probe: ProbeResult, config: ModelConfig, source: Source, context: int) -> None:
        self._wrapper = ModelWrapper(config, source.dtype, source.config)
        self._wrapper.output_type = probe.output_type
        load_weights(self._wrapper, source)
        # The model rotates its queries and keys itself.
        head_sizes = {layer.spec.head_size for layer in probe.layers}
        tables = {size: identity_rope_table(size, context, source.device) for size in head_sizes}
        self.attentions: list[Attention] = []
        for layer in probe.layers:
            table = tables[layer.spec.head_size]
            attention = Attention(layer.heads, layer.spec, table, layer.scale, soft_cap=layer.soft_cap)
            attention.load_scales(source / layer.name)
            self.attentions.append(attention)

    def forward(self, batch: Batch) -> Tensor:
        attentions = iter(self.attentions)  # the model calls them in the order that the probe saw

        def attend(call: AttentionCall) -> Tensor:
            attention = next(attentions)
            attention.sinks = call.options.get("s_aux")
            qkv = torch.cat([call.queries, call.keys, call.values], dim=1)
            return attention(qkv.flatten(1).to(self._wrapper.dtype), batch)

        return batch.keep_wanted(self._wrapper.hidden_states(batch.ids, batch.positions, attend))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._wrapper.logits(hidden)
