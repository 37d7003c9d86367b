"""Put a scheduler and a worker together."""

import logging
from dataclasses import replace
from typing import TYPE_CHECKING

import msgspec

from paceline.config import ConfigError, EngineConfig
from paceline.core.disaggregation import LOOPS, read_pairing
from paceline.core.engine_core import EngineCore
from paceline.core.scheduler import Scheduler

if TYPE_CHECKING:
    from paceline.worker.base import Worker
    from paceline.worker.distributed.executor import ParallelExecutor

log = logging.getLogger("paceline")


def start_engine(config: EngineConfig) -> EngineCore:
    import torch

    pairing = read_pairing(config.kv_transfer_config) if config.kv_transfer_config else None
    try:
        worker = _start_worker(config)
    except torch.OutOfMemoryError as error:
        raise ConfigError(f"{config.model} does not fit on the GPU with these settings: {error}") from error
    layout, capacity = worker.layout, worker.layout.tokens(worker.limits.block_size)
    limits = replace(worker.limits, context=_context_that_fits(config, worker.limits.context, capacity))
    info = msgspec.structs.replace(worker.info, max_model_len=limits.context, kv_cache_tokens=capacity)
    scheduler = Scheduler(
        limits, layout, info.vocab_size, config.enable_prefix_caching and worker.reuses_prefixes
    )
    if config.host_cache_bytes and not (layout.host_blocks and worker.reuses_prefixes):
        raise ConfigError(f"{config.model} reuses no prefixes, so it has no blocks to offload or transfer")
    if pairing:
        from paceline.weights.identity import identity_of
        from paceline.worker.model_runner import Runner

        assert isinstance(worker, Runner)
        half = pairing, identity_of(config, worker.limits.context)
        loop: EngineCore = LOOPS[pairing.kv_role](
            scheduler, worker, worker.depth, info, worker.host_cache, *half
        )
    else:
        loop = EngineCore(scheduler, worker, worker.depth, info)
    loop.device_bytes = torch.cuda.memory_reserved
    if config.enable_lora:
        from paceline.lora_modules import load_at_start

        load_at_start(config, loop)
    return loop


def _context_that_fits(config: EngineConfig, context: int, capacity: int) -> int:
    """Any one request must fit by itself: then preemption always lets the first of them finish."""
    if not 0 < capacity < context:
        return context
    if config.max_model_len:
        raise ConfigError(f"max_model_len is {context}, but the KV cache holds only {capacity} tokens")
    log.warning("the KV cache holds %d tokens, so max_model_len is that, not %d", capacity, context)
    return capacity


def _start_worker(config: EngineConfig) -> "Worker | ParallelExecutor":
    from paceline.models.bert import ENCODERS
    from paceline.weights.model_config import read_model_config
    from paceline.weights.pooling import read_pooling
    from paceline.worker.model_runner import Runner
    from paceline.worker.pooling import EncoderRunner, PoolingRunner
    from paceline.worker.speculation import SpeculativeRunner

    model = read_model_config(config)
    is_encoder = model.model_type in ENCODERS and not getattr(model, "is_decoder", False)
    pooling = read_pooling(config, model, is_encoder)
    if config.has_workers:
        from paceline.worker.distributed.executor import ParallelExecutor

        if pooling:
            raise ConfigError(
                "a model that pools runs on one device only; data_parallel_size can add copies of it"
            )
        return ParallelExecutor(config, model)
    if pooling:
        if config.speculative_config:
            raise ConfigError("speculative_config needs a model that generates")
        return (EncoderRunner if is_encoder else PoolingRunner)(config, model, pooling)
    return (SpeculativeRunner if config.speculative_config else Runner)(config, model)
