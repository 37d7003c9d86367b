"""Small agent traces, in blocks of four tokens."""

import json
from itertools import takewhile


def asking(hash_ids, tail=1, **more):
    return {"type": "n", "in": 4 * len(hash_ids) + tail, "out": 3, "hash_ids": hash_ids} | more


def subagent(*requests, **more):
    return {"type": "subagent", "requests": list(requests)} | more


def num_shared(one, other):
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def write_trace(path, *requests, **more):
    path.write_text(json.dumps({"id": path.stem, "block_size": 4, "requests": requests} | more))
    return path
