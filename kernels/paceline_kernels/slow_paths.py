"""Tell the user, once, that a kernel takes a slower path than it could."""

import logging
from functools import cache

log = logging.getLogger("paceline")


@cache
def log_slow_path(reason: str) -> None:
    log.warning("slow path: %s", reason)
