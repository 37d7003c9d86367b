"""Choose the tiles and grids of the recurrent kernels."""

from typing import NamedTuple

from paceline_kernels.gpu import is_hopper
from paceline_kernels.launch import ceil_div
from paceline_kernels.recurrent.state import RecurrentBatch

MIXED_SEQS = 64  # the sequences that a kernel takes at once in a step with prefill


class DeltaNetTiles(NamedTuple):
    """The defaults were measured on an H100."""

    decode_warps: int = 4
    decode_registers: int = 0  # if set, a cap that lets more programs share a multiprocessor
    mixed_seqs: int = MIXED_SEQS
    conv_tokens: int = 8
    conv_warps: int = 2
    chunk: int = 32  # tokens, at most 128; 64 is faster on one long prompt, and slower on several
    solve_warps: int = 2
    solve_registers: int = 0
    scan_rows: int = 64  # of one head's state, in one program
    scan_warps: int = 4
    scan_stages: int = 3
    scan_seqs: int = 16  # the prefills that are scanned at once


def delta_net_tiles(element_size: int) -> DeltaNetTiles:
    if element_size == 4:  # float32 has no tensor cores, and its large tiles spill
        return DeltaNetTiles(chunk=16, scan_rows=16, scan_stages=1)
    return DeltaNetTiles() if is_hopper() else DeltaNetTiles(scan_stages=2)


def parallel_seqs(batch: RecurrentBatch, max_decode_len: int, mixed_seqs: int = MIXED_SEQS) -> int:
    """Return how many sequences a grid should take at once. Its programs loop over any others.

    A graph may be padded to far more sequences than it has, and even an idle program takes its turn.
    """
    likely = ceil_div(len(batch.positions), max_decode_len) if batch.decode_only else mixed_seqs
    return min(likely, len(batch.query_start_loc) - 1)
