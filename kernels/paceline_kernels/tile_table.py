"""The measured tiles. Each of three sources refines the one before it, shape by shape:

1. the entry of `tiles.json` for the GPU's architecture, such as "sm90";
2. its entry for the card, such as "NVIDIA H200";
3. the user's cache, which `paceline tune` writes.

`python -m paceline_kernels.tune` writes the first two. An entry has a section for each kind of kernel, and a
section a key for each shape. A tile is stored as an object that names its fields, and leaves out those at
their defaults.
"""

import json
import logging
import os
import re
from functools import cache
from pathlib import Path
from typing import Any

from paceline_kernels.gpu import Gpu
from paceline_kernels.tile_cache import Sections, cache_path, read_cached_tiles, write_cached_tiles

log = logging.getLogger("paceline")

TABLE_PATH = Path(__file__).with_name("tiles.json")
SOURCES_VARIABLE = "PACELINE_TILES"
SOURCES = ("tuned", "built-in", "rule")  # all three sources, those in tiles.json, or none


def chosen_sources() -> str:
    chosen = os.environ.get(SOURCES_VARIABLE) or "tuned"
    if chosen not in SOURCES:
        raise ValueError(f"{SOURCES_VARIABLE} is {chosen!r}, but must be one of {', '.join(SOURCES)}")
    return chosen


@cache
def measured_tiles(gpu: Gpu) -> Sections:
    """Return the tiles that were measured for this GPU, by section. There may be none."""
    if chosen_sources() == "rule":
        return {}
    table = json.loads(TABLE_PATH.read_text())
    cached = read_cached_tiles(gpu) if chosen_sources() == "tuned" else {}
    if cached:
        log.info("using the tuned tiles in %s", cache_path(gpu))
    return _merge(table.get(architecture_entry(gpu), {}), table.get(gpu.name, {}), cached)


def architecture_entry(gpu: Gpu) -> str:
    return f"sm{gpu.architecture}"


def store_in_table(entry: str, tiles: Sections) -> None:
    """Add `tiles`, whose leaves are tiles, to the entry of `tiles.json` for an architecture or a card."""
    table = json.loads(TABLE_PATH.read_text())
    table[entry] = _merge(table.get(entry, {}), _as_json(tiles))
    indented = json.dumps(table, indent=1)
    one_tile_a_line = re.sub(r"\{[^{}]*}", lambda tile: json.dumps(json.loads(tile[0])), indented)
    TABLE_PATH.write_text(one_tile_a_line + "\n")
    measured_tiles.cache_clear()


def store_in_cache(gpu: Gpu, tiles: Sections) -> None:
    """Add `tiles`, whose leaves are tiles, to those in the user's cache."""
    write_cached_tiles(gpu, _merge(read_cached_tiles(gpu), _as_json(tiles)))
    measured_tiles.cache_clear()


def _merge(*entries: Sections) -> Sections:
    merged: Sections = {}
    for entry in entries:
        for section, shapes in entry.items():
            merged[section] = merged.get(section, {}) | shapes
    return merged


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if value is None:
        return None
    return {
        name: field for name, field in value._asdict().items() if field != value._field_defaults.get(name)
    }
