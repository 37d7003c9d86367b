"""Writes single files. There is one function for each kind of file.

- `write_whole`: a file of a run, in a folder that the caller has locked.
- `write_new`: a result outside a run's folder. It never replaces anything.
- `write_report`: a page that can be derived again. It replaces only a page that `bench` wrote.
"""

import hashlib
import itertools
import os
import re
import secrets
from pathlib import Path

from paceline_bench.errors import BadInput

MAX_REPORT_BYTES = 1 << 30
SIGNATURE_START = b"<!-- Written by bench; checksum "
# Release 0.1.0 stored its pages without a signature. Each of its four kinds holds one of these.
UNSIGNED_REPORT = re.compile(
    rb"\nTo repeat this run \(the HTML report has the plots\):\n\n`{3,}sh\n.*\n`{3,}\n\Z"
    rb"|\A\*\*\w+ of \d+ headline metrics regressed by more than "
    rb"|\A<!doctype html>\n(.*\n){3}.*'none'; img-src data:; style-src 'unsafe-inline'\">\n<title>"
    rb"|\A<\?xml .*\n<testsuites>\n  <testsuite failures="
)


def write_whole(path: Path, data: bytes) -> None:
    """Write `path` atomically: if the process or the machine dies, the old file or the new one is there."""
    path.parent.mkdir(parents=True, exist_ok=True)
    target = Path(os.path.realpath(path))  # A symbolic link stays a link.
    partial = target.with_name(f".{target.name[:200]}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def refuse_existing(path: Path) -> None:
    """Raise `BadInput` if `path` is taken. Call it before the work whose result `write_new` will store."""
    if os.path.lexists(path):
        raise BadInput(f"{path} already exists, and bench will not overwrite it: choose another name")


def write_new(path: Path, data: bytes) -> Path:
    """Write a file that did not exist, and return its path.

    If another process took the name while the result was being measured, the result goes to `NAME-2.EXT`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    free = path
    for number in itertools.count(2):
        try:
            free.touch(exist_ok=False)
            break
        except FileExistsError:
            free = path.with_stem(f"{path.stem}-{number}")
    try:
        write_whole(free, data)
    except BaseException:
        free.unlink()
        raise
    return free


def refuse_foreign_report(path: Path) -> None:
    """Raise `BadInput` unless `path` is free, empty, or a page that `bench` wrote and nobody has edited."""
    if path.exists() and not _is_own_report(path):
        raise BadInput(
            f"{path} was not written by bench, or has been edited since, so bench does not overwrite it: "
            "move it or choose another place"
        )


def write_report(path: Path, text: str) -> None:
    """Write a Markdown, HTML or XML page. Its last line is a comment by which `bench` knows it again."""
    refuse_foreign_report(path)
    write_whole(path, _signed(text.encode().removesuffix(b"\n") + b"\n"))


def _signed(page: bytes) -> bytes:
    return page + SIGNATURE_START + hashlib.sha256(page).hexdigest()[:12].encode() + b" -->\n"


def _is_own_report(path: Path) -> bool:
    if not path.is_file() or path.stat().st_size > MAX_REPORT_BYTES:
        return False
    stored = path.read_bytes()
    page, has_signature, _ = stored.rpartition(SIGNATURE_START)
    if has_signature:
        return stored == _signed(page)
    return not stored or bool(UNSIGNED_REPORT.search(stored))
