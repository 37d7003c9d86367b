"""Choose the code that runs a config: a plugin's, ours, or transformers'."""

import logging
from functools import partial

from paceline.config import ConfigError, EngineConfig
from paceline.models import FAMILIES, Family
from paceline.weights.entry_points import load_plugin
from paceline.weights.model_config import ModelConfig

log = logging.getLogger("paceline")


def find_family(config: ModelConfig, settings: EngineConfig) -> Family:
    """Refuses an architecture that nothing can run, before any weights are fetched."""
    architectures = config.architectures or []
    for architecture in architectures if settings.model_impl != "transformers" else ():
        if plugin := load_plugin("paceline.models", architecture):
            return plugin
        if architecture in FAMILIES:
            _check_causal(config.get_text_config())
            return FAMILIES[architecture]
    named = ", ".join(architectures or [config.model_type])
    if settings.model_impl == "paceline":
        raise ConfigError(f"the architecture {named} is not supported; paceline runs {', '.join(FAMILIES)}")

    from paceline.models.fallback import Fallback
    from paceline.models.fallback.trial import try_out

    try:
        findings = try_out(config, settings)
    except ConfigError as reason:
        raise ConfigError(
            f"the architecture {named} is not supported through transformers: {reason}"
        ) from reason
    log.warning("%s runs on transformers' code, which is slower than paceline's own families", named)
    return partial(Fallback, findings)


def _check_causal(config: ModelConfig) -> None:
    for name, causal in {"is_causal": True, "use_bidirectional_attention": False}.items():
        if (value := getattr(config, name, None)) not in (causal, None):
            raise ConfigError(f"a decoder with {name} {value} is not supported")
