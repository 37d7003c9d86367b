"""Decides whether and how a model speculates, and builds its drafter."""

import logging
from dataclasses import dataclass, replace
from functools import partial

import msgspec

from paceline.config import ConfigError, EngineConfig
from paceline.messages import EngineInfo
from paceline.models.dflash import DFlash, DFlashOptions
from paceline.models.draft_head import DraftHead
from paceline.models.eagle3 import Eagle3
from paceline.models.interfaces import Model, SupportsAuxHiddenStates
from paceline.models.llama import Llama
from paceline.models.mtp import MTPHead, SupportsMTP
from paceline.step import Limits
from paceline.weights.loader import open_checkpoint
from paceline.weights.source import Source
from paceline.worker.speculation.caches import make_draft_caches
from paceline.worker.speculation.dflash import DFlashDrafter
from paceline.worker.speculation.draft_model import DraftModel
from paceline.worker.speculation.drafter import Drafter, Target
from paceline.worker.speculation.eagle import EagleDrafter
from paceline.worker.speculation.head_config import read_head_config
from paceline.worker.speculation.lm_head import DraftLMHead
from paceline.worker.speculation.ngram import Ngram
from paceline.worker.speculation.settings import Speculation, read_speculation
from paceline.worker.speculation.suffix import SuffixDrafter
from paceline_kernels.sampling.drafts import MAX_DRAFTS

log = logging.getLogger("paceline")


@dataclass(frozen=True)
class SpeculationPlan:
    """What is settled before the KV cache is laid out."""

    settings: Speculation
    source: Source  # the target's
    # Its attention is like the model's, so it lies in the same cache, where it takes no room from states.
    mtp_head: MTPHead | None = None

    @property
    def is_default(self) -> bool:
        """Whether nobody asked for it, so that it must give way to the context length."""
        return not self.source.config.speculative_config

    def apply_to(self, limits: Limits) -> Limits:
        settings = self.settings
        return replace(
            limits,
            max_drafts=settings.num_speculative_tokens,
            adaptive_drafts=settings.adaptive,
            draft_method=settings.method,
            drafts_from_replies=settings.suffix_decoding_max_cached_requests != 0,
        )

    def announce(self, info: EngineInfo) -> EngineInfo:
        """Log that speculation is on, and return `info` with it."""
        settings, rates = self.settings, self.settings.synthetic_rates
        how_to_stop = "; --no-speculation turns it off" if self.is_default else ""
        count = settings.num_speculative_tokens
        log.info("speculation is on: %s, with up to %d drafts a step%s", settings.method, count, how_to_stop)
        length = None if rates is None else round(1 + sum(rates), 6)
        if length:
            log.warning(
                "synthetic acceptance is on, with a mean length of %g: drafts are accepted unchecked, so the "
                "output is not the model's. Use it only for timing",
                length,
            )
        return msgspec.structs.replace(info, speculation=settings.method, synthetic_acceptance_length=length)

    def make_drafter(self, target: Target) -> Drafter:
        settings, source = self.settings, self.source
        if any(group.kind == "cross" for group in target.groups):
            raise ConfigError("speculative_config is not supported for an encoder-decoder model")
        if settings.method == "ngram":
            return Ngram(target, settings.prompt_lookup_max)
        if settings.method == "suffix":
            return SuffixDrafter(target.slots)
        if self.mtp_head:
            return EagleDrafter(
                target, self.mtp_head, self._lm_head(self.mtp_head, target, source), [target.cache]
            )
        config = _draft_config(source.config, settings)
        open_source = partial(_open_draft_source, config, source)
        if settings.method == "draft_model":
            return DraftModel(target, config, open_source)
        if not isinstance(target.model, SupportsAuxHiddenStates):
            raise ConfigError(f"a draft head cannot read the hidden states of {target.config.model_type}")
        head_config, source = read_head_config(config), open_source()
        head_class = DFlash if settings.method == "dflash" else Eagle3
        head = head_class(head_config, source, target.model, target.limits.max_model_len)
        source.checkpoint.close()
        lm_head, caches = self._lm_head(head, target, source), make_draft_caches(target, head.attentions)
        if isinstance(head, DFlash):
            return DFlashDrafter(target, head, lm_head, caches)
        return EagleDrafter(target, head, lm_head, caches)

    def _lm_head(self, head: DraftHead, target: Target, head_source: Source) -> DraftLMHead:
        is_the_targets = head.vocabulary.target_ids is None
        source = self.source if is_the_targets else head_source
        return DraftLMHead(
            head.vocabulary, source, target.config.vocab_size, self.settings.lm_head_quantization
        )


def plan_speculation(model: Model, source: Source) -> SpeculationPlan | None:
    """Follow `speculative_config`. Without one, draft with the checkpoint's MTP head if that can be done."""
    config = source.config
    settings, source = read_speculation(config), replace(source, adapters=None, optional_in_updates=True)
    if settings.method == "dflash":
        settings = _fit_to_block(settings, config)
    if settings.method != "mtp":
        return SpeculationPlan(settings, source)
    try:
        return SpeculationPlan(settings, source, _load_mtp_head(model, source))
    except ConfigError as reason:
        if config.speculative_config:
            raise ConfigError(f"speculative_config's method is mtp, but {reason}") from reason
        if isinstance(model, SupportsMTP):
            log.info("speculation is off: %s", reason)
        return None


def _load_mtp_head(model: Model, source: Source) -> MTPHead:
    config = source.config
    if not (isinstance(model, SupportsMTP) and isinstance(model, Llama)):
        raise ConfigError(f"paceline runs no MTP head for the architecture of {config.model}")
    if not config.speculation:
        raise ConfigError("--no-speculation is set")
    if config.pipeline_parallel_size > 1:
        raise ConfigError("an MTP head does not run in a pipeline")
    is_dummy_by_default = config.load_format == "dummy" and not config.speculative_config
    if is_dummy_by_default or not (layout := model.mtp_layout()).is_stored(source):
        raise ConfigError(f"the checkpoint of {config.model} has no MTP head")
    return MTPHead(model, layout, source)


def _fit_to_block(settings: Speculation, config: EngineConfig) -> Speculation:
    """A DFlash head's block is the newest token and its drafts. By default it drafts the whole block."""
    own = _draft_config(config, settings)
    most = DFlashOptions.read(read_head_config(own), own.model).block_size - 1
    if config.speculative_config.get("num_speculative_tokens") is None:
        return msgspec.structs.replace(settings, num_speculative_tokens=min(most, MAX_DRAFTS))
    if settings.num_speculative_tokens > most:
        raise ConfigError(f"num_speculative_tokens must be at most {most}, to fit the block of {own.model}")
    return settings


def _draft_config(config: EngineConfig, settings: Speculation) -> EngineConfig:
    assert settings.model
    return replace(
        config,
        model=settings.model,
        revision=settings.revision,
        quantization=settings.quantization,
        load_format="dummy" if config.load_format == "dummy" else "auto",
        hf_overrides={},
        language_model_only=True,
    )


def _open_draft_source(config: EngineConfig, target: Source) -> Source:
    return replace(target, checkpoint=open_checkpoint(config), config=config)
