"""Where paceline keeps files from one run to the next. Imports no torch."""

import os
from pathlib import Path


def user_cache_folder(name: str) -> Path:
    """Return the folder `name` in the user's cache. It need not exist yet."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "paceline", name)
