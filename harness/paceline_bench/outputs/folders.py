"""Gives each run a folder of its own: a new one or the one named, locked for as long as it is written."""

import fcntl
import glob
import itertools
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import datetime
from pathlib import Path

from paceline_bench.errors import BadInput
from paceline_bench.outputs.files import refuse_foreign_report

RUNS = Path("runs")
LOCK_FILE = ".bench.lock"
REPORTS = ("report.md", "report.html", "junit.xml")
_CELL = r".*-[0-9a-f]{6}"
# The names that `bench` writes in each subfolder of a run. Any other file there is the user's.
SUBFOLDER_FILES = {
    "records": _CELL + r"\.\d+\.xz",
    "samples": _CELL + r"\.json\.gz",
    "logs": _CELL + r"\.\d{6}-\d{6}\.log",
    "csv": r"(rows|requests|samples|ratios)\.csv",
    "plots": r"\d\d-[a-z0-9-]*\.(png|svg)",
}

_locked_here: ContextVar[frozenset[Path]] = ContextVar("locked_here", default=frozenset())


@contextmanager
def run_folder(out: Path | None, name: str, resume: bool = False) -> Iterator[Path]:
    """Lock and yield the folder of a run: `out`, or else a new `runs/NAME-TIME`.

    With `resume` and no `out`, it is the latest folder of that name. A folder that was made here is
    removed again if nothing gets written to it.
    """
    stem = re.sub(r"[^\w.]+", "-", name).strip("-.")
    is_new = not (out.exists() if out else resume)
    folder = out or (_latest_folder(stem) if resume else _new_folder(stem))
    try:
        with lock_folder(folder):
            yield folder
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Keep other processes and threads from writing to `folder`, or raise `BadInput` if one is doing so.

    The holder may lock it again. The system releases the lock of a process that is killed.
    """
    if folder.resolve() in _locked_here.get():
        yield
        return
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file, and a run needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder.resolve() / LOCK_FILE
    with path.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The last holder may have deleted this file after we opened it.
            is_ours = os.path.samestat(os.fstat(lock.fileno()), path.stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise BadInput(f"{folder} is in use by another bench command: wait, or choose another folder")
        token = _locked_here.set(_locked_here.get() | {path.parent})
        try:
            yield
        finally:
            _locked_here.reset(token)
            path.unlink(missing_ok=True)


def make_room(folder: Path) -> None:
    """Prepare a locked folder for a new run, by moving the files of an earlier run to `.earlier/N`.

    The user's files stay where they are. If one has a name that a run writes, raise `BadInput`.
    """
    files = _files_named_like_a_run(folder)
    if not files:
        return
    for name in REPORTS:
        refuse_foreign_report(folder / name)
    unsigned = [path.relative_to(folder) for path in files if path.name not in REPORTS]
    if unsigned and not holds_run(folder):
        raise BadInput(
            f"{folder} holds no run, yet it has {unsigned[0]}, a name that a run writes: "
            "move that file or choose another folder"
        )
    numbers = [int(path.name) for path in (folder / ".earlier").glob("*") if path.name.isdecimal()]
    earlier = folder / ".earlier" / str(1 + max(numbers, default=0))
    for path in files:
        moved = earlier / path.relative_to(folder)
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    for name in SUBFOLDER_FILES.keys() & {path.parent.name for path in files}:
        with suppress(OSError):  # It stays if the user has files in it.
            (folder / name).rmdir()


def holds_run(folder: Path) -> bool:
    """Return whether `bench` wrote a run here. A run converted from vLLM's files has only a summary."""
    for name, keys in (("run.json", {"run", "cells"}), ("summary.json", {"run", "rows"})):
        with suppress(OSError, ValueError, RecursionError):
            stored = json.loads((folder / name).read_bytes())
            if isinstance(stored, dict) and keys <= stored.keys():
                return True
    return False


def _files_named_like_a_run(folder: Path) -> list[Path]:
    """`run.json` comes last, so a folder whose move was interrupted is still known as a run's."""
    nested = [
        path
        for subfolder, pattern in SUBFOLDER_FILES.items()
        for path in sorted((folder / subfolder).glob("*"))
        if re.fullmatch(pattern, path.name)
    ]
    top = [folder / name for name in (*REPORTS, "ceilings.json", "summary.json", "run.json")]
    return nested + [path for path in top if os.path.lexists(path)]


def _new_folder(stem: str) -> Path:
    """`mkdir` is atomic, so two commands that start in the same second get different folders."""
    folder = first = RUNS / f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    RUNS.mkdir(exist_ok=True)
    for number in itertools.count(2):
        try:
            folder.mkdir()
            break
        except FileExistsError:
            folder = first.with_name(f"{first.name}-{number}")
    return folder


def _latest_folder(stem: str) -> Path:
    earlier = sorted(RUNS.glob(f"{glob.escape(stem)}-{'[0-9]' * 8}-{'[0-9]' * 6}*"))
    if not earlier:
        raise BadInput(f"--resume: there is no run of {stem} under {RUNS}/; name its folder with --out")
    return earlier[-1]
