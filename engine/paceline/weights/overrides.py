"""Applies `--hf-overrides` to the fields of a config.json. Imports no torch, so the front end can too."""

from typing import Any

from paceline.config import ConfigError

SUB_CONFIGS = ("text_config", "vision_config")
ROPE_KEYS = {"rope_theta", "rope_local_base_freq", "partial_rotary_factor", "rope_scaling", "rope_parameters"}
# The RoPE parameters that belong to the model, whatever its scaling.
UNSCALED_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")


def apply_overrides(fields: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """An override of a part, such as `vision_config`, keeps that part's other settings."""
    if overrides.get("text_config") and "text_config" not in fields and "hidden_size" in fields:
        # transformers would read the new text_config alone, with defaults in place of the stored settings.
        raise ConfigError("this model's config has no text_config, so give hf_overrides at the top level")
    result = fields | overrides
    for part in SUB_CONFIGS:
        if not isinstance(result.get(part), dict | None):
            raise ConfigError(f"the model's {part} must be a JSON object, and is {result[part]!r:.60}")
        if isinstance(fields.get(part), dict) and isinstance(overrides.get(part), dict):
            result[part] = apply_overrides(fields[part], overrides[part])
    return _merge_rope(result, fields, overrides) if ROPE_KEYS & overrides.keys() else result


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
