"""The contents of `summary.json` and `run.json`."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, model_validator

from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import write_whole
from paceline_bench.results.headlines import Metric, value_of
from paceline_bench.results.metrics import pooled_rates
from paceline_bench.results.recommendation import Recommendation
from paceline_bench.results.records import CellInfo, ServerFacts, Stored, parse_stored
from paceline_bench.results.remarks import Remark


class Score(BaseModel):
    """How to read one metric of an accuracy test."""

    interval: tuple[Any, Any] | None
    higher_is_better: bool


class Row(CellInfo):
    """One cell over all its repeats. Swept values and metrics are further top-level keys."""

    model_config = ConfigDict(extra="allow")

    timed: Literal["http", "in_process"] = "http"
    """Where it was timed. vLLM's offline benchmarks time in process, and do not compare with HTTP."""
    status: Literal["ok", "invalid", "skipped"]
    valid: bool
    problems: list[str] = []
    notes: list[str] = []
    remarks: list[Remark] = []
    """Every problem and note with its code and details. `problems` and `notes` hold only their texts."""
    server: ServerFacts = ServerFacts()
    repeats: list[dict[str, Any]] = []
    """Each repeat's own metrics, and the number of the server's `start` that it ran on."""

    @property
    def metrics(self) -> dict[str, Any]:
        return {key: value for key, value in (self.model_extra or {}).items() if key not in self.swept}

    @property
    def num_judged(self) -> int:
        """How many requests `slo_attainment` rests on. An older summary has only `completed`."""
        return self.metrics.get("slo_requests", self.metrics.get("completed", 0))

    @property
    def mean_lengths(self) -> dict[str, float]:
        """Its tokens a request, by what they are of. `vllm bench throughput` gives only their sum."""
        metrics, found = self.metrics, {}
        completed = value_of(metrics, "completed")
        for what, side in (("prompt", "input"), ("output", "output"), ("prompt and output", "num")):
            # A steady window's totals hold parts of requests, so they serve only a converted row.
            if (mean := value_of(metrics, f"mean_{side}_len")) is not None:
                found[what] = mean
            elif completed and (total := value_of(metrics, f"total_{side}_tokens")) is not None:
                found[what] = total / completed
        return found

    @property
    def shown_score(self) -> Score:
        """The interval and direction of the metric whose value `score` holds."""
        return Score(**self.metrics["scores"][self.metrics["score_metric"]])

    @property
    def described_score(self) -> Metric:
        return Metric(self.metrics["score_metric"], "", self.shown_score.higher_is_better)

    def add_note(self, note: Remark) -> None:
        self.notes.append(note.text)
        self.remarks.append(note)

    @model_validator(mode="before")
    @classmethod
    def _migrate_release_0_1(cls, stored: Any) -> Any:
        """Release 0.1.0 stored no `remarks`, and a rate over several repeats as the mean of their rates."""
        if not isinstance(stored, dict) or "remarks" in stored:
            return stored
        try:
            sentences = [*stored.get("problems", []), *stored.get("notes", [])]
            migrated = stored | {"remarks": list(map(Remark.from_version_1, sentences))}
            repeats = stored.get("repeats", [])
            rates = pooled_rates(repeats) if len(repeats) > 1 else {}
            return migrated | {key: rate for key, rate in rates.items() if (stored.get(key) or 0) > 0}
        except (TypeError, AttributeError):  # The validation of the fields will name the damage.
            return stored

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.valid != (self.status == "ok"):
            raise ValueError("valid must be true exactly when status is ok")
        if self.metrics.keys() & {"score", "score_metric"} and not self._has_whole_score():
            raise ValueError("a score needs its value, its score_metric, and that metric's entry in scores")
        return self

    def _has_whole_score(self) -> bool:
        try:
            return bool(self.shown_score) and (
                not self.valid or isinstance(self.metrics["score"], int | float)
            )
        except (KeyError, TypeError, ValueError):
            return False


def status_fields(problems: list[Remark], notes: list[Remark], skipped: bool = False) -> dict[str, Any]:
    """Return the fields of a `Row` that follow from its problems and notes."""
    status = "invalid" if problems else "skipped" if skipped else "ok"
    return {
        "status": status,
        "valid": status == "ok",
        "problems": [problem.text for problem in problems],
        "notes": [note.text for note in notes],
        "remarks": problems + notes,
    }


def group_rows(rows: Iterable[Row], key: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(key(row), []).append(row)
    return groups


def by_case(rows: Iterable[Row]) -> dict[str, list[Row]]:
    return group_rows(rows, lambda row: row.case)


def by_test(rows: Iterable[Row]) -> dict[str, list[Row]]:
    return group_rows(rows, lambda row: row.test_name)


class Gpu(BaseModel):
    name: str
    memory_mib: int


class Hardware(BaseModel):
    cpu: str = ""
    cores: int = 0
    memory_gib: float = 0
    gpus: list[Gpu] = []
    driver: str | None = None
    platform: str = ""

    @property
    def short_text(self) -> str:
        cores = f"{self.cores} cores of {self.cpu}" if self.cores else "unknown hardware"
        return ", ".join(dict.fromkeys(gpu.name for gpu in self.gpus)) or cores

    def is_like(self, other: "Hardware") -> bool:
        """Compare everything but the memory, which like machines report slightly differently."""
        return self == other.model_copy(update={"memory_gib": self.memory_gib})


class Provenance(BaseModel):
    """When, where and from what a run was made."""

    name: str
    started: str
    """ISO 8601, in UTC."""
    command: str = ""
    commit: str | None = None
    hardware: Hardware = Hardware()
    versions: dict[str, str] = {}
    model_configs: dict[str, dict[str, Any]] = {}
    """Each model's config.json."""
    data_digests: dict[str, str] = {}
    """By test name, a digest of the contents of the files that the test reads."""
    prompt_seed: int = 0
    suite: dict[str, Any] = {}
    """The suite as it ran: with overrides applied, secrets removed and paths shortened."""

    def stored_test(self, name: str) -> dict[str, Any]:
        """Return the settings of one of the suite's tests. A run converted from vLLM's has none."""
        return next((test for test in self.suite.get("tests", []) if test.get("name") == name), {})


class Manifest(BaseModel):
    """`run.json`, written before the first cell: what the run is, and the cells it will have."""

    version: Literal[1] = 1
    run: Provenance
    cells: list[CellInfo]
    digests: dict[str, str] = {}
    """A digest of each key of the suite. `--resume` refuses a suite in which one has changed."""


class Summary(BaseModel):
    version: Literal[1] = 1
    run: Provenance
    rows: list[Row]
    recommendations: list[Recommendation] = []
    """One for each timed test, if the suite has a `goal`."""


def read_stored(path: Path, model: type[Stored]) -> Stored:
    try:
        return parse_stored(path.read_bytes(), model, path)
    except FileNotFoundError:
        raise BadInput(f"{path.parent} is not a run's folder: it has no {path.name}") from None


def as_run_folder(path: Path) -> Path:
    """Return the run's folder that a user named, perhaps by its `summary.json`."""
    folder = path.parent if path.name == "summary.json" else path
    if folder.is_file():
        raise BadInput(f"{folder} is a file, not a run's folder")
    return folder


def read_manifest(folder: Path) -> Manifest:
    return read_stored(folder / "run.json", Manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    write_whole(folder / "run.json", manifest.model_dump_json(indent=1).encode())


def read_summary(folder: Path) -> Summary:
    return read_stored(folder / "summary.json", Summary)
