"""Pooling as the output stage of a decoder."""

import re
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from paceline.config import ConfigError
from paceline.models.interfaces import Model, SupportsPooling
from paceline.models.registry import FAMILIES
from paceline.step import NewRequest, PendingOutput, PromptLogprobsRequest, SchedulerOutput, TokenMasks
from paceline.weights.model_config import ModelConfig
from paceline.worker.inputs import StepInputs
from paceline.worker.output_stage import OutputStage
from paceline.worker.pooling.pooler import Pooler
from paceline.worker.slots import DeviceSlots


def as_language_model(config: ModelConfig) -> None:
    """Change a pooling decoder's config to its language model's, with a tied head that needs no weights."""
    suffix = "LMHeadModel" if config.model_type == "gpt2" else "ForCausalLM"
    named = (config.architectures or [config.model_type])[0]
    architecture = re.sub("((Text|LMHead)?Model|(Text)?ForSequenceClassification)$", suffix, named)
    if architecture not in FAMILIES or not architecture.endswith(suffix):
        raise ConfigError(f"the architecture {named} is not supported for pooling")
    config.architectures, config.tie_word_embeddings = [architecture], True


class PoolingStage(OutputStage):
    def __init__(
        self, model: Model, pooler: Pooler, slots: DeviceSlots, inputs: StepInputs, hidden: Tensor
    ) -> None:
        super().__init__(slots, inputs)
        if not isinstance(model, SupportsPooling):
            raise ConfigError(f"{type(model).__name__} is not supported for pooling")
        self._final_norm, self._pooler, self._hidden = model.final_norm, pooler, hidden

    def add_request(self, new: NewRequest) -> None:
        self._pooler.add_request(new)

    def wanted_prompt_states(self, step: SchedulerOutput) -> Sequence[PromptLogprobsRequest]:
        if self._pooler.method != "MEAN":
            return ()
        return [
            PromptLogprobsRequest(index, count, 0) for index, count in enumerate(step.query_lens.tolist())
        ]

    def run(self, step: SchedulerOutput, prompt_states: Tensor, masks: TokenMasks | None) -> PendingOutput:
        num_seqs = len(step.slots)
        self._advance(num_seqs)
        if self._pooler.method == "MEAN":
            return self._pooler.run(step, self._final_norm(prompt_states), step.query_lens)
        return self._pooler.run(step, self._final_norm(self._hidden[:num_seqs]), np.ones(num_seqs, np.int64))

    def dummy_run(self, num_tokens: int) -> None:
        super().dummy_run(num_tokens)
        self._final_norm(self._hidden[:num_tokens])
