"""Starts an engine core in the calling process, and refuses to use one across a fork."""

import os
from typing import TYPE_CHECKING

from paceline.config import ConfigError, EngineConfig

if TYPE_CHECKING:
    from paceline.core.engine_core import EngineCore

_engine_pid: int | None = None  # the process that has started an engine; a forked child inherits the value


def start_engine(config: EngineConfig, owns_process: bool = False) -> "EngineCore":
    global _engine_pid
    if config.data_parallel_size > 1:
        raise ConfigError("data_parallel_size above 1 works only with paceline serve and paceline run-batch")
    refuse_after_fork()
    _engine_pid = os.getpid()
    from paceline import engine  # imports torch, which a server's other processes must not have

    return engine.start_engine(config, owns_process)


def start_engine_in_own_process(config: EngineConfig) -> "EngineCore":
    """Start faster, by leaving all that the process has imported out of garbage collection."""
    return start_engine(config, owns_process=True)


def refuse_after_fork() -> None:
    """Raise in a child that was forked after an engine started, where running any model would hang."""
    if _engine_pid not in (None, os.getpid()):
        raise RuntimeError(
            "This process was forked after its parent loaded a model, and neither CUDA nor the engine's "
            'threads survive a fork. Use multiprocessing\'s "spawn" method, or fork before loading a model.'
        )
