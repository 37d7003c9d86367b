"""Raw records, from which every figure is derived: one compressed file for each pass of each cell.

A *cell* is one test, with one value for each swept setting, on one engine. A *pass* is one repeat of a cell.
"""

import hashlib
import lzma
import re
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import msgspec
import numpy as np
from pydantic import AliasPath, BaseModel, Field, ValidationError, model_validator

from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import write_whole
from paceline_bench.results.remarks import Remark
from paceline_bench.results.request_columns import TIMES, Requests

QUALITY_TYPES = ("accuracy", "tool_calls", "fidelity")
"""The types of row that measure how right an engine is, and not how fast."""
CHAT_ENDPOINTS = ("chat", "responses", "messages")
"""The endpoints that take a conversation, and apply the model's chat template."""
GENERATING = ("completions", *CHAT_ENDPOINTS)
"""The endpoints that stream generated tokens."""
DTYPES = {
    alias: names[0]
    for names in (
        ("float32", "float", "fp32", "f32"),
        ("float16", "half", "fp16", "f16"),
        ("bfloat16", "bf16"),
    )
    for alias in names
}
"""PyTorch's name for each spelling that servers use."""


class ServerFacts(BaseModel):
    """How a server was started, and what it reported about itself."""

    kind: str = ""
    version: str | None = None
    served_name: str | None = None
    device: str | None = None
    dtype: str | None = None
    quantization: str | None = None
    work_settings: dict[str, Any] = {}
    """The settings that change the work, as they were applied, under vLLM's names."""
    kv_cache_tokens: int | None = None
    max_model_len: int | None = None
    """The most tokens in a prompt and its reply, if that is known."""
    synthetic_acceptance_length: float | None = None
    """Set if it accepts drafts at a fixed rate, for timing only. Its output is then not the model's."""
    speculates: bool = False
    """Whether its flags ask for speculative decoding."""
    ready_s: float | None = None
    """Seconds from its launch to its first generated token."""
    gpus: int = 1
    """How many GPUs it uses: 0 on a CPU."""
    command: list[str] | None = None
    env: dict[str, str] = {}
    parts: dict[str, list[str]] = {}
    """The commands of its other processes."""
    node: str | None = None
    """The address of the cluster's node that it ran on."""
    url: str | None = None
    log: str | None = None
    """Relative to the run's folder. Each start of a server has a log of its own."""

    @property
    def standard_dtype(self) -> str | None:
        return DTYPES.get((self.dtype or "").lower(), self.dtype)

    @property
    def precision(self) -> str:
        """As a label says it, such as "bfloat16 with fp8". It is empty if the server said nothing."""
        kv_cache = self.work_settings.get("kv_cache_dtype")
        parts = (
            self.standard_dtype,
            self.quantization,
            kv_cache not in (None, "auto") and f"{kv_cache} KV cache",
        )
        return " with ".join(part for part in parts if part)

    @property
    def acceptance_label(self) -> str:
        """What must stand beside every figure of a server with synthetic acceptance. Otherwise empty."""
        length = self.synthetic_acceptance_length
        return "" if length is None else f"synthetic acceptance {length:g}"


class CellInfo(BaseModel):
    """What identifies a cell, and the settings that its metrics depend on."""

    id: str
    case: str
    """The id without the engine. Every cell of one case is sent the same requests."""
    engine: str
    """The engine's name, with the values of its sweep."""
    test_name: str
    type: str
    model: str
    endpoint: str | None = None
    swept: dict[str, Any] = {}
    """Its qps, concurrency, batch_size and lengths, even where the suite gave only one value."""
    headline: list[str] = []
    slo: dict[str, float] = {}
    price_per_hour: float | None = None


class Sample(BaseModel):
    """One timed reply. Its prompt is kept only if the run has a fidelity test, which checks the reply."""

    prompt: str | None = None
    prompt_token_ids: list[int] | None = None
    output_text: str
    output_token_ids: list[int] | None = None
    greedy: bool = True


class ClientFacts(BaseModel):
    """How the load client sent a pass, and what that cost it."""

    processes: int = 1
    cpu_share: float = 0
    """The CPU use of the busiest process, where 1 is a whole core."""
    peak_memory_mib: float = 0
    connect_s: float = 0
    """How long a connection took to open before the load began."""
    prompts_as: Literal["token_ids", "text"] = "token_ids"
    cache_policy: Literal["fresh", "shared_prefixes", "repeated"] = "fresh"
    forced_length: bool = False
    reports_cached_tokens: bool = True
    sends_sessions: bool = False
    """Its workload's sessions may have more than one turn."""


class Window(NamedTuple):
    """The steady part of a pass of fixed duration, in seconds from its start."""

    from_s: float
    to_s: float

    def holds(self, times: np.ndarray) -> np.ndarray:
        return (self.from_s <= times) & (times <= self.to_s)


class Timeline(BaseModel):
    """What the server said of its load while a pass was timed. Each list has one entry for each sample."""

    time_s: list[float] = []
    """On the same axis as the requests' times."""
    running: list[float | None] = []
    waiting: list[float | None] = []
    kv_cache_usage: list[float | None] = []
    """From 0 to 1."""


