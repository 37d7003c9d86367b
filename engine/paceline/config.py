"""The engine's settings. Field names are vLLM's flags; None means "choose for this model and device"."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec

from paceline.host import available_memory

T = TypeVar("T")
LogprobsMode = Literal["raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits"]

_MAXIMUMS = {
    "tensor_parallel_size": 256,
    "pipeline_parallel_size": 256,
    "data_parallel_size": 64,
    "block_size": 4096,
    "queue_depth": 256,
    "max_loras": 256,
    "max_lora_rank": 512,
}
_LOADER_SETTINGS = {
    "concurrency": int,
    "num_readers": int,
    "tensorizer_uri": str,
    "tensorizer_dir": str,
    # These three only tune Run:ai's streamer, or say what the file shows.
    "memory_limit": int,
    "distributed": bool,
    "vllm_tensorized": bool,
}


class ConfigError(ValueError):
    """A setting or a checkpoint that the engine cannot run. The message names it and says why."""


def convert_settings(content: Any, kind: type[T], name: str | Path, strict: bool = True) -> T:
    """Return plain data as `kind`, or raise a `ConfigError` that names its source and the wrong field."""
    try:
        return msgspec.convert(content, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise ConfigError(f"{name} is not valid: {error}") from None


def first_line(error: BaseException) -> str:
    """Return a library's error as the cause in a `ConfigError`. Its later lines are advice or a stack."""
    return str(error).strip().partition("\n")[0] or type(error).__name__  # some network errors have no text


