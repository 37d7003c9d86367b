"""Builds an engine core: a scheduler, and the executor that runs its steps."""

import logging
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from paceline.config import ConfigError, EngineConfig
from paceline.core.disaggregation import ENGINE_CORES_BY_ROLE, read_kv_transfer_config
from paceline.core.engine_core import EngineCore
from paceline.core.kv_cache.coordinator import KVCacheCoordinator
from paceline.core.scheduler import Scheduler, SchedulingPolicy
from paceline.startup import compile_bytecode_ahead, for_reading_a_config, gc_paused, preparing_triton
from paceline.step import KVCacheConfig, Limits

if TYPE_CHECKING:
    from paceline.weights.model_config import ModelConfig
    from paceline.worker.base import Worker
    from paceline.worker.distributed.executor import DistributedExecutor

log = logging.getLogger("paceline")

TARGET_STEP_MS = 70
# The tokens that a weight must serve in a step, for arithmetic to take about four times its reading.
EFFICIENT_TOKENS = {"cuda": 1024, "cpu": 32}


def start_engine(config: EngineConfig, owns_process: bool = False) -> EngineCore:
    kv_transfer = read_kv_transfer_config(config.kv_transfer_config) if config.kv_transfer_config else None
    if owns_process:
        compile_bytecode_ahead()
    with gc_paused(freeze=owns_process), preparing_triton(config):
        import torch

        from paceline.weights.model_config import active_expert_share, read_model_config
        from paceline.worker.model_runner import ModelRunner

        with for_reading_a_config() if owns_process else nullcontext():
            model = read_model_config(config)
    try:
        executor = _start_executor(config, model)
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{config.model} does not fit on the GPU with these settings: {error}") from error
    kv_cache = executor.kv_cache_config
    if config.host_cache_bytes and not (kv_cache.num_host_blocks and executor.supports_prefix_caching):
        raise ConfigError(f"{config.model} reuses no prefixes, so it has no blocks to offload or transfer")
    limits = replace(executor.limits, max_model_len=max_len_that_fits(config, executor.limits, kv_cache))
    info = msgspec.structs.replace(
        executor.info, max_model_len=limits.max_model_len, kv_cache_tokens=_cache_tokens(limits, kv_cache)
    )
    policy = SchedulingPolicy(
        enable_prefix_caching=config.enable_prefix_caching and executor.supports_prefix_caching,
        enable_chunked_prefill=config.enable_chunked_prefill,
        long_prefill_token_threshold=config.long_prefill_token_threshold,
        scheduling_policy=config.scheduling_policy,
        target_step_ms=choose_target_step_ms(config),
        efficient_tokens=choose_efficient_tokens(info.device, active_expert_share(model), limits),
    )
    scheduler = Scheduler(limits, kv_cache, info.vocab_size, policy)
    if kv_transfer:
        from paceline.weights.fingerprint import kv_cache_fingerprint

        assert isinstance(executor, ModelRunner)
        identity = kv_cache_fingerprint(config, executor.limits.max_model_len)
        engine: EngineCore = ENGINE_CORES_BY_ROLE[kv_transfer.kv_role](
            scheduler, executor, info, executor.host_cache, kv_transfer, identity
        )
    else:
        engine = EngineCore(scheduler, executor, info)
    engine.device_bytes = executor.device_bytes
    engine.can_sleep, engine.has_peer = config.enable_sleep_mode, bool(kv_transfer)
    if config.enable_lora:
        from paceline.lora_modules import load_at_start

        load_at_start(config, engine)
    return engine


def choose_target_step_ms(config: EngineConfig) -> float:
    """There is no default target for a user who has chosen the size of steps, or turned chunking off."""
    if config.target_step_ms is not None:
        return config.target_step_ms
    return TARGET_STEP_MS if config.enable_chunked_prefill and not config.max_num_batched_tokens else 0


def choose_efficient_tokens(device: str, active_share: float, limits: Limits) -> int:
    """An expert serves only `active_share` of the tokens. Two full steps' time leaves room for attention."""
    return min(round(EFFICIENT_TOKENS[device] / active_share), 2 * limits.max_num_batched_tokens)


def max_len_that_fits(config: EngineConfig, limits: Limits, kv_cache: KVCacheConfig) -> int:
    """Cap the context so that any one request fits alone. Then preemption always lets the first finish."""
    wanted = limits.max_model_len
    fitting = KVCacheCoordinator(limits, kv_cache, enable_prefix_caching=False).longest_sequence(wanted)
    if not fitting:
        raise ConfigError(
            "the KV cache cannot hold one request; raise gpu_memory_utilization or kv_cache_memory_bytes"
        )
    if fitting < wanted:
        if config.max_model_len:
            raise ConfigError(
                f"max_model_len is {wanted}, but the KV cache holds only {fitting} tokens; lower it, or "
                "raise gpu_memory_utilization or kv_cache_memory_bytes"
            )
        log.warning("the KV cache holds %d tokens, so max_model_len is that, not %d", fitting, wanted)
    return fitting


def _cache_tokens(limits: Limits, kv_cache: KVCacheConfig) -> int:
    """Return how many tokens the cache holds when it is filled with requests of the greatest length."""
    length = -(-limits.max_model_len // limits.block_size)
    blocks_each = KVCacheCoordinator(limits, kv_cache, enable_prefix_caching=False).max_blocks(length)
    return kv_cache.num_blocks * length // max(blocks_each, 1) * limits.block_size


def _start_executor(config: EngineConfig, model: "ModelConfig") -> "Worker | DistributedExecutor":
    from paceline.models.bert import ENCODERS
    from paceline.weights.pooling import read_pooling
    from paceline.worker.model_runner import ModelRunner
    from paceline.worker.pooling.encoder_only_runner import EncoderOnlyRunner

    is_encoder_only = model.model_type in ENCODERS and not getattr(model, "is_decoder", False)
    pooling = read_pooling(config, model, is_encoder_only)
    if pooling and config.has_workers:
        raise ConfigError("a pooling model runs on one device only; data_parallel_size can add copies of it")
    if pooling and config.speculative_config:
        raise ConfigError("speculative_config needs a model that generates")
    if config.has_workers:
        from paceline.worker.distributed.executor import DistributedExecutor

        return DistributedExecutor(config, model)
    if pooling and is_encoder_only:
        return EncoderOnlyRunner(config, model, pooling)
    return ModelRunner(config, model, pooling=pooling)
