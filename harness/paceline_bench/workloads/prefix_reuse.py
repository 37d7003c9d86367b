"""How much of each prompt an unlimited prefix cache would already hold."""

import numpy as np


def reusable_tokens(prompts: list[np.ndarray], counted: np.ndarray) -> np.ndarray:
    """Return how many tokens each prompt shares with the prompts before it.

    `counted` has their lengths as the server counted them. What it counted beyond our own tokens is a chat
    template's, and two prompts share at most as many of those as the one with fewer has.
    """
    shared, closest = _closest_earlier(prompts)
    added = counted - np.array(list(map(len, prompts)))
    return np.where(closest < 0, 0, np.clip(shared + np.minimum(added, added[closest]), 0, counted))


def _closest_earlier(prompts: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the longest prefix that each prompt shares with an earlier one, and that one's index or -1.

    In sorted order, a prompt shares the most with its nearest neighbours. So it is enough to compare it
    with the nearest earlier prompt on each side, which a stack finds in one sweep.
    """
    order = sorted(range(len(prompts)), key=lambda index: prompts[index].astype(np.int32).tobytes())
    shared, closest = np.full(len(prompts), -1), np.full(len(prompts), -1)
    for sweep in (order, order[::-1]):
        earlier: list[int] = []
        for index in sweep:
            while earlier and earlier[-1] > index:
                earlier.pop()
            if earlier and (length := _common_prefix(prompts[index], prompts[earlier[-1]])) > shared[index]:
                shared[index], closest[index] = length, earlier[-1]
            earlier.append(index)
    return shared, closest


def _common_prefix(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