class PassInfo(BaseModel):
    """Everything that a record stores besides its requests."""

    version: Literal[2] = 2
    cell: CellInfo
    repeat: int = 0
    server: ServerFacts = ServerFacts()
    client: ClientFacts | None = None
    skipped: str | None = None
    """Why the pass was not run."""
    server_failed: bool = False
    """The server did not start, died or stopped answering; `--resume` tries such a pass again."""
    problems: list[Remark] = []
    notes: list[Remark] = []
    error_messages: dict[str, str] = {}
    """The first message for each cause of failure."""
    measured: dict[str, Any] = {}
    """The figures that do not follow from the requests: memory, energy, a capacity, an accuracy."""
    samples: list[Sample] = []
    window: Window | None = None
    """Set for a pass of fixed duration."""
    timeline: Timeline | None = None

    @model_validator(mode="before")
    @classmethod
    def _migrate_version_1(cls, stored: Any) -> Any:
        """Version 1 stored problems and notes as bare sentences."""
        if not isinstance(stored, dict) or stored.get("version") != 1:
            return stored
        return (
            stored
            | {"version": 2}
            | {
                key: [Remark.from_version_1(str(each)) for each in stored.get(key, [])]
                for key in ("problems", "notes")
            }
        )


@dataclass
class Record:
    info: PassInfo
    requests: Requests | None = field(default=None, repr=False)


def file_stem(name: str) -> str:
    """Return a safe file name, which is different for different names."""
    readable = re.sub(r"[^A-Za-z0-9=.]+", "-", name)[:100].strip("-.")
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def record_path(folder: Path, cell_id: str, repeat: int) -> Path:
    return folder / "records" / f"{file_stem(cell_id)}.{repeat}.xz"


Stored = TypeVar("Stored", bound=BaseModel)


def parse_stored(data: bytes, model: type[Stored], path: Path) -> Stored:
    """Parse the JSON of a stored file, or raise `BadInput` if it is damaged or of a later version."""
    try:
        return model.model_validate_json(data)
    except ValidationError as error:
        faults = {".".join(map(str, each["loc"])): each for each in error.errors()}
    if "version" in faults:  # Checked first, since a later format would be refused for its new keys.
        version, latest = faults["version"]["input"], model.model_fields["version"].default
        if isinstance(version, int | float) and version > latest:
            raise BadInput(
                f"{path} has version {version}, and this paceline reads {latest}: upgrade paceline"
            )
    where, fault = next(iter(faults.items()))
    raise BadInput(f"{path} is damaged: {where or 'its text'}: {fault['msg']}")


def write_record(folder: Path, record: Record) -> None:
    """Write a line of JSON for the pass, another for the requests' columns, and then the gaps as bytes."""
    parts = [record.info.model_dump_json().encode()]
    if record.requests is not None:
        columns = vars(record.requests) | {name: getattr(record.requests, name).round(6) for name in TIMES}
        microseconds = np.clip(np.rint(columns.pop("gaps").astype(float) * 1e6), 0, 2**32 - 1).astype("<u4")
        parts.append(msgspec.json.encode({name: column.tolist() for name, column in columns.items()}))
        # Integers split into byte planes compress three times as well as floats.
        parts.append(microseconds.view(np.uint8).reshape(-1, 4).T.tobytes())
    path = record_path(folder, record.info.cell.id, record.info.repeat)
    write_whole(path, lzma.compress(b"\n".join(parts), preset=1))


def _requests(line: bytes, planes: bytes) -> Requests:
    stored = msgspec.json.decode(line)
    stored["gaps"] = np.frombuffer(planes, np.uint8).reshape(4, -1).T.copy().view("<u4").ravel() / 1e6
    names = (column.name for column in fields(Requests) if column.name in stored)
    return Requests(**{name: np.asarray(stored[name], float if name in TIMES else None) for name in names})


def read_record(path: Path) -> Record:
    try:
        head, *rest = lzma.decompress(path.read_bytes()).split(b"\n", 2)
        return Record(parse_stored(head, PassInfo, path), _requests(*rest) if rest else None)
    except BadInput:
        raise
    except (lzma.LZMAError, msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
        raise BadInput(f"{path} is damaged: {error}") from None


def passes_of(test_type: str, repeats: int) -> int:
    """Return how many passes a cell of this type has. Only timed tests are repeated."""
    return 1 if test_type in QUALITY_TYPES else repeats


class _PlannedPasses(BaseModel):
    """The part of `run.json` that says which records a run has."""

    version: Literal[1] = 1
    cells: list[CellInfo]
    repeats: int = Field(validation_alias=AliasPath("run", "suite", "repeats"))


def read_records(folder: Path) -> list[Record]:
    """Read the finished passes of the cells that `run.json` lists, by cell id and then by repeat.

    Any other file in `records/`, such as a copy that a file manager left, is not part of the run.
    """
    if not (manifest := folder / "run.json").exists():  # Results converted from vLLM's have no records.
        return []
    planned = parse_stored(manifest.read_bytes(), _PlannedPasses, manifest)
    paths = (
        record_path(folder, cell.id, repeat)
        for cell in sorted(planned.cells, key=lambda cell: cell.id)
        for repeat in range(passes_of(cell.type, planned.repeats))
    )
    return [read_record(path) for path in paths if path.exists()]