@dataclass(frozen=True, kw_only=True)
class EngineConfig:
    model: str
    revision: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    load_format: Literal["auto", "safetensors", "gguf", "bitsandbytes", "tensorizer", "dummy"] = "auto"
    model_loader_extra_config: dict[str, Any] = field(default_factory=dict)
    trust_remote_code: bool = False
    model_impl: Literal["auto", "paceline", "transformers"] = "auto"
    language_model_only: bool = False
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
    enable_chunked_prefill: bool = True
    long_prefill_token_threshold: int = 0
    target_step_ms: float | None = None
    scheduling_policy: Literal["priority", "fcfs"] = "priority"
    block_size: int | None = None
    num_gpu_blocks_override: int | None = None
    kv_cache_memory_bytes: int | None = None
    cpu_kvcache_space: float | None = None
    gpu_memory_utilization: float = 0.92
    cpu_offload_gb: float = 0
    enable_sleep_mode: bool = False
    weight_transfer_config: dict[str, Any] = field(default_factory=dict)
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    batch_invariant: bool = False
    logprobs_mode: LogprobsMode = "raw_logprobs"
    queue_depth: int | None = None
    speculative_config: dict[str, Any] = field(default_factory=dict)
    speculation: bool = True
    seed: int | None = None
    tensor_parallel_size: int = 1
    pipeline_parallel_size: int = 1
    data_parallel_size: int = 1
    enable_expert_parallel: bool = False
    distributed_executor_backend: Literal["mp", "uni", "ray"] | None = None
    distributed_backend: Literal["auto", "nccl", "gloo"] = "auto"
    enable_lora: bool = False
    lora_modules: list[str | dict[str, Any]] = field(default_factory=list)
    max_loras: int = 1
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None
    kv_offloading_size: float | None = None
    kv_transfer_config: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, kind in EngineConfig.__annotations__.items():
            if get_origin(kind) is Literal and getattr(self, name) not in (choices := get_args(kind)):
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        counts = (
            "max_model_len",
            "max_num_seqs",
            "max_num_batched_tokens",
            "num_gpu_blocks_override",
            "kv_cache_memory_bytes",
            "max_cpu_loras",
        )
        for name in (*counts, *_MAXIMUMS):
            value = getattr(self, name)
            if value is not None and value < 1:
                raise ConfigError(f"{name} must be at least 1, not {value}")
            if value is not None and value > _MAXIMUMS.get(name, value):
                raise ConfigError(f"{name} must be at most {_MAXIMUMS[name]}, not {value}")
        if (threshold := self.long_prefill_token_threshold) < 0:
            raise ConfigError(f"long_prefill_token_threshold must be at least 0, not {threshold}")
        if self.target_step_ms is not None and not 0 <= self.target_step_ms < 2**30:
            raise ConfigError(f"target_step_ms must be 0 or more milliseconds, not {self.target_step_ms}")
        if self.block_size is not None and self.block_size.bit_count() != 1:
            raise ConfigError(f"block_size must be a power of two, not {self.block_size}")
        if not 0 < self.gpu_memory_utilization <= 1:
            raise ConfigError(f"gpu_memory_utilization must be in (0, 1], not {self.gpu_memory_utilization}")
        for name in ("kv_offloading_size", "cpu_kvcache_space"):
            if (size := getattr(self, name)) is not None and not 0 < size < 2**20:
                raise ConfigError(f"{name} must be a positive number of GiB, not {size}")
        if not 0 <= self.cpu_offload_gb < 2**20:
            raise ConfigError(f"cpu_offload_gb must be 0 or more GiB, not {self.cpu_offload_gb}")
        if self.weight_transfer_config not in ({}, {"backend": "nccl"}, {"backend": "gloo"}):
            raise ConfigError("weight_transfer_config takes only a backend, which is nccl or gloo")
        self._check_loader_settings()
        self._check_combinations()

    @property
    def world_size(self) -> int:
        """The number of devices that one data-parallel replica takes."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def has_workers(self) -> bool:
        """Whether the model runs in worker processes, apart from the engine core."""
        return self.world_size > 1 or self.distributed_executor_backend in ("mp", "ray")

    @property
    def host_cache_bytes(self) -> int:
        """The size of the KV cache in host memory. KV transfer stages its blocks there, so it needs one."""
        return int((self.kv_offloading_size or (4 if self.kv_transfer_config else 0)) * 2**30)

    def _check_loader_settings(self) -> None:
        for name, value in self.model_loader_extra_config.items():
            if name not in _LOADER_SETTINGS:
                raise ConfigError(
                    f"model_loader_extra_config takes {', '.join(_LOADER_SETTINGS)}, not {name}"
                )
            is_count = name in ("concurrency", "num_readers")
            if type(value) is not _LOADER_SETTINGS[name] or (is_count and value not in range(1, 1025)):
                raise ConfigError(f"{name} in model_loader_extra_config cannot be {value!r}")
            if name.startswith("tensorizer_") and self.load_format != "tensorizer":
                raise ConfigError(f"{name} in model_loader_extra_config needs load_format tensorizer")

    def _check_combinations(self) -> None:
        if self.distributed_executor_backend == "uni" and self.world_size > 1:
            raise ConfigError(f"distributed_executor_backend uni runs one device, not {self.world_size}")
        if self.enable_expert_parallel and self.tensor_parallel_size == 1:
            raise ConfigError("enable_expert_parallel needs tensor_parallel_size over 1")
        if self.target_step_ms and not self.enable_chunked_prefill:
            raise ConfigError("target_step_ms needs enable_chunked_prefill")
        if self.speculative_config and not self.speculation:
            raise ConfigError("speculative_config asks for speculation, which --no-speculation turns off")
        if self.lora_modules and not self.enable_lora:
            raise ConfigError("lora_modules needs enable_lora")
        if self.max_cpu_loras is not None and self.max_cpu_loras < self.max_loras:
            raise ConfigError(f"max_cpu_loras must be at least max_loras, which is {self.max_loras}")
        if self.host_cache_bytes and not self.enable_prefix_caching:
            raise ConfigError("kv_offloading_size and kv_transfer_config need enable_prefix_caching")
        if self.distributed_executor_backend != "ray":  # whose workers may be on other hosts
            self._check_host_memory()
        if self.kv_transfer_config and self.enable_sleep_mode:
            raise ConfigError("enable_sleep_mode is not supported with kv_transfer_config")
        if self.kv_transfer_config and (self.has_workers or self.data_parallel_size > 1):
            raise ConfigError(
                "kv_transfer_config is not supported with tensor, pipeline or data parallelism, mp or ray"
            )

    def _check_host_memory(self) -> None:
        memory = available_memory()
        for setting, replica_bytes in (
            ("kv_offloading_size, once for each replica", self.host_cache_bytes),
            ("cpu_offload_gb, once for each GPU", self.cpu_offload_gb * 2**30 * self.world_size),
        ):
            if replica_bytes * self.data_parallel_size >= memory:
                raise ConfigError(f"{setting}, must fit in the host's memory of {memory / 2**30:.0f} GiB")
