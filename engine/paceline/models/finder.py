"""Choose the code that runs a config: a plugin's, ours, or transformers'."""

import logging
from functools import partial
from importlib.metadata import entry_points

from paceline.config import ConfigError, EngineConfig
from paceline.models import FAMILIES, Family
from paceline.weights.model_config import ModelConfig

log = logging.getLogger("paceline")

PLUGINS = "paceline.models"


def find_family(config: ModelConfig, settings: EngineConfig) -> Family:
    """Refuses an architecture that nothing can run, before any weights are fetched."""
    architectures, plugins = config.architectures or [], entry_points(group=PLUGINS)
    for architecture in architectures if settings.model_impl != "transformers" else ():
        for plugin in plugins.select(name=architecture):
            try:
                return plugin.load()
            except Exception as error:  # importing it may raise anything
                raise ConfigError(f"the plugin {plugin.value} for {architecture} fails: {error!r}") from error
        if architecture in FAMILIES:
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
