"""Linear layers: the calling convention, one module for each way to compute one, and their loading."""

from paceline.layers.linear.base import Linear
from paceline.layers.linear.loading import linear_from, load_linear

__all__ = ["Linear", "linear_from", "load_linear"]
