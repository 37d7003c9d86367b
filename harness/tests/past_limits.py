"""Tries each stated limit just past its value, under a cap on memory and CPU time."""

import json
import os
import resource
import sys
from pathlib import Path

import numpy as np
import psutil

from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.gates.file import read_gate
from paceline_bench.runner.cells import expand
from paceline_bench.suite_reader import read_suite
from paceline_bench.workloads.build import build_requests
from paceline_bench.workloads.factory import RequestFactory

SPARE_BYTES, CPU_SECONDS = 512 << 20, 30
ENGINE = {"kind": "paceline"}


def written(text, size=None):
    Path("data").write_text(text)
    if size:
        os.truncate("data", size)
    return Path("data")


def suite(test=None, **top):
    tests = [{"name": "t", "type": "serving"} | (test or {})]
    Path("s.json").write_text(json.dumps({"model": "m", "engines": {"p": ENGINE}, "tests": tests} | top))
    return expand(read_suite(Path("s.json")))


def workload(**keys):
    (cell,) = suite({"workload": keys, "endpoint": keys.pop("endpoint", "chat")})
    chosen, rng = cell.test.workload, np.random.default_rng(0)
    factory = RequestFactory(chosen, chosen.num_prompts, load_vocabulary("random:tiny"), rng, rng)
    return build_requests(factory, cell.test.endpoint, token_ids=True)


def data(dataset, text, size=None, **keys):
    return workload(dataset=dataset, path=str(written(text, size)), **keys)


def mooncake(rows, input_length, **keys):
    row = {"timestamp": 0, "input_length": input_length, "output_length": 1}
    return data("mooncake", "\n".join(json.dumps(row | {"hash_ids": [n]}) for n in range(rows)), **keys)


def swept(*sizes):
    return ENGINE | {"sweep": {f"flag{n}": [*range(size)] for n, size in enumerate(sizes)}}


ALIASES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(50))
CASES = [
    ("limit of 4 MiB", lambda: read_suite(written("{}", (4 << 20) + 1))),
    ("more than 64 levels", lambda: read_suite(written("[" * 66 + "]" * 66))),
    ("not valid JSON", lambda: read_suite(written("[" * 1_000_000))),
    ("appears twice", lambda: read_suite(written(json.dumps(dict.fromkeys(range(10**5)))[:-1] + ',"9":1}'))),
    ("at most 256", lambda: suite(engines=dict.fromkeys(range(257), ENGINE))),
    ("10,000 cells", lambda: suite({"qps": [*range(1, 74)], "concurrency": [*range(1, 138)]})),
    ("10,000 cells", lambda: suite(engines={"p": swept(*[2] * 200)})),
    ("10,000 cells", lambda: suite(engines=dict.fromkeys(range(256), swept(100, 100)))),
    ("greater than 0", lambda: suite({"qps": [0] * 20_000})),
    ("is not set", lambda: suite(description="${a:-" * 100_000 + "${UNSET_NAME}")),
    ("equal to 1024", lambda: suite({"type": "accuracy", "concurrency": 1025})),
    ("equal to 131072", lambda: suite({"type": "fidelity", "max_input_len": 131_073})),
    ("limit is 10,000,000", lambda: suite({"type": "fidelity", "concurrency": 96, "max_input_len": 99_937})),
    ("equal to 1000000", lambda: workload(num_prompts=1_000_001)),
    ("equal to 10000000", lambda: workload(input_len=10_000_001)),
    ("1,000,001 prompts", lambda: workload(dataset="multi_turn", num_prompts=9901, turns=101)),
    ("1,000,001 prompts", lambda: workload(endpoint="embeddings", num_prompts=9901, documents=101)),
    ("pixels", lambda: workload(num_prompts=20_001, images=1, image_size=[1000, 1000])),
    ("200,000,020 tokens", lambda: workload(num_prompts=20, input_len=10_000_000, prefix_len=1)),
    ("lower num_prompts", lambda: workload(num_prompts=30, input_len=10_000_000, range_ratio=0.1)),
    ("lower num_prompts", lambda: workload(dataset="multi_turn", turns=1000, num_prompts=3)),
    ("lower num_prompts", lambda: workload(dataset="audio", endpoint="transcriptions", num_prompts=5001)),
    ("lower num_prompts", lambda: data("audio", "", 1 << 30, endpoint="transcriptions", num_prompts=2)),
    ("lower num_prompts", lambda: data("file", "prompt\n" + "a" * 4000, num_prompts=200_001)),
    ("lower num_prompts", lambda: data("sonnet", "a line", num_prompts=201, input_len=1_000_000)),
    ("lower num_prompts", lambda: mooncake(21, 10, block_len=10_000_000)),
    ("from 0 to 10000000", lambda: mooncake(1, 10_000_001)),
    ("limit of 2,048 MiB", lambda: data("file", "prompt\nhello\n", (2 << 30) + 1)),
    ("first 20 lines", lambda: data("file", "title\n" * 20 + "prompt\nhello\n")),
    ("not a regular file", lambda: os.mkfifo("pipe") or workload(dataset="file", path="pipe")),
    ("limit of 1 MiB", lambda: read_gate(written("", (1 << 20) + 1))),
    ("takes no aliases", lambda: read_gate(written(ALIASES))),
    ("not valid YAML", lambda: read_gate(written("- " * 100_000))),
]

if __name__ == "__main__":
    load_vocabulary("random:tiny").words  # noqa: B018  # Its threads reserve address space.
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)
    for number, (cause, attempt) in enumerate(CASES):
        try:
            attempt()
            sys.exit(f"case {number} was accepted")
        except BadInput as error:
            print(f"case {number}: {'refused' if cause in str(error) else error}", flush=True)
    # Neither is past a limit, and neither may cost what the whole file would.
    assert len(data("file", "prompt\n" + "hello\n" * 9999, 2 << 30, num_prompts=5)) == 5
    assert len(data("sonnet", "a\n" + "long " * 20_000, num_prompts=1, input_len=100_000)) == 1
