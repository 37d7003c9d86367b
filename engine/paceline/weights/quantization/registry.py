"""Choose the format that reads a checkpoint. The entry point group `paceline.quantization` adds more."""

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
from paceline.weights.quantization.modelopt import ModelOpt
from paceline.weights.quantization.mxfp4 import Mxfp4
from paceline.weights.quantization.online import ONLINE_QUANTIZERS

FORMATS: dict[str, type[Format]] = {  # by `quant_method`
    "awq": Awq,
    "bitsandbytes": Nf4,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": FbgemmFp8,
    "fp8": Fp8,
    "gguf": Ggml,
    "gptq": Gptq,
    "modelopt": ModelOpt,
    "mxfp4": Mxfp4,
}


def find_format(config: EngineConfig, settings: dict[str, Any] | None) -> Format | None:
    """Return the format that a `quantization_config` describes, or None for an unquantised checkpoint.

    Refuses a --quantization that does not agree with the checkpoint.
    """
    requested = config.quantization
    if not settings:
        if requested and requested not in ONLINE_QUANTIZERS:
            raise ConfigError(
                f"quantization is {requested}, but {config.model} is not quantised, "
                f"and only {', '.join(ONLINE_QUANTIZERS)} can be made while loading"
            )
        return None
    method = str(settings.get("quant_method") if isinstance(settings, dict) else None)
    format_class: type[Format] | None = load_plugin("paceline.quantization", method) or FORMATS.get(method)
    if not format_class:
        raise ConfigError(f"{config.model} is quantised with {method}; paceline reads {', '.join(FORMATS)}")
    if requested and requested not in (method, *format_class.aliases):
        raise ConfigError(
            f"quantization is {requested}, but {config.model} is already quantised with {method}"
        )
    try:
        return format_class(settings)
    except (AttributeError, LookupError, TypeError) as error:
        raise ConfigError(f"the quantization_config of {config.model} is not valid: {error!r}") from error
