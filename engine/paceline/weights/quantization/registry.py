"""Quantised checkpoints, one file a format. The entry point group `paceline.quantization` adds more."""

from typing import Any

from paceline.config import ConfigError, EngineConfig
from paceline.weights.entry_points import load_plugin
from paceline.weights.quantization.awq import Awq
from paceline.weights.quantization.base import Format
from paceline.weights.quantization.bitsandbytes import Nf4
from paceline.weights.quantization.compressed_tensors import CompressedTensors
from paceline.weights.quantization.fp8 import FbgemmFp8, Fp8
from paceline.weights.quantization.ggml import Ggml
from paceline.weights.quantization.gptq import Gptq
from paceline.weights.quantization.matrices import Rounding
from paceline.weights.quantization.mxfp4 import Mxfp4

FORMATS: dict[str, type[Format]] = {
    "awq": Awq,
    "bitsandbytes": Nf4,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": Fp8,
    "gguf": Ggml,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}
ROUNDINGS = {
    "fp8": Rounding("fp8", rounds_inputs=True),
    "int8": Rounding("int8", rounds_inputs=True),
    "int4": Rounding("int4", 128),
}


def find_format(config: EngineConfig, settings: dict[str, Any] | None) -> Format | None:
    """The format that a `quantization_config` describes, provided that --quantization agrees with it."""
    asked = config.quantization
    if not settings:
        if asked and asked not in ROUNDINGS:
            raise ConfigError(
                f"quantization is {asked}, but {config.model} is not quantised, "
                f"and only {', '.join(ROUNDINGS)} can be made while loading"
            )
        return None
    method = str(settings.get("quant_method") if isinstance(settings, dict) else None)
    kind: type[Format] | None = load_plugin("paceline.quantization", method) or FORMATS.get(method)
    if not kind:
        raise ConfigError(f"{config.model} is quantised with {method}; paceline reads {', '.join(FORMATS)}")
    if asked and asked not in (method, *kind.aliases):
        raise ConfigError(f"quantization is {asked}, but {config.model} is already quantised with {method}")
    try:
        return kind(settings)
    except (AttributeError, LookupError, TypeError) as error:
        raise ConfigError(f"the quantization_config of {config.model} is not valid: {error!r}") from error
