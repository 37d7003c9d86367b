"""Which GEMMs `tma_gemm.cu` takes, and with which tile."""

from functools import cache
from typing import NamedTuple

from paceline_kernels.gpu import H100, current_gpu
from paceline_kernels.launch import ceil_div


class TmaTile(NamedTuple):
    block_m: int  # a multiple of 32
    block_n: int  # 64 for each consumer warpgroup
    cluster_size: int = 1  # blocks that share their tokens
    max_stages: int = 8

    @property
    def store_m(self) -> int:
        """The tokens of one store. Three consumers have room for one more stage if theirs are short."""
        return 32 if self.block_m % 64 or self.block_n == 192 else 64

    @property
    def num_stages(self) -> int:
        return min((H100.shared_memory - self._epilogue_bytes) // self._stage_bytes, self.max_stages)

    @property
    def shared_bytes(self) -> int:
        return self.num_stages * self._stage_bytes + self._epilogue_bytes

    @property
    def _stage_bytes(self) -> int:
        return 128 * (self.block_m + self.block_n) + 16

    @property
    def _epilogue_bytes(self) -> int:
        return self.block_n // 64 * (2 * 128 * self.store_m + 4 * self.block_m)

    def num_blocks(self, m: int, n: int) -> int:
        """Return how many tiles cover the output, in whole clusters."""
        return ceil_div(m, self.block_m) * ceil_div(n, self.block_n * self.cluster_size) * self.cluster_size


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
