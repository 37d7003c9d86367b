"""LayerNorm, for the families that came before RMSNorm."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from paceline.weights.source import Source


def load_layer_norm(source: Source, size: int, eps: float) -> Callable[[Tensor], Tensor]:
    names = ("gamma", "beta") if "weight" not in source and "gamma" in source else ("weight", "bias")
    weight, bias = (source.tensor(name, size) for name in names)
    return partial(F.layer_norm, normalized_shape=(size,), weight=weight, bias=bias, eps=eps)
