"""Drafts with an EAGLE-3 head. Every step fills its KV cache, as the target's hidden states do not last."""

import numpy as np
import torch

from paceline.config import ConfigError, EngineConfig
from paceline.models.eagle3 import Eagle3
from paceline.models.interfaces import SupportsAuxHiddenStates
from paceline.step import SchedulerOutput
from paceline.weights.model_config import ModelConfig, read_config_dict
from paceline.worker.kv_cache import BlockTableId
from paceline.worker.speculation.autoregressive import AutoregressiveDrafter, open_source
from paceline.worker.speculation.drafter import Target
from paceline_kernels import ops
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.slots import NUM_COMPUTED


class Eagle(AutoregressiveDrafter):
    def __init__(self, target: Target, config: EngineConfig) -> None:
        model, limits = target.model, target.limits
        if not isinstance(model, SupportsAuxHiddenStates):
            raise ConfigError(f"an EAGLE-3 head cannot read the hidden states of {target.config.model_type}")
        own, source = _read_head_config(config), open_source(target, config)
        self.head = Eagle3(own, source, model, len(target.slots.state), limits.max_model_len)
        super().__init__(target, self.head, own.hidden_size, config)
        source.checkpoint.close()
        shape = limits.max_num_batched_tokens, len(self.head.aux_layer_ids), target.hidden.shape[1]
        self._aux_hidden_states = target.hidden.new_zeros(shape)
        model.record_aux_hidden_states(self.head.aux_layer_ids, self._aux_hidden_states)
        self._num_tokens = 0  # of the target's step

    def propose(self, step: SchedulerOutput) -> None:
        self._num_tokens = int(step.query_lens.sum())
        super().propose(step)

    def observe(self, held_slots: np.ndarray | None) -> None:
        """Cache each token's features with the token after it, and keep those of the last accepted one."""
        head, slots, attention = self.head, self._target.slots, self.head.block.attention
        layout = self._target.inputs.device_layout(self._target.inputs.shape)
        token_slots, positions = layout.token_slots[: self._num_tokens], layout.positions[: self._num_tokens]
        features = head.fuse(self._aux_hidden_states[: self._num_tokens].flatten(1))
        is_last = positions + 1 == slots.state[token_slots, NUM_COMPUTED]
        head.features[torch.where(is_last, token_slots, slots.scratch)] = features
        qkv, _ = head.block.project(head.embed(slots.tokens[token_slots, positions + 1]), features)
        tokens = PagedTokens(token_slots, positions, slots.block_tables[BlockTableId(self._group)])
        ops.rope_and_cache(
            qkv, attention.cache, tokens, attention.cos_sin, cache_scales=attention.cache_scales
        )

    def dummy_run(self, num_tokens: int) -> None:
        super().dummy_run(num_tokens)
        self._num_tokens = self._target.inputs.shape.num_tokens
        self.observe(None)


def _read_head_config(config: EngineConfig) -> ModelConfig:
    """Read either layout: the authors' is a Llama config, and that of `speculators` nests one."""
    from transformers import LlamaConfig

    fields = read_config_dict(config)
    if layer := fields.pop("transformer_layer_config", None):
        fields = {"norm_before_residual": True} | fields | layer
    if fields.get("model_type") != "llama" or fields.get("num_hidden_layers") != 1:
        raise ConfigError(f"{config.model} is not an EAGLE-3 head of one Llama layer")
    return LlamaConfig.from_dict(fields)
