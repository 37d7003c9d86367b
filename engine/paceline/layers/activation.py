"""The gated activations that the kernels implement, by their names in transformers' configs."""

from paceline.config import ConfigError
from paceline_kernels.activation import Activation

ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def get_activation(name: str) -> Activation:
    if name not in ACTIVATIONS:
        raise ConfigError(f"the activation {name} is not supported")
    return ACTIVATIONS[name]
