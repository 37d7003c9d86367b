"""How much of each prompt an unlimited prefix cache would already hold."""

import numpy as np


def reusable_lengths(prompts: list[np.ndarray]) -> list[int]:
    """Return the longest prefix that each prompt shares with any prompt before it.

    In sorted order, a prompt shares the most with its nearest neighbours. So it is enough to compare it
    with the nearest earlier prompt on each side, which a stack finds in one sweep.
    """
    order = sorted(
        range(len(prompts)), key=lambda index: prompts[index].astype(np.int32, copy=False).tobytes()
    )
    lengths = [0] * len(prompts)
    for sweep in (order, order[::-1]):
        earlier: list[int] = []
        for index in sweep:
            while earlier and earlier[-1] > index:
                earlier.pop()
            if earlier:
                lengths[index] = max(lengths[index], _common_prefix(prompts[index], prompts[earlier[-1]]))
            earlier.append(index)
    return lengths


def _common_prefix(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
