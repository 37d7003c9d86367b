"""What shortens a start must leave the caller's process as it was, and never fail the start."""

import gc

import pytest
import torch

from paceline.config import EngineConfig
from paceline.startup import gc_paused, preparing_triton, without_generated_docstrings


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
