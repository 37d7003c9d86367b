"""Load RMSNorm and LayerNorm."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from paceline.weights.source import Source
from paceline_kernels.norm import Norm


def load_rms_norm(source: Source, size: int, eps: float) -> Norm:
    """Load an RMSNorm as data, which a linear layer or `ops.rms_norm` then applies."""
    return Norm(source.tensor("weight", size), eps)


def load_gemma_rms_norm(source: Source, size: int, eps: float) -> Norm:
    """Load an RMSNorm that multiplies by `1 + weight`. The sum stays float32: 16 bits would round it."""
    weight = source.fill(source.empty(size).float(), "weight")
    return Norm(source.derive(torch.add, weight, 1), eps)


def load_layer_norm(source: Source, size: int, eps: float) -> Callable[[Tensor], Tensor]:
    """Load a LayerNorm as a function. Early BERT checkpoints call its tensors gamma and beta."""
    names = ("gamma", "beta") if "weight" not in source and "gamma" in source else ("weight", "bias")
    weight, bias = (source.tensor(name, size) for name in names)
    return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)
