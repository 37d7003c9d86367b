"""What shortens a start must leave the caller's process as it was, and never fail the start."""

import gc
import subprocess
import sys
from importlib import metadata
from importlib.util import cache_from_source
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from paceline import startup
from paceline.config import EngineConfig
from paceline.startup import (
    gc_paused,
    preparing_triton,
    with_distributions_on_demand,
    without_generated_docstrings,
)


@pytest.mark.parametrize("enabled", [True, False])
def test_the_collector_is_left_as_it_was_even_by_a_failed_start(enabled):
    frozen = gc.get_freeze_count()
    gc.enable() if enabled else gc.disable()
    try:
        with pytest.raises(ImportError), gc_paused(freeze=False):
            assert not gc.isenabled()
            raise ImportError
        assert gc.isenabled() == enabled and gc.get_freeze_count() <= frozen
    finally:
        gc.enable()


@pytest.mark.slow
def test_a_process_with_a_frozen_heap_ends_in_silence():
    pytest.importorskip("triton")
    script = "import triton; from paceline.startup import freeze_heap; freeze_heap()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_triton_is_prepared_only_for_a_gpu_and_its_errors_wait_for_the_first_kernel(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("triton.runtime.cache.triton_key", lambda: calls.append("hashed") or 1 / 0)
    for device in ("cpu", "auto"):
        with preparing_triton(EngineConfig(model="none", device=device)):
            pass
    assert calls == ["hashed"]


def test_docstrings_are_skipped_only_meanwhile():
    from transformers import utils

    usual = utils.auto_docstring
    with pytest.raises(ImportError), without_generated_docstrings():

        @utils.auto_docstring(checkpoint="a/b")
        @utils.auto_docstring
        class Config:
            """As written."""

        raise ImportError
    assert Config.__doc__ == "As written." and utils.auto_docstring is usual


@pytest.mark.slow
def test_a_config_is_read_and_checked_without_the_image_modules_which_import_whole_afterwards():
    script = """
import sys, pytest, torch
from paceline.startup import for_reading_a_config

with for_reading_a_config():
    from transformers import LlamaConfig
    from transformers.utils.type_validators import activation_fn_key, padding_validator
activation_fn_key("silu")
padding_validator("longest")
assert not {"torch._dynamo", "transformers.activations", "transformers.image_utils"} & sys.modules.keys()
assert LlamaConfig().initializer_range == 0.02
with pytest.raises(Exception, match="initializer_range"):
    LlamaConfig(initializer_range=2.0)

from transformers.utils import type_validators
assert "silu" in type_validators.ACT2FN
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not done.returncode, done.stderr


@pytest.mark.slow
def test_validators_that_import_more_than_the_stand_ins_have_load_as_usual():
    script = """
from paceline import startup

del startup.VALIDATORS_IMPORTS["transformers.video_utils"].VideoMetadataType
with startup.for_reading_a_config():
    from transformers.utils import type_validators
assert "silu" in type_validators.ACT2FN
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert not done.returncode, done.stderr


@pytest.mark.parametrize(
    ("cores", "may_write", "compiles"), [(4, True, True), (2, True, False), (4, False, False)]
)
def test_missing_bytecode_is_compiled_once_if_there_are_cores(
    tmp_path, monkeypatch, cores, may_write, compiles
):
    wanted, unwanted = tmp_path / "large/nn.py", tmp_path / "large/torch/testing/cases.py"
    unwanted.parent.mkdir(parents=True)
    for source in (tmp_path / "large/__init__.py", wanted, unwanted):
        source.touch()
    runs = []
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", not may_write)
    monkeypatch.setattr(startup, "COMPILED_AHEAD", ("large", "not_installed"))
    monkeypatch.setattr(startup, "available_cores", lambda: cores)
    monkeypatch.setattr(
        startup, "Thread", lambda target, daemon: SimpleNamespace(start=lambda: runs.append(target()))
    )
    startup.compile_bytecode_ahead()
    startup.compile_bytecode_ahead()
    assert len(runs) == Path(cache_from_source(wanted)).exists() == compiles
    assert not Path(cache_from_source(unwanted)).exists()


def test_all_distributions_are_listed_only_for_a_package_with_another_name(monkeypatch):
    listings = []
    monkeypatch.setattr(metadata, "packages_distributions", lambda: listings.append(1) or {"PIL": ["pillow"]})
    with with_distributions_on_demand():
        distributions = metadata.packages_distributions()
    assert distributions.get("torch") == ["torch"] and not listings
    assert distributions.get("PIL") == ["pillow"] and distributions.get("absent", []) == []
    assert len(listings) == 1 and metadata.packages_distributions() == {"PIL": ["pillow"]}
