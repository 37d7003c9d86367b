"""Prefill/decode disaggregation: a decode instance fetches a prompt's KV blocks from a prefill instance.

The blocks pass from one instance's host cache to the other's, so to the scheduler they are a prefix hit.
"""

from paceline.core.disaggregation.decode import DecodeEngineCore
from paceline.core.disaggregation.prefill import PrefillEngineCore
from paceline.core.disaggregation.settings import read_kv_transfer_config

ENGINE_CORES_BY_ROLE: dict[str, type[PrefillEngineCore | DecodeEngineCore]] = {
    "kv_producer": PrefillEngineCore,
    "kv_consumer": DecodeEngineCore,
}

__all__ = ["ENGINE_CORES_BY_ROLE", "read_kv_transfer_config"]
