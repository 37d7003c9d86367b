"""Workers for models that pool: a decoder with another tail, and an encoder, which keeps no cache."""

import re
from dataclasses import replace

import msgspec
import numpy as np
import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.layers.attention.encoder_only import Prompts, any_shape_attention
from paceline.messages import EngineInfo
from paceline.models import FAMILIES, Model
from paceline.models.bert import ENCODERS, Bert, first_position
from paceline.step import Admission, CacheLayout, PendingResult, PromptScoring, SchedulerOutput
from paceline.weights.model_config import ModelConfig
from paceline.weights.pooling import PoolingSettings
from paceline.weights.source import Source
from paceline.worker.base import Worker
from paceline.worker.inputs import StepInputs
from paceline.worker.model_runner import Runner
from paceline.worker.pooler import Pooler
from paceline.worker.sampling.sampler import BareTail
from paceline.worker.slots import DeviceRows
from paceline_kernels import ops
from paceline_kernels.launch import compile_in_background
from paceline_kernels.norm import Norm


class EncoderRunner(Worker):
    @torch.inference_mode()
    def __init__(self, config: EngineConfig, model_config: ModelConfig, settings: PoolingSettings) -> None:
        longest = model_config.max_position_embeddings - first_position(model_config)
        super().__init__(config, model_config, longest, settings.context)
        limits, self.layout = self.limits, CacheLayout(0, ())
        if limits.step_tokens < limits.context:
            if config.max_num_batched_tokens:
                raise ConfigError(
                    f"an encoder takes each prompt whole, so max_num_batched_tokens ({limits.step_tokens}) "
                    f"must be at least max_model_len ({limits.context})"
                )
            self.limits = replace(limits, step_tokens=limits.context)
        source = self._open_source()
        self._model = Bert(model_config, source)
        classifier = ENCODERS[model_config.model_type].classifier
        self._pooler = Pooler(settings, model_config, source, limits.rows, classifier)
        self.info = _described(self.info, settings, model_config, self._pooler, self._model.token_types)
        if self.device.type == "cuda":
            with compile_in_background():
                for tokens in self._rehearsed_sizes():
                    self._encode(np.zeros((2, tokens), np.int64), np.ones(tokens, np.int64))
        source.checkpoint.close()
        self._note("loaded the weights")

    @torch.inference_mode()
    def forward(self, plan: SchedulerOutput) -> None:
        inputs, at = np.zeros((2, plan.counts.sum()), np.int64), 0
        for admission in plan.admissions:  # every row of the plan is one
            self._pooler.admit(admission)
            own = slice(at, at := at + len(admission.tokens))
            inputs[0, own], inputs[1, own] = admission.tokens, admission.request.token_types or 0
        self._step = plan, self._encode(inputs, plan.counts), plan.counts

    @torch.inference_mode()
    def sample(self) -> PendingResult:
        return self._pooler.run(*self._step)

    def _encode(self, ids_and_types: np.ndarray, lengths: np.ndarray) -> Tensor:
        ids, types = ids_and_types
        with any_shape_attention():
            return self._model.forward(Prompts(ids, types, lengths, self._model.words))


class PoolingTail(BareTail):
    def __init__(
        self, model: Model, pooler: Pooler, rows: DeviceRows, inputs: StepInputs, hidden: Tensor
    ) -> None:
        super().__init__(rows, inputs)
        self._norm = model.norm  # type: ignore[attr-defined]
        self._pooler, self._hidden = pooler, hidden

    def admit(self, admission: Admission) -> None:
        self._pooler.admit(admission)

    def run(self, plan: SchedulerOutput, prompt_states: Tensor) -> PendingResult:
        count = len(plan.rows)
        self._advance(count)
        if plan.scorings:
            return self._pooler.run(plan, self._normed(prompt_states), plan.counts)
        return self._pooler.run(plan, self._normed(self._hidden[:count]), np.ones(count, np.int64))

    def rehearse(self, tokens: int) -> None:
        super().rehearse(tokens)
        self._normed(self._hidden[:tokens])

    def _normed(self, states: Tensor) -> Tensor:
        return ops.rms_norm(states, self._norm) if isinstance(self._norm, Norm) else self._norm(states)


class PoolingRunner(Runner):
    def __init__(self, config: EngineConfig, model_config: ModelConfig, settings: PoolingSettings) -> None:
        self._settings, self._model_config = settings, model_config
        # It is built as a language model whose head, being tied, needs no weights.
        head = "LMHeadModel" if model_config.model_type == "gpt2" else "ForCausalLM"
        ending = "((Text|LMHead)?Model|(Text)?ForSequenceClassification)$"
        named = (model_config.architectures or [model_config.model_type])[0]
        family = re.sub(ending, head, named)
        if family not in FAMILIES or not family.endswith(head):
            raise ConfigError(f"the architecture {named} is not supported for pooling")
        model_config.architectures, model_config.tie_word_embeddings = [family], True
        super().__init__(config, model_config, settings.context)
        self.reuses_prefixes = settings.method == "LAST"

    def forward(self, plan: SchedulerOutput) -> None:
        if self._settings.method == "MEAN":  # ask the body for every token's state
            every = [PromptScoring(index, count, 0) for index, count in enumerate(plan.counts.tolist())]
            plan = replace(plan, scorings=every)
        super().forward(plan)

    def _open_source(self) -> Source:
        source = super()._open_source()
        source.checkpoint.forget("lm_head.weight")
        return source

    def _make_tail(self, model: Model, source: Source, hidden: Tensor) -> PoolingTail:
        source.skip("score.weight")
        pooler = Pooler(self._settings, self._model_config, source, self.limits.rows, ("score",))
        self.info = _described(self.info, self._settings, self._model_config, pooler)
        return PoolingTail(model, pooler, self._rows, self._body.inputs, hidden)


def _described(
    info: EngineInfo, settings: PoolingSettings, config: ModelConfig, pooler: Pooler, token_types: int = 0
) -> EngineInfo:
    labels = (
        tuple(label for _, label in sorted(config.id2label.items())) if settings.task == "classify" else ()
    )
    return msgspec.structs.replace(
        info, task=settings.task, vector_size=pooler.size, labels=labels, token_types=token_types
    )
