"""Builds settings objects from options: parsed flags or keyword arguments, and `VLLM_*` variables."""

import difflib
import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from paceline.config import ConfigError
from paceline.frontend.vllm_options import (
    IGNORED,
    NAME_ALIASES,
    ONLY_AT,
    UNSUPPORTED_VARIABLES,
    VALUE_ALIASES,
    VARIABLES,
)

log = logging.getLogger("paceline")

SECRET_SETTINGS = ("api_key", "hf_token")
_SIZE_WITH_SUFFIX = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")


def split_options(options: Mapping[str, Any], *settings_classes: type) -> list[Any]:
    """Build one object of each settings class. An option that none of them has is ignored or refused."""
    types = setting_types(*settings_classes)
    options = {name: value for name, value in options.items() if not _means_default(value, types.get(name))}
    _resolve_aliases(options, types)
    others = {name: as_json(value) for name, value in options.items() if name not in types}
    _check_other_options(others, types)
    is_local = os.path.exists(str(options.get("model")))  # noqa: PTH110 (Path raises on a long name)
    refuse_variables(UNSUPPORTED_VARIABLES, harmless="VLLM_USE_MODELSCOPE" if is_local else None)
    values = {name: convert(name, value, types[name]) for name, value in options.items() if name in types}
    for variable, name in VARIABLES.items():
        if name in types and name not in values and os.environ.get(variable):
            values[name] = _read_variable(variable, types[name])
    return [
        each(**{name: values[name] for name in get_type_hints(each) if values.get(name) is not None})
        for each in settings_classes
    ]


def setting_types(*settings_classes: type) -> dict[str, Any]:
    """Return the type of every field of the classes, by name."""
    return {name: kind for each in settings_classes for name, kind in get_type_hints(each).items()}


def refuse_variables(supported_values: Mapping[str, str], harmless: str | None = None) -> None:
    """Raise if one of these environment variables is neither off nor at its supported value."""
    for variable, supported in supported_values.items():
        value = os.environ.get(variable, "").strip().lower()
        if variable != harmless and value not in ("", "0", "false", supported):
            advice = f"unset it, or set it to {supported}" if supported else "unset it"
            raise ConfigError(f"the environment variable {variable} is not supported: {advice}")


def convert(name: str, value: Any, kind: Any) -> Any:
    """Convert a word from the command line, or a Python value, to the type of the setting `name`."""
    if name == "dtype":
        value = str(value).removeprefix("torch.")
    value = VALUE_ALIASES.get(name, {}).get(str(value), value)
    return None if value is None else _convert(_as_flag(name), value, kind)


def as_json(value: Any) -> Any:
    """Parse a value that is JSON text, and return any other as it is."""
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value


def without_none(kind: Any) -> Any:
    """Return `X` for the type `X | None`."""
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def _means_default(value: Any, kind: Any) -> bool:
    """As in vLLM, "None" and the empty string leave an optional setting or a JSON one unset."""
    is_optional = NoneType in get_args(kind) or get_origin(kind) is dict
    return value is None or (is_optional and isinstance(value, str) and value in ("None", ""))


def _resolve_aliases(options: dict[str, Any], types: dict[str, Any]) -> None:
    """Move each option that has another name to its setting, in place."""
    for alias, target in NAME_ALIASES.items():
        name, _, key = target.partition(".")
        if alias not in options or name not in types:
            continue
        holder = options
        if key:
            holder = options[name] = dict(convert(name, options.get(name, {}), dict))
        if (key or name) in holder:
            raise ConfigError(f"{_as_flag(alias)} and {_as_flag(name)} set the same thing; give only one")
        holder[key or name] = as_json(options.pop(alias))


def _check_other_options(options: dict[str, Any], settings: Collection[str]) -> None:
    for name, value in options.items():
        if name in ONLY_AT and value not in ONLY_AT[name]:
            supported = " or ".join(map(str, ONLY_AT[name]))
            raise ConfigError(f"{_as_flag(name)} {value} is not supported, only {supported}")
        if name not in ONLY_AT and name not in IGNORED:
            close = difflib.get_close_matches(name, settings, n=1, cutoff=0.8)
            hint = f"; did you mean {_as_flag(close[0])}?" if close else ""
            raise ConfigError(f"{_as_flag(name)} is not supported{hint}")
    if ignored := sorted(IGNORED.intersection(options)):
        log.info("Ignoring options that only vLLM needs: %s", ", ".join(map(_as_flag, ignored)))


def _read_variable(variable: str, kind: Any) -> Any:
    """Return an environment variable's value as a setting, or None to keep the default."""
    text = os.environ[variable]
    if get_origin(kind) is list:
        return [text]
    if get_origin(kind) is Literal:
        text = text.upper()  # a logging level
    value = _convert(variable, text.strip(), kind)
    if value == 0 and kind is not bool:  # vLLM reads a size or a time of 0 as unset
        return None
    return value * 2**20 if variable.endswith("_MB") else value


def _convert(source: str, value: Any, kind: Any) -> Any:
    """`source` is the flag or the variable that an error names."""
    base = without_none(kind)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if get_origin(base) is list and not isinstance(value, list | dict):
        value = as_json(value) if isinstance(as_json(value), list) else [str(value)]
    elif dict in (base, get_origin(base)):
        value = as_json(value)
    elif base is int and (size := _SIZE_WITH_SUFFIX.fullmatch(str(value))):
        number, suffix = size.groups()
        unit = 1024 if suffix.isupper() else 1000  # 8K is 8192, and 8k is 8000
        value = int(float(number) * unit ** (1 + "kmg".index(suffix.lower())))
    try:
        return float(value) if base is float else msgspec.convert(value, kind, strict=False)
    except (TypeError, ValueError) as error:
        cause = f"it must be one of {', '.join(get_args(base))}" if get_origin(base) is Literal else error
        shown = "that" if source in map(_as_flag, SECRET_SETTINGS) else repr(value)
        raise ConfigError(f"{source} cannot be {shown}: {cause}") from None


def _as_flag(name: str) -> str:
    return "--" + name.replace("_", "-")
