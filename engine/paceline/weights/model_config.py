"""A model's settings, read through transformers so that old and new key names mean the same."""

from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from paceline.config import ConfigError, EngineConfig
from paceline.weights.formats import find_format
from paceline.weights.gguf.config import config_fields
from paceline.weights.gguf.header import Header, is_gguf

ModelConfig: TypeAlias = Any  # a transformers config; its fields depend on the family


def read_fields(config: EngineConfig) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    try:
        if is_gguf(config.model):
            fields = config_fields(Header(Path(config.model)))
        else:
            fields, _ = PreTrainedConfig.get_config_dict(config.model, revision=config.revision)
    except ConfigError:
        raise
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the config of {config.model}: {error}") from error
    # Overrides go in before parsing, so that they too may use either generation of key names.
    fields = _overridden(fields, config.hf_overrides)
    if inner := (fields.get("text_config") or {}).get("quantization_config"):
        fields.setdefault("quantization_config", inner)
    return fields


def read_model_config(config: EngineConfig) -> ModelConfig:
    """A model of several parts keeps its language model's settings in `get_text_config()`."""
    if config.load_format == ("safetensors" if is_gguf(config.model) else "gguf"):
        raise ConfigError(f"load_format is {config.load_format}, but {config.model} is not in that format")
    fields = read_fields(config)
    if config.load_format == "bitsandbytes":
        config = replace(config, quantization="bitsandbytes")
    kind = _config_class(config, fields)
    find_format(config, fields.get("quantization_config"))  # to refuse it before any download
    try:
        return kind.from_dict(fields)
    except Exception as error:  # transformers' validators share no narrower base class
        raise ConfigError(f"the config of {config.model} is not valid: {error}") from error


def _overridden(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    result = fields | overrides
    for part in ("text_config", "vision_config"):
        if isinstance(fields.get(part), dict) and isinstance(overrides.get(part), dict):
            result[part] = _overridden(fields[part], overrides[part])
    if "rope_theta" in overrides and result.get("rope_parameters"):
        result["rope_parameters"] = result["rope_parameters"] | {"rope_theta": result["rope_theta"]}
    return result


def _config_class(config: EngineConfig, fields: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if fields.get("model_type") in CONFIG_MAPPING:
        return CONFIG_MAPPING[fields["model_type"]]
    remote = (fields.get("auto_map") or {}).get("AutoConfig")
    if not remote:
        raise ConfigError(f"{config.model} has no config.json with a model_type that transformers knows")
    if not config.trust_remote_code:
        raise ConfigError(f"{config.model} needs code of its own; --trust-remote-code runs it")
    try:
        return get_class_from_dynamic_module(remote, config.model, revision=config.revision)
    except Exception as error:  # the model's own code may raise anything
        raise ConfigError(f"cannot load {remote} of {config.model}: {error}") from error
