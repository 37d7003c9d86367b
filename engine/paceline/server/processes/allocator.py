"""Keeps the memory of a server's processes from creeping up."""

import ctypes
import platform

_M_ARENA_MAX = -8  # from glibc's malloc.h


def limit_malloc_arenas(count: int) -> None:
    """Have this process's threads, and those of its forks, share `count` heaps. Call it before they start.

    glibc gives each thread its own, up to eight a core, and each keeps the most that it ever held. Dozens of
    threads take turns at large requests, so their sum would rise for hours.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, count)
