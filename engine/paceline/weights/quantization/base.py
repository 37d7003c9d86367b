"""The base class of checkpoint formats."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from paceline.config import ConfigError
from paceline.weights.quantization.online import OnlineQuantizer
from paceline.weights.source import Source
from paceline_kernels.quant.layout import Quantized

# What the kernels can read: the shapes of a scale's block, and the numbers of inputs that share a scale.
BLOCK_SHAPES = [128, 128], [64, 64], [32, 32]
GROUP_SIZES = tuple(1 << power for power in range(4, 13))


class Format(ABC):
    """One way to store quantised matrices, which it unpacks into the `Quantized` layout.

    It is built from the config's `quantization_config` before any weights download, and may refuse it then.
    """

    aliases: ClassVar[tuple[str, ...]] = ()  # other values of --quantization that mean this format
    # Quantises the random weights of --load-format dummy to about this format's size and speed.
    dummy_quantizer: OnlineQuantizer | None = None

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    @abstractmethod
    def read(self, layer: Source, *shape: int) -> Quantized | None:
        """Return the matrix [outputs, inputs] whose tensors lie under `layer`, or None if it is unquantised.

        `shape` is that of the whole matrix. Under tensor parallelism a format may save time by reading
        only the codes of `layer.sharded_shape`; whatever it leaves whole is sliced afterwards.
        """

    def checked_setting(
        self,
        name: str,
        *,
        allowed: tuple[Any, ...],
        default: Any = None,
        within: dict[str, Any] | None = None,
    ) -> Any:
        """Return a setting, or refuse its value. It is read from `within`, or else from the top level."""
        value = (self.settings if within is None else within).get(name, default)
        if value not in allowed:
            raise ConfigError(
                f"{self.settings['quant_method']} with {name} {value} is not supported; "
                f"paceline reads {', '.join(map(str, allowed))}"
            )
        return value
