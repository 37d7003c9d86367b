"""Read a model's config through transformers' classes, so that old and new key names mean the same."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, TypeAlias

from paceline.config import ConfigError, EngineConfig
from paceline.weights.files import read_json
from paceline.weights.gguf.config import config_from_header
from paceline.weights.gguf.header import Header, is_gguf
from paceline.weights.hub import fetch_files
from paceline.weights.quantization.modelopt import MODELOPT_FILE, read_modelopt_file
from paceline.weights.quantization.registry import find_format

ModelConfig: TypeAlias = Any  # a transformers config; its fields depend on the family

SUB_CONFIGS = ("text_config", "vision_config")
ROPE_KEYS = {"rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rope_scaling", "rope_parameters"}
# The RoPE parameters that belong to the model, whatever its scaling.
UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# The longest and the default context of a model that states no limit, such as Mamba. Every request slot has
# room for a whole context's token ids, which is why the default is lower.
UNLIMITED_CONTEXT = 1 << 24, 1 << 15
MINIMUM_VALUES = {
    **dict.fromkeys(("vocab_size", "hidden_size", "num_hidden_layers", "max_position_embeddings"), 1),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads", "head_dim"), 1),
    **dict.fromkeys(("intermediate_size", "sliding_window", "moe_intermediate_size"), 0),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts", "num_experts_per_tok"), 0),
}


@cache
def _config_path(model: str, revision: str | None) -> Path:
    """Cached, because the config is read several times during a start and each would ask the Hub."""
    return fetch_files(model, revision, ["config.json", MODELOPT_FILE]) / "config.json"


def read_config_dict(config: EngineConfig) -> dict[str, Any]:
    """Return the contents of config.json, or a GGUF header's equivalent, with --hf-overrides applied."""
    if is_gguf(config.model):
        fields = config_from_header(Header(Path(config.model)))
    else:
        fields = _read_config_files(config)
    # Overrides go in before parsing, so that they too may use either generation of key names.
    fields = _apply_overrides(fields, deepcopy(config.hf_overrides))
    if isinstance(text := fields.get("text_config"), dict) and text.get("quantization_config"):
        fields.setdefault("quantization_config", text["quantization_config"])
    return fields


def _read_config_files(config: EngineConfig) -> dict[str, Any]:
    path = _config_path(config.model, config.revision)
    if not (fields := read_json(path)):
        raise ConfigError(f"{config.model} has no config.json, or an empty one")
    # ModelOpt's older checkpoints describe their quantisation in a file of its own.
    stored = fields.get("quantization_config") or {}
    if (
        isinstance(stored, dict)
        and not stored.get("quant_method")
        and (modelopt := read_modelopt_file(path.parent))
    ):
        fields["quantization_config"] = modelopt
    return fields


def read_model_config(config: EngineConfig) -> ModelConfig:
    """Parse and check the config. A multimodal model's decoder has its own, in `get_text_config()`."""
    if config.load_format == ("safetensors" if is_gguf(config.model) else "gguf"):
        raise ConfigError(f"load_format is {config.load_format}, but {config.model} is not in that format")
    fields = read_config_dict(config)
    if config.load_format == "bitsandbytes":
        config = replace(config, quantization="bitsandbytes")
    config_class = _config_class(config, fields)
    find_format(config, fields.get("quantization_config"))  # refuses a format before weights download
    _check_overrides_reach_decoder(config_class, fields, config.hf_overrides)
    try:
        model = config_class.from_dict(fields)
        if not isinstance(model.architectures or [], list):
            raise ValueError("architectures must be a list")
        for name, value in vars(model.get_text_config()).items():
            too_small = isinstance(value, int) and value < MINIMUM_VALUES.get(name, value)
            if too_small or (name in MINIMUM_VALUES and isinstance(value, str)):
                raise ValueError(f"{name} is {value!r}")
    except Exception as error:  # transformers' validators share no narrower base class
        raise ConfigError(f"the config of {config.model} is not valid: {error}") from error
    return model


def declares(config_class: type, name: str) -> bool:
    """Return whether a setting is one of the class's own. A config also keeps any other key of its file."""
    return name in signature(config_class).parameters


def require_nonzero(config: ModelConfig, name: str) -> int:
    """Return a size that transformers allows to be 0, but for which our layers need a matrix."""
    if not (size := getattr(config, name)):
        raise ConfigError(f"{name} {size} is not supported for {config.model_type}")
    return int(size)


def layer_configs(text: ModelConfig) -> list[ModelConfig]:
    """Return each layer's config. Where layers differ, as Gemma 4's heads do, only these have that field."""
    return list(text.per_layer_config) if text.is_heterogeneous else [text] * text.num_hidden_layers


