"""Launching kernels, and compiling them in the background."""

import threading
from types import SimpleNamespace

import pytest
import torch

from paceline_kernels.launch import compile_in_background, launch


class OneModuleDriver:
    """Imports launchers as Triton 3.6 does: into one module, where the last import wins."""

    def __init__(self, kernels):
        self.together = threading.Barrier(kernels, timeout=30)
        self.built = set()

    def launcher_cls(self, src, metadata):
        self.module = src
        if src not in self.built:
            self.together.wait()  # passes only if the launchers are built side by side
            self.built.add(src)
        return self.module


class Compiled:
    def __init__(self, src, driver):
        self.src, self.metadata, self.driver, self.launcher = src, None, driver, None

    @property
    def run(self):
        self.launcher = self.driver.launcher_cls(self.src, self.metadata)
        return self.launcher


def test_launchers_built_side_by_side_are_not_swapped(monkeypatch):
    triton = pytest.importorskip("triton")
    names = ["attention", "gemm", "norm"]
    driver = OneModuleDriver(len(names))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr("paceline_kernels.launch.is_hopper", lambda: False)
    kernels = [Compiled(name, driver) for name in names]
    with compile_in_background():
        for kernel in kernels:
            launch(SimpleNamespace(run=lambda kernel=kernel, **options: kernel), (1,))
    assert [kernel.launcher for kernel in kernels] == names


@pytest.mark.parametrize(
    ("hopper", "pdl", "dependent"), [(True, True, True), (True, False, False), (False, True, False)]
)
def test_a_barrier_is_an_ordinary_launch(monkeypatch, hopper, pdl, dependent):
    monkeypatch.setattr("paceline_kernels.launch.is_hopper", lambda: hopper)
    given = {}
    launch(SimpleNamespace(run=given.update), (1,), pdl=pdl, x=3)
    assert given == {"grid": (1,), "warmup": False, "HOPPER": hopper, "launch_pdl": dependent, "x": 3}
