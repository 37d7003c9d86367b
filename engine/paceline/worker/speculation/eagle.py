"""Draft with an EAGLE-3 head. Every step fills its cache, since the hidden states do not last."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.batch import Batch
from paceline.models.eagle3 import Eagle3
from paceline.models.llama import Llama
from paceline.step import SchedulerOutput
from paceline.weights.model_config import ModelConfig, read_fields
from paceline.worker.speculation.decoder import Decoder, open_source
from paceline.worker.speculation.drafter import Target
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.slots import COMPUTED


@dataclass(frozen=True, eq=False)
class Tap:
    """Stands in for a block, and keeps a copy of its input."""

    block: Any
    copy: Tensor

    def __call__(self, x: Tensor, batch: Batch, last: bool) -> Tensor:
        self.copy[: len(x)] = x
        return self.block(x, batch, last)


class Eagle(Decoder):
    def __init__(self, target: Target, config: EngineConfig) -> None:
        model: Any = target.model
        if not isinstance(model, Llama):
            raise ConfigError(f"an EAGLE-3 head cannot read the hidden states of {target.config.model_type}")
        own, source, limits = _read_head_config(config), open_source(target, config), target.limits
        self.head = Eagle3(own, source, model, len(target.rows.state), limits.context)
        super().__init__(target, self.head, own.hidden_size, config)
        source.checkpoint.close()
        self._tapped = target.hidden.new_zeros(
            limits.step_tokens, len(self.head.taps), target.hidden.shape[1]
        )
        blocks: list[Any] = model.blocks
        for index, layer in enumerate(self.head.taps):
            blocks[layer] = Tap(blocks[layer], self._tapped[:, index])

    def propose(self, plan: SchedulerOutput) -> None:
        self._tokens = int(plan.counts.sum())
        super().propose(plan)

    def observe(self) -> None:
        """Cache each token's features with the next token, and keep those of a row's last right one."""
        head, rows, attention = self.head, self._target.rows, self.head.block.attention
        inputs = self._target.body.inputs
        token_rows, positions = (part[: self._tokens] for part in inputs.parts(inputs.shape)[:2])
        features = head.fuse(self._tapped[: self._tokens].flatten(1))
        last = positions + 1 == rows.state[token_rows, COMPUTED]
        head.features[torch.where(last, token_rows, rows.scratch)] = features
        qkv, _ = head.block.project(head.embed(rows.tokens[token_rows, positions + 1]), features)
        tokens = PagedTokens(token_rows, positions, rows.block_tables[self._group])
        ops.rope_and_cache(
            qkv, attention.cache, tokens, attention.cos_sin, None, None, attention.cache_scales
        )

    def rehearse(self, tokens: int) -> None:
        super().rehearse(tokens)
        self._tokens = self._target.body.inputs.shape.tokens
        self.observe()


def _read_head_config(config: EngineConfig) -> ModelConfig:
    """The original layout is a Llama config. That of the `speculators` library nests one."""
    from transformers import LlamaConfig

    fields = read_fields(config)
    if layer := fields.pop("transformer_layer_config", None):
        fields = {"norm_before_residual": True} | fields | layer
    if fields.get("model_type") != "llama" or fields.get("num_hidden_layers") != 1:
        raise ConfigError(f"{config.model} is not an EAGLE-3 head of one Llama layer")
    return LlamaConfig.from_dict(fields)
