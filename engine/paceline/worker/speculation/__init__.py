"""Speculative decoding: a drafter proposes tokens before the body runs, and the tail checks them."""

from dataclasses import replace

import torch
from torch import Tensor

from paceline.config import ConfigError, EngineConfig
from paceline.models import Model
from paceline.step import Limits, PendingResult, SchedulerOutput
from paceline.weights.model_config import ModelConfig
from paceline.weights.source import Source
from paceline.worker.model_runner import Runner
from paceline.worker.speculation.draft_model import DraftModel
from paceline.worker.speculation.drafter import Drafter, Target
from paceline.worker.speculation.eagle import Eagle
from paceline.worker.speculation.ngram import Ngram
from paceline.worker.speculation.settings import read_speculation
from paceline.worker.speculation.verifier import Verifier

LEAST_ENTRIES = 256  # that a step has room for, if its rows can use them


class SpeculativeRunner(Runner):
    def __init__(self, config: EngineConfig, model_config: ModelConfig) -> None:
        self._how = how = read_speculation(config.speculative_config)
        self._text_config = model_config.get_text_config()
        self._own_config = replace(
            config,
            model=how.model or config.model,
            revision=how.revision,
            quantization=how.quantization,
            load_format="dummy" if config.load_format == "dummy" else "auto",
            hf_overrides={},
        )
        super().__init__(config, model_config)

    @torch.inference_mode()
    def sample(self) -> PendingResult:
        pending = super().sample()
        self._drafter.observe()
        return pending

    def _prepare(self, plan: SchedulerOutput) -> None:
        super()._prepare(plan)
        self._drafter.propose(plan)
        self._verifier.expect(plan)

    def _choose_limits(self, context: int) -> Limits:
        limits, drafts = super()._choose_limits(context), self._how.num_speculative_tokens
        spare = max(min(limits.rows * (drafts + 1), LEAST_ENTRIES, limits.step_tokens) - limits.rows, 0)
        return replace(
            limits,
            rows=limits.rows + spare,
            spare_rows=spare,
            drafts=drafts,
            adapts_drafts=self._how.adaptive,
        )

    def _make_tail(self, model: Model, source: Source, hidden: Tensor) -> Verifier:
        if self.info.media == "audio":
            raise ConfigError("speculative_config is not supported for a model that takes audio")
        target = Target(
            model, self._text_config, self._rows, self._body, self._caches, self.limits, self.depth, hidden
        )
        self._drafter = self._make_drafter(target)
        self._verifier = Verifier(target, self._drafter)
        return self._verifier

    def _make_drafter(self, target: Target) -> Drafter:
        if self._how.method == "ngram":
            return Ngram(target, self._how.prompt_lookup_max)
        return (Eagle if self._how.method == "eagle3" else DraftModel)(target, self._own_config)
