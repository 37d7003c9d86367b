"""Disaggregated prefill. A decode instance asks a prefill instance for the blocks that a prompt lacks.

They pass from one host cache to the other, so to the scheduler they are an ordinary hit.
"""

from paceline.core.disaggregation.decode import DecodeLoop
from paceline.core.disaggregation.prefill import PrefillLoop
from paceline.core.disaggregation.settings import Pairing, read_pairing

LOOPS: dict[str, type[PrefillLoop | DecodeLoop]] = {"kv_producer": PrefillLoop, "kv_consumer": DecodeLoop}

__all__ = ["LOOPS", "Pairing", "read_pairing"]
