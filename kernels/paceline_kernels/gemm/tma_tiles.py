"""The tiles of `tma_gemm.cu`."""

from typing import NamedTuple

from paceline_kernels.gpu import H100
from paceline_kernels.launch import ceil_div

_MAX_STAGES = 8


class TmaTile(NamedTuple):
    block_m: int  # 32, 64 or 128
    block_n: int  # 64 for each consumer warpgroup, of which the last may have 32 or 16
    split_k: int = 1

    @property
    def num_consumers(self) -> int:
        return ceil_div(self.block_n, 64)

    @property
    def store_m(self) -> int:
        """The tokens of one store. Short ones make room for another stage."""
        return 32 if self.block_m % 64 or self.num_consumers == 3 else 64

    def stages_and_shared_bytes(self, is_fp8: bool) -> tuple[int, int]:
        stage = 128 * (self.block_m + self.block_n) + 16
        epilogue = self.num_consumers * (256 * self.store_m + 4 * self.block_m * is_fp8) + 64
        num_stages = min((H100.shared_memory - epilogue) // stage, _MAX_STAGES)
        return num_stages, num_stages * stage + epilogue

    def num_threads(self) -> int:
        """Count a warp for the producer, or a warpgroup if the consumers need its registers."""
        needs_registers = self.num_consumers > 1 and self.block_m >= 128
        return 128 * self.num_consumers + (128 if needs_registers else 32)

    def num_blocks(self, m: int, n: int) -> int:
        """Return how many cover the output with one tile each."""
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n) * self.split_k


BLOCK_FP8_TILES = [TmaTile(block_m, block_n) for block_m in (32, 64, 128) for block_n in (64, 96, 128, 192)]


def tiles_for_16_bits(m: int) -> list[TmaTile]:
    """Return the tiles for a bucket, narrowest first. With more tokens cuBLAS is faster."""
    if m > 128:
        return []
    block_m = max(m, 32)
    return [TmaTile(block_m, 64, split_k=2), *(TmaTile(block_m, block_n) for block_n in (80, 96, 128, 192))]


def has_tma_shape(n: int, k: int) -> bool:
    """Return whether every operand's rows are whole 16 bytes, in FP8 and under a gated activation too."""
    return n % 16 == k % 16 == 0
