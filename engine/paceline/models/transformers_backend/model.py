"""Any other decoder, run by transformers' own code around our paged attention."""

import torch
from torch import Tensor

from paceline.layers.attention.paged import Attention
from paceline.layers.batch import Batch
from paceline.layers.rope import unrotated_table
from paceline.models.transformers_backend.loading import load_weights
from paceline.models.transformers_backend.probe import Findings
from paceline.models.transformers_backend.wrapper import AttentionCall, Bridge
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source


class Fallback:
    capturable = False  # transformers' code may wait for the device

    def __init__(self, findings: Findings, config: ModelConfig, source: Source, context: int) -> None:
        self._bridge = Bridge(config, source.dtype, source.config)
        self._bridge.output_type = findings.output_type
        load_weights(self._bridge, source)
        # The model rotates its queries and keys itself.
        table = unrotated_table(findings.layers[0].spec.head_size, context, source.device)
        self.attentions: list[Attention] = []
        for name, heads, spec, scale, soft_cap in findings.layers:
            self.attentions.append(Attention(heads, spec, table, scale, soft_cap=soft_cap))
            self.attentions[-1].load_scales(source / name)

    def forward(self, batch: Batch) -> Tensor:
        layers = iter(self.attentions)

        def attend(call: AttentionCall) -> Tensor:
            layer = next(layers)
            layer.sinks = call.options.get("s_aux")
            qkv = torch.cat([call.queries, call.keys, call.values], dim=1)
            return layer(qkv.flatten(1).to(self._bridge.dtype), batch)

        return batch.keep_wanted(self._bridge.states(batch.ids, batch.positions, attend))

    def logits(self, hidden: Tensor) -> Tensor:
        return self._bridge.logits(hidden)
