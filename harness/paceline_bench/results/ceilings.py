"""`ceilings.json`: the memory bandwidth and the GEMM rate that were measured on a run's machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from paceline_bench.outputs.files import write_whole
from paceline_bench.results.records import ServerFacts
from paceline_bench.results.rows import Provenance, read_stored

Device = Literal["cpu", "cuda"]


@dataclass(frozen=True)
class Ceilings:
    name: str
    bytes_per_s: float  # of a stream that only reads, as a forward pass does; a copy is slower
    flops_per_s: float
    matmul_bytes: int  # the size of one element of the GEMM that was timed
    disturbed: bool = False  # other programs held the cores, so the true ceilings are higher


class StoredCeilings(BaseModel):
    version: Literal[1] = 1
    devices: dict[str, Ceilings] = {}
    failures: dict[str, str] = {}
    """Why a device could not be measured."""


def read_ceilings(folder: Path) -> StoredCeilings:
    path = folder / "ceilings.json"
    return read_stored(path, StoredCeilings) if path.exists() else StoredCeilings()


def write_ceilings(folder: Path, stored: StoredCeilings) -> None:
    write_whole(folder / "ceilings.json", stored.model_dump_json(indent=1).encode())


def device_of(server: ServerFacts, run: Provenance) -> Device | None:
    """Return the device that a server ran on, or None if it was given by URL and may be elsewhere."""
    device = server.device or ("cuda" if run.hardware.gpus else "cpu")
    known: dict[str, Device] = {"cpu": "cpu", "cuda": "cuda"}
    return known.get(device.partition(":")[0]) if server.command else None
