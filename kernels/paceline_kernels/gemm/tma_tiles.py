"""Which GEMMs `tma_gemm.cu` takes, and with which tile."""

from functools import cache
from typing import NamedTuple

from paceline_kernels.gpu import H100, current_gpu
from paceline_kernels.launch import ceil_div

_MAX_STAGES = 8


class TmaTile(NamedTuple):
    block_m: int  # a multiple of 32
    block_n: int  # 64 for each consumer warpgroup, of which the last may have 32 or 16
    cluster_size: int = 1  # blocks that share their tokens
    split_k: int = 1
    blocks_per_sm: int = 1  # two let the next GEMM fetch its weights while this one runs

    @property
    def num_consumers(self) -> int:
        return ceil_div(self.block_n, 64)

    @property
    def store_m(self) -> int:
        """The tokens of one store. Short ones make room for another stage."""
        return 32 if self.block_m % 64 or self.num_consumers == 3 or self.blocks_per_sm > 1 else 64

    def stages_and_shared_bytes(self, is_fp8: bool) -> tuple[int, int]:
        stage = 128 * (self.block_m + self.block_n) + 16
        epilogue = self.num_consumers * (256 * self.store_m + 4 * self.block_m * is_fp8) + 64
        limit = (H100.shared_memory + 1024) // self.blocks_per_sm - 1024  # the system takes 1 KiB a block
        num_stages = min((limit - epilogue) // stage, _MAX_STAGES)
        return num_stages, num_stages * stage + epilogue

    def num_threads(self) -> int:
        """Count a warp for the producer, or a warpgroup if the consumers need its registers."""
        needs_registers = self.num_consumers > 1 and self.block_m >= 128 and self.blocks_per_sm == 1
        return 128 * self.num_consumers + (128 if needs_registers else 32)

    def num_blocks(self, m: int, n: int) -> int:
        """Return how many cover the output with one tile each, in whole clusters."""
        clusters = ceil_div(m, self.block_m) * ceil_div(n, self.block_n * self.cluster_size)
        return clusters * self.cluster_size * self.split_k


# Up to so many tokens a GEMM is bound by reading its weights, which Triton's kernels do as fast.
MAX_TRITON_TOKENS = 32
_TILES = (
    *(TmaTile(64, 64), TmaTile(64, 128), TmaTile(96, 128), TmaTile(128, 128)),
    *(TmaTile(128, 192), TmaTile(192, 128), TmaTile(256, 128)),
)
# Loading one row of either operand costs as much as computing this many elements of the output tile.
_LOAD_COST = 64


@cache
def tma_tile(m: int, n: int) -> TmaTile:
    """Return the tile whose waves over the multiprocessors cost least."""
    num_sms = current_gpu().num_sms

    def cost(tile: TmaTile) -> int:
        one_wave = tile.block_m * tile.block_n + _LOAD_COST * (tile.block_m + tile.block_n)
        return ceil_div(tile.num_blocks(m, n), num_sms) * one_wave

    tile = min(_TILES, key=cost)
    return tile._replace(cluster_size=2) if tile.num_blocks(m, n) > num_sms else tile
