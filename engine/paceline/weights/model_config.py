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
from paceline.weights.overrides import ROPE_KEYS, apply_overrides
from paceline.weights.quantization.modelopt import MODELOPT_FILE, read_modelopt_file
from paceline.weights.quantization.registry import find_format

ModelConfig: TypeAlias = Any  # a transformers config; its fields depend on the family

# The longest and the default context of a model that states no limit, such as Mamba. Every request slot has
# room for a whole context's token ids, which is why the default is lower.
UNLIMITED_CONTEXT = 1 << 24, 1 << 15
MAX_DEFAULT_CONTEXT = 2**20  # the RoPE table for Llama 4 Scout's ten million positions would take 5 GiB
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
    fields = apply_overrides(fields, deepcopy(config.hf_overrides))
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
    if rope.get("rope_type") == "longrope":
        return longest, original
    return longest, MAX_DEFAULT_CONTEXT if longest > MAX_DEFAULT_CONTEXT else None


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
