"""Chooses the drafter that `--speculative-config` names."""

from dataclasses import replace

from paceline.config import ConfigError, EngineConfig
from paceline.worker.speculation.draft_model import DraftModel
from paceline.worker.speculation.drafter import Drafter, Target
from paceline.worker.speculation.eagle import Eagle
from paceline.worker.speculation.ngram import Ngram
from paceline.worker.speculation.settings import read_speculation


def make_drafter(config: EngineConfig, target: Target) -> Drafter:
    speculation = read_speculation(config.speculative_config)
    if any(group.kind == "cross" for group in target.groups):
        raise ConfigError("speculative_config is not supported for a model that takes audio")
    if speculation.model is None:
        return Ngram(target, speculation.prompt_lookup_max)
    own_config = replace(
        config,
        model=speculation.model,
        revision=speculation.revision,
        quantization=speculation.quantization,
        load_format="dummy" if config.load_format == "dummy" else "auto",
        hf_overrides={},
    )
    return (Eagle if speculation.method == "eagle3" else DraftModel)(target, own_config)
