"""Linear layers. `base` has their calling convention, `loading` builds them, and the rest implement them."""

from paceline.layers.linear.base import Linear
from paceline.layers.linear.loading import load_linear, load_row_parallel_linear, make_linear

__all__ = ["Linear", "load_linear", "load_row_parallel_linear", "make_linear"]