def active_expert_share(model: ModelConfig) -> float:
    """Return the share of an MoE layer's experts that one token uses, or 1 for a dense model."""
    text = model.get_text_config()

    def count(*names: str) -> int:
        values = (getattr(text, name, None) for name in names)
        return next((value for value in values if isinstance(value, int) and value > 0), 0)

    top_k = count("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
    num_experts = count("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
    return top_k / num_experts if 0 < top_k < num_experts else 1.0


def context_lengths(text: ModelConfig) -> tuple[int, int | None]:
    """Return the longest context that a decoder supports, and a shorter default for it if it has one."""
    if text.model_type == "t5":  # its positions are relative, but its encoder's bias grows with their square
        return 8192, 2048
    longest = getattr(text, "max_target_positions", None) or getattr(text, "max_position_embeddings", None)
    if longest is None:
        return UNLIMITED_CONTEXT
    rope = getattr(text, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings", longest)
    if rope.get("rope_type") == "yarn":  # Qwen's configs give the length without YaRN's extension
        longest = max(longest, int(original * (rope.get("factor") or 1)))
    if dual := getattr(text, "dual_chunk_attention_config", None):  # within a chunk it is plain attention
        longest = min(longest, dual["chunk_size"])
    # Past the original length LongRoPE's long factors apply to every request, which harms the short ones.
    return longest, original if rope.get("rope_type") == "longrope" else None


def _apply_overrides(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    if overrides.get("text_config") and "text_config" not in fields and "hidden_size" in fields:
        # transformers would read the new text_config alone, with defaults in place of the stored settings.
        raise ConfigError("this model's config has no text_config, so give hf_overrides at the top level")
    result = fields | overrides
    for part in SUB_CONFIGS:
        if isinstance(fields.get(part), dict) and isinstance(overrides.get(part), dict):
            result[part] = _apply_overrides(fields[part], overrides[part])
    return _merge_rope(result, fields, overrides) if ROPE_KEYS & overrides.keys() else result


def _check_overrides_reach_decoder(
    config_class: Any, fields: dict[str, Any], overrides: dict[str, Any]
) -> None:
    """Refuse a decoder's setting that is given beside a `text_config`, where nothing would read it."""
    from transformers import CONFIG_MAPPING

    if not isinstance(text := fields.get("text_config"), dict):
        return
    model_type = str(text.get("model_type"))
    text_class = config_class.sub_configs.get("text_config", config_class)
    if model_type in CONFIG_MAPPING:  # it is lazy, and its `get` finds nothing
        text_class = CONFIG_MAPPING[model_type]
    for name in sorted(overrides.keys() - set(overrides.get("text_config") or ())):
        is_decoders = name in ROPE_KEYS or declares(text_class, name)
        is_read_outside = name == "tie_word_embeddings" or name.endswith("_token_id")
        if is_decoders and not (is_read_outside or declares(config_class, name)):
            raise ConfigError(f"{name} is a setting of this model's decoder, so override text_config.{name}")


def _merge_rope(result: dict[str, Any], fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Keep the model's own RoPE parameters when only the scaling is overridden, and the reverse.

    transformers would drop one of them, or the override, if the two use different generations of keys.
    """
    stored = fields.get("rope_scaling") or fields.get("rope_parameters") or {}
    given = overrides.get("rope_parameters", overrides.get("rope_scaling", stored)) or {}
    if not (isinstance(stored, dict) and isinstance(given, dict)):
        raise ConfigError("rope_parameters and rope_scaling must be JSON objects")
    stored = _unscaled(fields.get("rope_parameters")) | stored  # a config may have both keys
    if _is_by_layer_type(stored):
        names_layers = given and all(isinstance(each, dict) for each in given.values())
        if ROPE_KEYS & overrides.keys() != {"rope_parameters"} or not names_layers:
            raise ConfigError(
                f"this model's RoPE differs from layer to layer, so override rope_parameters.{min(stored)}, "
                "or that of another layer type"
            )
        changed = {name: _unscaled(stored.get(name)) | each for name, each in given.items()}
        return result | {"rope_parameters": stored | changed}
    if _is_by_layer_type(given):  # the old key holds the scaling of the full-attention layers
        kept = {"full_attention": stored} if stored else {}
        return result | {"rope_scaling": None, "rope_parameters": kept | given}
    merged = _unscaled(stored) | given
    merged |= {name: overrides[name] for name in UNSCALED_ROPE if name in overrides and name in merged}
    key = "rope_parameters" if fields.get("rope_parameters") else "rope_scaling"
    others = {
        name: value for name, value in result.items() if name not in ("rope_parameters", "rope_scaling")
    }
    return others | {key: merged or None}


def _is_by_layer_type(rope: dict[str, Any]) -> bool:
    return any(isinstance(each, dict) for each in rope.values())


def _unscaled(rope: dict[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in (rope or {}).items() if name in UNSCALED_ROPE}


def _config_class(config: EngineConfig, fields: dict[str, Any]) -> Any:
    """Return transformers' config class, or with --trust-remote-code the checkpoint's own."""
    from transformers import CONFIG_MAPPING
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    if str(fields.get("model_type")) in CONFIG_MAPPING:
        return CONFIG_MAPPING[fields["model_type"]]
    remote = (fields.get("auto_map") or {}).get("AutoConfig")
    if not remote:
        raise ConfigError(
            f"{config.model} has the model_type {fields.get('model_type')}, which transformers does not know"
        )
    if not config.trust_remote_code:
        raise ConfigError(f"{config.model} needs code of its own; --trust-remote-code runs it")
    try:
        return get_class_from_dynamic_module(remote, config.model, revision=config.revision)
    except Exception as error:  # the model's own code may raise anything
        raise ConfigError(f"cannot load {remote} of {config.model}: {error}") from error
