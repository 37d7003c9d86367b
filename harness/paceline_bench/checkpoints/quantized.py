"""Draws random matrices in the format that a `quantization_config` describes.

Codes are drawn directly, and the scales give the weights about the spread of an unquantised matrix.
"""

import re
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Generator, Tensor

from paceline_bench.checkpoints.tensor_specs import WEIGHT_STD

Settings = dict[str, Any]
# From a matrix's shape to its stored tensors, by what follows the module's name.
MatrixWriter = Callable[[tuple[int, ...], Generator], dict[str, Tensor]]

FP8_STD, FP4_STD = 64.0, 2.93  # Of the codes that are drawn.
INPUT_RANGE = 64.0
"""The largest activation that a static input scale allows for."""
EXCLUSION_KEYS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
DECODER_LAYER = re.compile(r"(?!.*(vis(ual|ion)|audio))(.*\.)?(layers|h)\.\d+\.")
# Routers, the gates of recurrent layers, and an MTP head's own matrices, which publishers leave in 16 bits.
NEVER_QUANTIZED = re.compile(
    r".*\.(gate|router(\.\w+)?|shared_expert_gate|in_proj_(a|b|ba)|eh_proj|embed_tokens|shared_head\.head)"
)


def matrix_writer(settings: Settings, module: str) -> MatrixWriter | None:
    """Return what draws a linear layer's weight, or None if the checkpoint leaves it unquantised."""
    method = settings.get("quant_method")
    if method not in WRITERS:
        raise ValueError(f"it is quantised with {method}; random weights are for {', '.join(WRITERS)}")
    listed = module in settings.get("quantized_layers", ())
    is_candidate = DECODER_LAYER.match(module) and not NEVER_QUANTIZED.fullmatch(module)
    if not (listed or is_candidate) or is_excluded(settings, module):
        return None
    return WRITERS[method](settings, module)


def is_excluded(settings: Settings, module: str) -> bool:
    return any(_matches(pattern, module) for key in EXCLUSION_KEYS for pattern in settings.get(key) or ())


def kv_scale_names(settings: Settings, module: str) -> list[str]:
    """Return the names of the FP8 KV cache's scales that a checkpoint stores beside a projection."""
    attention, _, projection = module.rpartition(".")
    has_scales = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    if not has_scales or projection != "k_proj" or not DECODER_LAYER.match(module):
        return []
    if settings["quant_method"] == "modelopt":
        return [f"{attention}.k_proj.k_scale", f"{attention}.v_proj.v_scale"]
    return [f"{attention}.k_scale", f"{attention}.v_scale"]


def _matches(pattern: str, module: str) -> bool:
    """A pattern is a regular expression after "re:", and otherwise whole parts of a name, with wildcards."""
    if pattern.startswith("re:"):
        return bool(re.match(pattern.removeprefix("re:"), module))
    if "*" in pattern:
        return fnmatchcase(f".{module}.", f"*.{pattern}.*")
    return f".{pattern}." in f".{module}."


def _normal(shape: Sequence[int], std: float, generator: Generator) -> Tensor:
    return torch.empty(shape, device=generator.device).normal_(std=std, generator=generator)


def _scales(shape: Sequence[int], mean: float, generator: Generator) -> Tensor:
    """Scales vary, so that an engine which mixes them up gets other weights."""
    return torch.empty(shape, device=generator.device).uniform_(0.5 * mean, 1.5 * mean, generator=generator)


