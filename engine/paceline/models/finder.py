"""Choose the code that runs a config."""

from paceline.config import ConfigError
from paceline.models import FAMILIES, Family
from paceline.weights.model_config import ModelConfig


def find_family(config: ModelConfig) -> Family:
    for architecture in config.architectures or ():
        if architecture in FAMILIES:
            return FAMILIES[architecture]
    named = ", ".join(config.architectures or [config.model_type])
    raise ConfigError(f"the architecture {named} is not supported; paceline runs {', '.join(FAMILIES)}")
