"""Shortens the imports with which an engine starts: PyTorch, Triton and transformers."""

import atexit
import functools
import gc
import os
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import metadata
from importlib.util import cache_from_source, find_spec, module_from_spec
from pathlib import Path
from threading import Thread
from types import ModuleType, SimpleNamespace
from typing import Any

from paceline.config import EngineConfig
from paceline.host import available_cores

# An engine imports much of these packages, and next to nothing of the folders that the pattern names.
COMPILED_AHEAD = ("torch", "triton", "paceline_kernels", "paceline", "transformers")
NOT_COMPILED_AHEAD = (
    "/torch/(_dynamo|_inductor|distributed|onnx|testing)/|/transformers/(integrations/|models/(?!auto/))"
)
# What transformers' validators take from its heavy modules, with values under which their checks pass.
VALIDATORS_IMPORTS = {
    "transformers.activations": SimpleNamespace(ACT2FN={}),
    "transformers.image_utils": SimpleNamespace(PILImageResampling=object),
    "transformers.tokenization_utils_base": SimpleNamespace(
        PaddingStrategy=object, TruncationStrategy=object
    ),
    "transformers.video_utils": SimpleNamespace(VideoMetadataType=object),
}


def compile_bytecode_ahead() -> None:
    """If PyTorch has no bytecode, as after an install by uv, compile it on spare cores during its import."""
    sources = [spec.origin for spec in map(find_spec, COMPILED_AHEAD) if spec and spec.origin]
    bytecode, spare_cores = Path(cache_from_source(sources[0])), min(available_cores() - 2, 16)
    is_writable = os.access(next(filter(Path.exists, bytecode.parents)), os.W_OK)
    if is_writable and spare_cores > 1 and not (bytecode.exists() or sys.dont_write_bytecode):
        command = [sys.executable, "-P", "-m", "compileall", "-qq", f"-j{spare_cores}"]
        command += ["-x", NOT_COMPILED_AHEAD, *(str(Path(source).parent) for source in sources)]
        Thread(target=lambda: subprocess.run(command, capture_output=True), daemon=True).start()


def freeze_heap() -> None:
    """Keep the garbage collector from walking all that is now alive, until the process ends.

    The last collection must free it, or Triton's bindings print a page about leaks.
    """
    gc.freeze()
    atexit.register(gc.unfreeze)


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
            freeze_heap()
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

    with _replacing(utils, "auto_docstring", unchanged):
        yield


@contextmanager
def with_plain_validators() -> Iterator[None]:
    """Give the configs that transformers defines meanwhile its validators, without their heavy imports.

    Llama's config checks one number's range. For its other checks, that module imports torchvision,
    torch._dynamo and accelerate, which takes seconds.
    """
    plain = {}
    # The module is private, so a later release may lack it, or import more. It then loads as usual.
    if (spec := find_spec("transformers.utils.type_validators")) and spec.loader:
        with _standing_in(VALIDATORS_IMPORTS), suppress(ImportError):
            spec.loader.exec_module(validators := module_from_spec(spec))
            plain[spec.name] = validators
    with _standing_in(plain):
        yield


@contextmanager
def _replacing(module: ModuleType, name: str, stand_in: object) -> Iterator[None]:
    usual = getattr(module, name)
    setattr(module, name, stand_in)
    try:
        yield
    finally:
        setattr(module, name, usual)


@contextmanager
def _standing_in(modules: dict[str, Any]) -> Iterator[None]:
    """Meanwhile, an import of one of these names finds its stand-in, unless the real module is loaded."""
    missing = modules.keys() - sys.modules.keys()
    sys.modules.update({name: modules[name] for name in missing})
    try:
        yield
    finally:
        for name in missing:
            del sys.modules[name]


@contextmanager
def with_distributions_on_demand() -> Iterator[None]:
    """Meanwhile, `packages_distributions` reads every package's files only for one with another name.

    transformers 5.17 calls it on import. It checks that each installed file exists, which takes a second.
    """
    list_all = functools.cache(metadata.packages_distributions)

    class Distributions(dict[str, list[str]]):
        def get(self, package: str, default: Any = None) -> Any:
            has_that_name = any(metadata.distributions(name=package))
            return [package] if has_that_name else list_all().get(package, default)

    with _replacing(metadata, "packages_distributions", Distributions):
        yield


@contextmanager
def for_reading_a_config() -> Iterator[None]:
    """Only for a process that runs no user's code, which would later see the classes as they were left."""
    with with_distributions_on_demand(), without_generated_docstrings(), with_plain_validators():
        yield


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
