"""Choose the tiles of Gated DeltaNet's kernels."""

from typing import NamedTuple

from paceline_kernels.gpu import is_hopper


class DeltaNetTiles(NamedTuple):
    decode_warps: int = 8
    decode_registers: int = 128  # if set, a cap that lets more programs share a multiprocessor
    mixed_seqs: int = 64  # in a step with prefill, the sequences that the decode kernel takes at once
    conv_tokens: int = 32
    conv_warps: int = 4
    chunk: int = 64  # tokens; at most 128
    solve_warps: int = 4
    solve_registers: int = 0
    scan_rows: int = 64  # of one head's state, in one program
    scan_warps: int = 4
    scan_stages: int = 3
    scan_seqs: int = 16  # the prefills that are scanned at once


def delta_net_tiles(element_size: int) -> DeltaNetTiles:
    if element_size == 4:  # float32 has no tensor cores, and its large tiles spill
        return DeltaNetTiles(decode_registers=0, chunk=16, scan_rows=16, scan_stages=1)
    return DeltaNetTiles() if is_hopper() else DeltaNetTiles(scan_stages=2)
