"""Compile the C library once for each source, compiler and CPU, and load it."""

import ctypes
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

import torch

from paceline_kernels.user_cache import user_cache_folder

log = logging.getLogger("paceline")

SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
FLAGS = (
    "-mcpu=native" if platform.machine() in ("aarch64", "arm64") else "-march=native",
    *("-std=gnu11", "-O3", "-fPIC", "-fno-strict-aliasing"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
# team.c's function pointers, and the symbols in PyTorch that they point to.
THREAD_FUNCTIONS = {
    "parallel_region": "GOMP_parallel",
    # at::get_num_threads(). OpenMP's own count ignores a `torch.set_num_threads` made on another thread.
    "thread_count": "_ZN2at15get_num_threadsEv",
    "thread_number": "omp_get_thread_num",
}


class BuildError(RuntimeError):
    """The library cannot be compiled or loaded here."""


def available() -> bool:
    return not isinstance(_attempt(), BuildError)


def library() -> ctypes.PyDLL:
    if isinstance(result := _attempt(), BuildError):
        raise result
    return result


@cache
def _attempt() -> ctypes.PyDLL | BuildError:
    try:
        return _share_threads(_build())
    except (OSError, ValueError, AttributeError, BuildError) as error:
        log.warning(
            "the CPU kernels cannot be built, so PyTorch's slower operations run instead. "
            "Install GCC or Clang, or name a C compiler in CC. The cause: %s",
            error,
        )
        return BuildError(str(error))


def _share_threads(built: ctypes.PyDLL) -> ctypes.PyDLL:
    pytorch = ctypes.CDLL(torch._C.__file__)  # a look-up in it also searches what it links
    for pointer, function in THREAD_FUNCTIONS.items():
        ctypes.c_void_p.in_dll(built, pointer).value = ctypes.cast(pytorch[function], ctypes.c_void_p).value
    return built


def _build() -> ctypes.PyDLL:
    program, *own_flags = shlex.split(os.environ.get("CC") or "cc")
    compiler = [program, *FLAGS, *own_flags]
    # The predefined macros name the compiler's version and every instruction set that it may use.
    macros = _run(*compiler, "-dM", "-E", "-x", "c", os.devnull)
    key = repr((compiler, sorted(macros.splitlines()), [source.read_bytes() for source in SOURCES]))
    folder = _cache_folder()
    name = f"cpu-{hashlib.sha256(key.encode()).hexdigest()[:24]}.so"
    # PyDLL keeps the interpreter lock: most calls are far shorter than the wait to regain it.
    if folder:
        with suppress(OSError):  # absent or damaged
            return ctypes.PyDLL(str(folder / name))
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, name)
        _run(*compiler, "-shared", "-o", built, *(path for path in SOURCES if path.suffix == ".c"), "-lm")
        return ctypes.PyDLL(str(built.replace(folder / name) if folder else built))


def _cache_folder() -> Path | None:
    """Return the cache's folder, or None unless only this user can write to it: its contents are executed."""
    try:
        folder = user_cache_folder("cpu")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    private = status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return folder if private and os.access(folder, os.W_OK) else None


def _run(*command: str | Path) -> str:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    if done.returncode:
        raise BuildError(f"{command[0]} failed: {done.stderr.strip()[-500:]}")
    return done.stdout
