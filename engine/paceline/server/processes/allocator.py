"""Keeps the memory of a server's processes from creeping up."""

import ctypes
import platform

_HAS_GLIBC = platform.libc_ver()[0] == "glibc"
_M_ARENA_MAX = -8  # from glibc's malloc.h


def limit_malloc_arenas(count: int) -> None:
    """Have this process's threads, and those of its forks, share `count` heaps. Call it before they start.

    glibc gives each thread its own, up to eight a core, and each keeps the most that it ever held. Dozens of
    threads take turns at large requests, so their sum would rise for hours.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, count)


def release_free_memory() -> None:
    """Give the heap's free pages back to the system.

    glibc returns only the top of a heap by itself. One cached grammar that lands there keeps all the pages
    below it, so a process would stay as large as its busiest moment.
    """
    if _HAS_GLIBC:
        ctypes.CDLL(None).malloc_trim(0)
