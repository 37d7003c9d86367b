"""OLD NAMES."""

from paceline_kernels.attention.tiles import attention_planner, attention_tiles
from paceline_kernels.gemm.tiles import ROW_BUCKETS

__all__ = ["ROW_BUCKETS", "attention_planner", "attention_tiles"]
