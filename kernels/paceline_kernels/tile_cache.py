"""The user's own measured tiles: one file for each kind of card, in their cache folder.

A tile that was measured elsewhere may not fit this GPU or these kernels, and a damaged one may compute wrong
results. So a file records what it was measured with, and a checksum. One that fails either test is ignored
whole, with a warning.
"""

import hashlib
import json
import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from paceline_kernels.gpu import Gpu
from paceline_kernels.user_cache import user_cache_folder

log = logging.getLogger("paceline")

Sections = dict[str, dict[str, Any]]
_TILED_KERNELS = ("attention", "gemm", "moe", "quant")  # the folders whose kernels take measured tiles


class UnusableTiles(Exception):
    """The message says what is wrong with the file."""


def cache_path(gpu: Gpu) -> Path:
    folder = user_cache_folder("tiles")
    return folder / (re.sub(r"[^\w.]+", "-", gpu.name) + ".json")


def read_cached_tiles(gpu: Gpu) -> Sections:
    if not gpu.name:  # no real card
        return {}
    path = cache_path(gpu)
    try:
        return _read(path, gpu)
    except FileNotFoundError:
        return {}
    except (UnusableTiles, OSError) as error:
        log.warning(
            "ignoring the tuned tiles in %s: %s. `paceline tune MODEL` measures new ones", path, error
        )
        return {}


def write_cached_tiles(gpu: Gpu, tiles: Sections) -> None:
    """Replace the file in one step. An unusable one is kept beside it, since it may suit another host."""
    path = cache_path(gpu)
    path.parent.mkdir(parents=True, exist_ok=True)
    contents = {"measured_with": _setup(gpu), "checksum": _checksum(tiles), "tiles": tiles}
    partial = path.with_suffix(f".{os.getpid()}.partial")
    try:
        partial.write_text(json.dumps(contents, indent=1) + "\n")
        try:
            _read(path, gpu)
        except FileNotFoundError:
            pass
        except UnusableTiles:
            path.replace(path.with_suffix(".old"))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _read(path: Path, gpu: Gpu) -> Sections:
    try:
        contents = json.loads(path.read_bytes())
        setup, checksum, tiles = dict(contents["measured_with"]), contents["checksum"], contents["tiles"]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise UnusableTiles(f"it is not a file of tiles ({error!r})") from None
    for name, ours in _setup(gpu).items():
        if setup.get(name) != ours:
            raise UnusableTiles(f"they were measured with {name} {setup.get(name)}, and this is {ours}")
    if checksum != _checksum(tiles):
        raise UnusableTiles("the file was changed after it was written")
    return tiles


def _setup(gpu: Gpu) -> dict[str, Any]:
    import triton

    return gpu._asdict() | {"triton": triton.__version__, "kernels": _kernels_digest()}


@cache
def _kernels_digest() -> str:
    root = Path(__file__).parent
    sources = (path for folder in _TILED_KERNELS for path in sorted((root / folder).iterdir()))
    text = b"".join(path.read_bytes() for path in sources if path.suffix in (".py", ".cu", ".cuh"))
    return hashlib.sha256(text).hexdigest()[:12]


def _checksum(tiles: Any) -> str:
    return hashlib.sha256(json.dumps(tiles, sort_keys=True).encode()).hexdigest()
