"""Reads the config of a draft head that has a checkpoint of its own."""

from paceline.config import ConfigError, EngineConfig
from paceline.weights.model_config import ModelConfig, read_config_dict


def read_head_config(config: EngineConfig) -> ModelConfig:
    """Read either layout: the authors' is a decoder's config, and that of `speculators` nests one."""
    from transformers import CONFIG_MAPPING

    fields = read_config_dict(config)
    try:
        if layer := fields.pop("transformer_layer_config", None):
            fields = {"norm_before_residual": True} | fields | layer
        return CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    except Exception as error:  # transformers' validators share no narrower base class
        raise ConfigError(f"the config of the draft head {config.model} is not valid: {error!r}") from error
