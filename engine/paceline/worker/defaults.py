"""Settle what the config leaves open, for this model and device."""

import torch

from paceline.config import HOST_BYTES, ConfigError, EngineConfig
from paceline.step import MAX_STEP_TOKENS, Limits
from paceline.weights.model_config import ModelConfig
from paceline_kernels.ops import runs_triton

LARGE_GPU_BYTES = 60 << 30
OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3")  # how their model types begin


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("device is cuda, but PyTorch finds no GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        raise ConfigError(f"{torch.cuda.get_device_name()} is older than Ampere; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device())


def choose_dtype(config: EngineConfig, model: ModelConfig, device: torch.device) -> torch.dtype:
    """The type of the activations and the cache."""
    overflows = model.model_type.startswith(OVERFLOW_IN_FLOAT16)
    if config.dtype == "float16" and overflows:
        raise ConfigError(f"{model.model_type} overflows in float16; use --dtype bfloat16")
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if model.dtype == torch.float16 and not overflows else torch.bfloat16


def choose_context(config: EngineConfig, longest: int, usual: int | None) -> int:
    context = config.max_model_len or min(longest, usual or longest)
    if context > longest:
        raise ConfigError(f"max_model_len is {context}, but the model takes {longest} tokens")
    return context


def choose_limits(config: EngineConfig, context: int, device: torch.device) -> Limits:
    if device.type == "cpu":
        rows, step_tokens, block_size = 64, 512, 16
    elif torch.cuda.get_device_properties(device).total_memory >= LARGE_GPU_BYTES:
        rows, step_tokens, block_size = 1024, 8192, 64
    else:
        rows, step_tokens, block_size = 256, 2048, 64
    step_tokens, block_size = config.max_num_batched_tokens or step_tokens, config.block_size or block_size
    if step_tokens > MAX_STEP_TOKENS:
        raise ConfigError(f"max_num_batched_tokens must be at most {MAX_STEP_TOKENS}, not {step_tokens}")
    if block_size < 16 and runs_triton(device):
        raise ConfigError(f"block_size must be at least 16 on a GPU, not {block_size}")
    rows, slots = min(config.max_num_seqs or rows, step_tokens), config.max_loras if config.enable_lora else 0
    if rows * context * torch.int32.itemsize > HOST_BYTES // 2:
        raise ConfigError(f"max_num_seqs {rows} times max_model_len {context} tokens do not fit in memory")
    return Limits(rows, step_tokens, context, block_size, adapter_slots=slots)
