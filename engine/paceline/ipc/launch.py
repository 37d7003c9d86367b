"""Starts an engine core in this process."""

from typing import TYPE_CHECKING

from paceline.config import ConfigError, EngineConfig

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore


def start_engine(config: EngineConfig) -> "EngineCore":
    if config.data_parallel_size > 1:
        raise ConfigError("data_parallel_size above 1 works only with paceline serve and paceline run-batch")
    from paceline import engine  # brings in torch, which only the loop's process may have

    return engine.start_engine(config)
