"""Shortens the imports with which an engine starts: PyTorch, Triton and transformers."""

import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from paceline.config import EngineConfig


@contextmanager
def gc_paused(freeze: bool) -> Iterator[None]:
    """Keep the garbage collector from walking, again and again, the objects that imports make.

    With `freeze` it never walks them. That also covers whatever else is alive, so it is only for a process
    that runs no user's code.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if freeze:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def without_generated_docstrings() -> Iterator[None]:
    """Leave the classes that transformers defines meanwhile with the docstrings that their source has.

    To write a config's, transformers 5.17 imports scikit-learn and torch._dynamo, which takes seconds.
    """
    from transformers import utils

    def unchanged(decorated: Any = None, **_: Any) -> Any:
        return decorated or unchanged

    usual, utils.auto_docstring = utils.auto_docstring, unchanged
    try:
        yield
    finally:
        utils.auto_docstring = usual


@contextmanager
def preparing_triton(config: EngineConfig) -> Iterator[None]:
    """If this process will run a GPU, do meanwhile what Triton does before its first kernel.

    It hashes its own 400 MB library, and builds its driver module with the C compiler. Neither holds the GIL.
    """
    import torch

    with ThreadPoolExecutor() as threads:
        if config.device != "cpu" and not config.has_workers and torch.cuda.is_available():
            from triton.runtime import cache, driver

            # Both results are cached. An error is not, so the first kernel meets it again and reports it.
            threads.submit(cache.triton_key)
            threads.submit(lambda: driver.active)
        yield
