"""Decides whether memory is level over the second half of a soak."""

from itertools import combinations
from statistics import median

# A process may grow by the larger of these, since allocators take memory in pieces of a megabyte or two.
MAX_GROWTH_SHARE, MAX_GROWTH_MIB = 0.01, 2.0
MAX_DEVICE_GROWTH_MIB = 40.0  # PyTorch takes a GPU's in pieces of 20 MiB, and a sleep returns the unused ones

Sample = dict[str, float]  # MiB, by the name of a process or a device


def second_half(samples: list[Sample]) -> dict[str, list[float]]:
    """Return the sizes of everything that was measured at least twice, from the middle of its life on.

    A helper starts when it is first needed, and one that starts late warms up as the others did.
    """
    series: dict[str, list[float]] = {}
    for sample in samples:
        for name, size in sample.items():
            series.setdefault(name, []).append(size)
    return {name: sizes[len(sizes) // 2 - 1 :] for name, sizes in series.items() if len(sizes) > 1}


def growth(sizes: list[float]) -> float:
    """Return how far the Theil-Sen line rises. Unlike least squares, it ignores the dips after a sleep."""
    pairs = combinations(enumerate(sizes), 2)
    return median((late - early) / (j - i) for (i, early), (j, late) in pairs) * (len(sizes) - 1)


def is_level(name: str, sizes: list[float]) -> bool:
    least = MAX_DEVICE_GROWTH_MIB if name == "device" else MAX_GROWTH_MIB
    return growth(sizes) <= max(least, MAX_GROWTH_SHARE * sizes[0])
