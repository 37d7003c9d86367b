"""Copies between the host and the device that do not make the host wait."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, beside: Tensor) -> Tensor:
    """Copy an array to the device of `beside`, without waiting for that device."""
    tensor = torch.from_numpy(array)
    return (
        tensor.pin_memory().to(beside.device, non_blocking=True)
        if beside.is_cuda
        else tensor.to(beside.device)
    )


def download(tensor: Tensor) -> Callable[[], np.ndarray]:
    """Start copying a tensor to the host. Return a function that waits for the copy and returns it."""
    copy = tensor.to("cpu", non_blocking=True)
    done = torch.cuda.current_stream().record_event() if tensor.is_cuda else None

    def wait() -> np.ndarray:
        if done:
            done.synchronize()
        return copy.numpy()

    return wait
