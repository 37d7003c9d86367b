"""`--kv-transfer-config`, under vLLM's keys."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from paceline.config import convert_settings


class ExtraConfig(Struct, frozen=True, forbid_unknown_fields=True):
    timeout_s: Annotated[float, Meta(gt=0, le=3600)] = 30


class KVTransferConfig(Struct, frozen=True, forbid_unknown_fields=True):
    kv_role: Literal["kv_producer", "kv_consumer"]
    # Where the producer listens.
    kv_ip: str = "127.0.0.1"
    kv_port: Annotated[int, Meta(ge=1, le=65535)] = 14579
    # The producer serves only a consumer that has one of its keys. The server fills in its `--api-key`.
    api_key: list[Annotated[str, Meta(min_length=1)]] = []
    kv_load_failure_policy: Literal["recompute"] = "recompute"
    kv_connector_extra_config: ExtraConfig = ExtraConfig()
    # These choose or tune vLLM's transport, and are ignored.
    kv_connector: Any = None
    kv_buffer_device: Any = None
    kv_buffer_size: Any = None
    kv_rank: Any = None
    kv_parallel_size: Any = None
    engine_id: Any = None

    @property
    def address(self) -> str:
        host = f"[{self.kv_ip}]" if ":" in self.kv_ip else self.kv_ip
        return f"tcp://{host}:{self.kv_port}"


def read_kv_transfer_config(options: dict[str, Any]) -> KVTransferConfig:
    return convert_settings(options, KVTransferConfig, "kv_transfer_config", strict=False)
