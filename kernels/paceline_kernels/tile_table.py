"""The table of measured tiles, `tiles.json`, which `python -m paceline_kernels.tune` writes.

It has one entry for each GPU architecture, such as "sm90". A tile is stored as an object that names its
fields, and leaves out those at their defaults.
"""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from paceline_kernels.gpu import Gpu

TABLE_PATH = Path(__file__).with_name("tiles.json")


@cache
def measured_tiles(gpu: Gpu) -> dict[str, Any]:
    """Return the table's entry for this GPU's architecture, which is empty if it was never tuned."""
    return json.loads(TABLE_PATH.read_text()).get(f"sm{gpu.architecture}", {})


def store_tiles(gpu: Gpu, section: str, tiles: dict[str, Any]) -> None:
    """Add `tiles`, a nested dictionary of tiles, to one section of the entry for this GPU's architecture."""
    table = json.loads(TABLE_PATH.read_text())
    table.setdefault(f"sm{gpu.architecture}", {}).setdefault(section, {}).update(_as_json(tiles))
    indented = json.dumps(table, indent=1)
    one_tile_a_line = re.sub(r"\{[^{}]*}", lambda tile: json.dumps(json.loads(tile[0])), indented)
    TABLE_PATH.write_text(one_tile_a_line + "\n")
    measured_tiles.cache_clear()


def _as_json(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if value is None:
        return None
    return {
        name: field for name, field in value._asdict().items() if field != value._field_defaults.get(name)
    }
