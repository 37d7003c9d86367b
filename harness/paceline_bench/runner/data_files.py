"""Fingerprints the data that a suite's tests read, so that all passes of a run get the same prompts."""

import glob
import hashlib
from functools import lru_cache
from pathlib import Path

from paceline_bench.errors import BadInput
from paceline_bench.suite.base import BaseTest
from paceline_bench.suite.workload import RECORDED_SESSIONS
from paceline_bench.userfiles import MAX_FILE_BYTES
from paceline_bench.workloads.session_files import session_files
from paceline_bench.workloads.texts import hub_prompts

FOLDER_CONTENTS = (".wav", ".yaml", ".yml", ".py")
"""What a test reads from a folder: audio clips, or lm-eval tasks. The folder may also hold the run itself."""


def data_digest(test: BaseTest) -> str | None:
    """Return a digest of the data that a test reads, or None if it reads none."""
    load = test.load()
    files_in = session_files if load and load.workload.dataset in RECORDED_SESSIONS else _files_in
    parts = [_file_digest(file) for path in test.input_files() for file in files_in(path) if file.is_file()]
    if load and load.workload.name and not parts:  # A data set on the hub has no file, so its rows count.
        parts = [repr(hub_prompts(load.workload, load.workload.num_prompts))]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:12] if parts else None


def require_same_data(test: BaseTest, digests: dict[str, str]) -> None:
    """Raise `BadInput` unless a test's data has the digest that the run stored under the test's name."""
    if data_digest(test) == digests.get(test.name):
        return
    data = ", ".join(map(str, test.input_files())) or "its data set"
    if test.name not in digests:
        raise BadInput(f"test {test.name}: the run has no digest of {data} to check it by; start a new run")
    raise BadInput(
        f"test {test.name}: {data} has changed since the run began, so its engines would get different "
        "prompts. Restore it and use --resume, or start a new run"
    )


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    # Unlike `Path.glob`, this leaves out hidden files and folders, such as `._clip.wav` and `.venv`.
    names = sorted(glob.glob("**", root_dir=path, recursive=True))  # noqa: PTH207
    files = (path / name for name in names if name.lower().endswith(FOLDER_CONTENTS))
    return [file for file in files if file.is_file()]


def _file_digest(path: Path) -> str:
    status = path.stat()
    if status.st_size > MAX_FILE_BYTES:  # The test will refuse it.
        return "too large"
    return _hash_file(path, version=(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=100_000)
def _hash_file(path: Path, version: object) -> str:
    """`version` is part of the cache's key, so a file is read again only after it has been written."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
