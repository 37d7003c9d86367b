"""Settles the settings that the config leaves open, for this model and device."""

import os

import torch

from paceline.config import ConfigError, EngineConfig
from paceline.host import available_cores, available_memory
from paceline.step import MAX_STEP_TOKENS, Limits
from paceline.weights.model_config import ModelConfig
from paceline_kernels.ops import runs_triton

LARGE_GPU_BYTES = 60 << 30
OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "t5")  # prefixes of model types


def choose_device(config: EngineConfig) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ConfigError("device is cuda, but PyTorch finds no GPU")
    if torch.cuda.get_device_capability() < (8, 0):
        raise ConfigError(f"{torch.cuda.get_device_name()} is older than Ampere; use --device cpu")
    return torch.device("cuda", torch.cuda.current_device())


def choose_num_threads() -> int:
    """PyTorch counts the host's cores, which may be far more than a container may use."""
    if "OMP_NUM_THREADS" in os.environ:
        return torch.get_num_threads()
    return min(torch.get_num_threads(), available_cores())


def choose_dtype(config: EngineConfig, model: ModelConfig, device: torch.device) -> torch.dtype:
    """Return the type of the activations and the KV cache."""
    overflows = model.model_type.startswith(OVERFLOW_IN_FLOAT16)
    if config.dtype == "float16" and overflows:
        raise ConfigError(f"{model.model_type} overflows in float16; use --dtype bfloat16")
    if config.dtype != "auto":
        return getattr(torch, config.dtype)
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if model.dtype == torch.float16 and not overflows else torch.bfloat16


def choose_offload_bytes(config: EngineConfig, device: torch.device) -> int:
    """Return how much of the weights to keep in host memory. On a CPU they are all there already."""
    return int(config.cpu_offload_gb * 2**30) if device.type == "cuda" else 0


def choose_max_model_len(config: EngineConfig, longest: int, usual: int | None) -> int:
    """The model can take `longest` tokens, but gets no more than `usual` unless the config asks for it."""
    max_model_len = config.max_model_len or min(longest, usual or longest)
    if max_model_len > longest:
        raise ConfigError(f"max_model_len is {max_model_len}, but the model takes {longest} tokens")
    return max_model_len


def choose_limits(config: EngineConfig, max_model_len: int, device: torch.device) -> Limits:
    if device.type == "cpu":
        max_num_seqs, max_tokens, block_size = 64, 512, 16
    elif torch.cuda.get_device_properties(device).total_memory >= LARGE_GPU_BYTES:
        max_num_seqs, max_tokens, block_size = 1024, 8192, 64
    else:
        max_num_seqs, max_tokens, block_size = 256, 2048, 64
    max_tokens = config.max_num_batched_tokens or max_tokens
    max_num_seqs = min(config.max_num_seqs or max_num_seqs, max_tokens)
    block_size = config.block_size or block_size
    if max_tokens > MAX_STEP_TOKENS:
        raise ConfigError(f"max_num_batched_tokens must be at most {MAX_STEP_TOKENS}, not {max_tokens}")
    if block_size < 16 and runs_triton(device):
        raise ConfigError(f"block_size must be at least 16 on a GPU, not {block_size}")
    if max_num_seqs * max_model_len * torch.int32.itemsize > available_memory() // 2:
        raise ConfigError(
            f"max_num_seqs {max_num_seqs} times max_model_len {max_model_len} tokens do not fit in memory"
        )
    queue_depth = max(config.pipeline_parallel_size, 2 if device.type == "cuda" else 1)
    return Limits(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_tokens,
        max_model_len=max_model_len,
        block_size=block_size,
        queue_depth=config.queue_depth or queue_depth,
        pipeline_stages=config.pipeline_parallel_size,
        max_loras=config.max_loras if config.enable_lora else 0,
    )
