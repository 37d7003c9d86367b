"""The engine's settings. Field names are vLLM's flags; None means "choose for this model and device"."""

from dataclasses import dataclass, field
from typing import Any, Literal, get_args


class ConfigError(ValueError):
    """A setting or a checkpoint that the engine cannot run. The message names it and says why."""


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str
    revision: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: Literal["auto", "safetensors", "gguf", "bitsandbytes", "dummy"] = "auto"
    trust_remote_code: bool = False
    model_impl: Literal["auto", "paceline", "transformers"] = "auto"
    runner: Literal["auto", "generate", "pooling"] = "auto"
    convert: Literal["auto", "none", "embed", "classify"] = "auto"
    pooler_config: dict[str, Any] = field(default_factory=dict)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    quantization: str | None = None
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    gpu_memory_utilization: float = 0.92
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    batch_invariant: bool = False
    queue_depth: int | None = None
    speculative_config: dict[str, Any] = field(default_factory=dict)
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("load_format", "model_impl", "runner", "convert", "device", "dtype", "kv_cache_dtype"):
            choices = get_args(EngineConfig.__annotations__[name])
            if getattr(self, name) not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        counts = (
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "block_size",
            "num_gpu_blocks_override",
            "kv_cache_memory_bytes",
            "queue_depth",
        )
        for name in counts:
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ConfigError(f"{name} must be at least 1, not {value}")
        if self.block_size is not None and self.block_size.bit_count() != 1:
            raise ConfigError(f"block_size must be a power of two, not {self.block_size}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(f"gpu_memory_utilization must be in (0, 1], not {self.gpu_memory_utilization}")