def _blocks(shape: Sequence[int], block: Sequence[int]) -> list[int]:
    return [-(-size // step) for size, step in zip(shape, block, strict=True)]


def _fp8_codes(shape: Sequence[int], generator: Generator) -> Tensor:
    return _normal(shape, FP8_STD, generator).clamp_(-448, 448).to(torch.float8_e4m3fn)


def _fp4_codes(shape: Sequence[int], generator: Generator) -> Tensor:
    pairs = (*shape[:-1], shape[-1] // 2)
    return torch.randint(256, pairs, dtype=torch.uint8, device=generator.device, generator=generator)


def _integer_codes(shape: Sequence[int], bits: int, generator: Generator) -> tuple[Tensor, float]:
    """Return signed integers with a mean of zero, and the scale that suits them."""
    largest = (1 << (bits - 1)) - 1
    codes = _normal(shape, largest / 2.5, generator).round_().clamp_(-largest, largest)
    return codes.to(torch.int8), WEIGHT_STD * 2.5 / largest


def _pack_int32(signed: Tensor, bits: int) -> Tensor:
    """Make integers unsigned, and pack them along the last dimension as a stream of bits, lowest first."""
    unsigned = signed.to(torch.uint8) + (1 << (bits - 1))
    if bits == 4:
        unsigned = unsigned[..., 0::2] | unsigned[..., 1::2] << 4
    elif bits != 8:
        places = torch.arange(8, dtype=torch.uint8, device=signed.device)
        stream = (unsigned[..., None] >> places[:bits] & 1).flatten(-2).unflatten(-1, (-1, 8))
        unsigned = (stream << places).sum(-1, dtype=torch.uint8)
    return unsigned.clone(memory_format=torch.contiguous_format).view(torch.int32)


def _fp8(
    shape: tuple[int, ...],
    generator: Generator,
    *,
    block: list[int] | None,
    scale: str,
    input_scale: str | None,
) -> dict[str, Tensor]:
    mean = WEIGHT_STD / FP8_STD
    tensors = {
        ".weight": _fp8_codes(shape, generator),
        f".{scale}": _scales(_blocks(shape, block), mean, generator) if block else torch.tensor(mean),
    }
    return tensors | ({f".{input_scale}": torch.tensor(INPUT_RANGE / 448)} if input_scale else {})


def _nvfp4(
    shape: tuple[int, ...], generator: Generator, *, modelopt: bool, input_scale: bool
) -> dict[str, Tensor]:
    """ModelOpt stores the factors of a whole tensor, and compressed-tensors their reciprocals."""
    codes, weight_factor = _fp4_codes(shape, generator), WEIGHT_STD / FP4_STD / 256
    tensors = {".weight_scale": _scales(_blocks(shape, (1, 16)), 256, generator).to(torch.float8_e4m3fn)}
    input_factor = INPUT_RANGE / (6 * 448)
    if modelopt:
        tensors |= {".weight": codes, ".weight_scale_2": torch.tensor(weight_factor)}
        return tensors | ({".input_scale": torch.tensor(input_factor)} if input_scale else {})
    tensors |= {".weight_packed": codes, ".weight_global_scale": torch.tensor([1 / weight_factor])}
    return tensors | ({".input_global_scale": torch.tensor([1 / input_factor])} if input_scale else {})


def _mxfp4(shape: tuple[int, ...], generator: Generator) -> dict[str, Tensor]:
    experts, inputs, outputs = shape  # Unquantised, gpt-oss's stacks are transposed.
    codes = _fp4_codes((experts, outputs, inputs // 32, 32), generator)
    exponents = _scales(codes.shape[:-1], WEIGHT_STD / FP4_STD, generator).log2().round() + 127
    return {"_blocks": codes, "_scales": exponents.to(torch.uint8)}


def _compressed(shape: tuple[int, ...], generator: Generator, *, scheme: Settings) -> dict[str, Tensor]:
    weights, activations = scheme["weights"], scheme.get("input_activations")
    bits, is_float = weights.get("num_bits", 8), weights.get("type") == "float"
    if is_float and bits == 4:
        if weights.get("group_size") != 16:
            raise ValueError("of compressed-tensors' 4-bit floats, random weights are only for NVFP4")
        return _nvfp4(shape, generator, modelopt=False, input_scale=bool(activations))
    block = {
        "tensor": None,
        "channel": (1, shape[1]),
        "group": (1, weights.get("group_size")),
        "block": weights.get("block_structure"),
    }[weights["strategy"]]
    scale_shape = _blocks(shape, block) if block else [1]
    if is_float:
        codes, mean = _fp8_codes(shape, generator), WEIGHT_STD / FP8_STD
    else:
        codes, mean = _integer_codes(shape, bits, generator)
    tensors = {".weight_scale": _scales(scale_shape, mean, generator).bfloat16()}
    zero_points = torch.zeros(scale_shape, dtype=torch.int8)
    if scheme["format"] == "pack-quantized":
        tensors |= {".weight_packed": _pack_int32(codes, bits), ".weight_shape": torch.tensor(shape)}
        zero_points = _pack_int32(zero_points.T, bits).T if block else zero_points
    else:
        tensors[".weight"] = codes
    if not weights.get("symmetric", True):
        tensors[".weight_zero_point"] = zero_points
    if activations and not activations.get("dynamic"):
        tensors[".input_scale"] = torch.tensor([INPUT_RANGE / (448 if is_float else 127)]).bfloat16()
    return tensors


def _gptq_or_awq(shape: tuple[int, ...], generator: Generator, *, settings: Settings) -> dict[str, Tensor]:
    (outputs, inputs), bits, group = shape, settings.get("bits", 4), settings.get("group_size", -1)
    group = inputs if group == -1 else group
    groups = -(-inputs // group)
    codes, mean = _integer_codes(shape, bits, generator)
    zero_points = torch.zeros(groups, outputs, dtype=torch.int8)
    tensors = {".scales": _scales((groups, outputs), mean, generator).half()}
    if settings["quant_method"] == "awq":  # It packs along the outputs, in an order that random codes ignore.
        return tensors | {".qweight": _pack_int32(codes.T, bits), ".qzeros": _pack_int32(zero_points, bits)}
    is_v1 = settings.get("checkpoint_format", "gptq") == "gptq"  # It stores each zero point less one.
    columns = torch.arange(inputs)
    if settings.get("desc_act"):  # Layers that share an input share an order, so one seed serves them all.
        columns = torch.randperm(inputs, generator=Generator().manual_seed(0))
    return tensors | {
        ".qweight": _pack_int32(codes, bits).T,
        ".qzeros": _pack_int32(zero_points - int(is_v1), bits),
        ".g_idx": (columns // group).int(),
    }


def _choose_fp8(settings: Settings, module: str) -> MatrixWriter:
    # transformers' files always have this key. AutoFP8's lack it, and name their scales otherwise.
    is_transformers = "weight_block_size" in settings
    scale, input_scale = (
        ("weight_scale_inv", "activation_scale") if is_transformers else ("weight_scale", "input_scale")
    )
    is_static = settings.get("activation_scheme") == "static"
    block = settings.get("weight_block_size")
    return partial(_fp8, block=block, scale=scale, input_scale=input_scale if is_static else None)


def _choose_modelopt(settings: Settings, module: str) -> MatrixWriter | None:
    algorithm = settings.get("quant_algo")
    if algorithm == "MIXED_PRECISION":
        layers = settings["quantized_layers"]
        entry = layers.get(module) or layers.get(re.sub(r"(\.experts)\..*", r"\1", module))
        if not entry:
            return None
        algorithm = entry["quant_algo"]
    if algorithm == "FP8":
        return partial(_fp8, block=None, scale="weight_scale", input_scale="input_scale")
    if algorithm in ("NVFP4", "W4A16_NVFP4"):
        return partial(_nvfp4, modelopt=True, input_scale=algorithm == "NVFP4")
    raise ValueError(f"of ModelOpt's algorithms, random weights are for FP8 and NVFP4, not {algorithm}")


def _choose_compressed(settings: Settings, module: str) -> MatrixWriter | None:
    schemes = [scheme for scheme in settings["config_groups"].values() if scheme.get("weights")]
    by_name = [each for each in schemes if any(_matches(target, module) for target in each["targets"])]
    for scheme in by_name + [each for each in schemes if "Linear" in each["targets"]]:
        return partial(_compressed, scheme=scheme | {"format": scheme.get("format") or settings["format"]})
    return None


WRITERS: dict[Any, Callable[[Settings, str], MatrixWriter | None]] = {  # By `quant_method`.
    "awq": lambda settings, module: partial(_gptq_or_awq, settings=settings),
    "compressed-tensors": _choose_compressed,
    "fp8": _choose_fp8,
    "gptq": lambda settings, module: partial(_gptq_or_awq, settings=settings),
    "modelopt": _choose_modelopt,
    "mxfp4": lambda settings, module: _mxfp4 if ".experts." in module else None,
}
