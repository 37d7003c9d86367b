"""`python -m paceline_kernels.tune` measures this GPU and rewrites its entry in `tiles.json`."""

import argparse
import json
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

from paceline_kernels.tiles import TABLE_PATH, Kind, gpu_name, measured
from paceline_kernels.tune import attention, experts, linear
from paceline_kernels.tune.precompile import precompile
from paceline_kernels.tune.problems import MODELS

# The table's parts for products: their weights, whether they are batch-invariant, and the shapes to measure.
PRODUCTS: dict[str, tuple[Kind, bool, list[str]]] = {
    "16-bit": ("16-bit", False, [*MODELS]),
    "16-bit invariant": ("16-bit", True, ["llama-8b", "qwen3-0.6b"]),
    "fp8": ("fp8", False, ["llama-8b"]),
    "4-bit": ("4-bit", False, ["llama-8b"]),
}
PARTS = ("attention", "experts", *PRODUCTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--models", nargs="+", choices=MODELS, default=MODELS, help="whose products to measure"
    )
    chosen = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    gpu = torch.cuda.get_device_properties(0)
    jobs: list[tuple[str, Iterable[Callable[[], None]], Callable[[], dict[str, Any]]]] = [
        ("attention", attention.launches(), attention.tune),
        ("experts", experts.launches(), experts.tune),
    ]
    for part, (kind, invariant, names) in PRODUCTS.items():
        tuning = linear.Tuning(kind, invariant, gpu.multi_processor_count)
        models = [MODELS[name] for name in names if name in chosen.models]
        jobs += [(part, linear.launches(each, tuning), partial(linear.tune, each, tuning)) for each in models]
    jobs = [job for job in jobs if job[0] in chosen.only]
    precompile([launch for _, launches, _ in jobs for launch in launches], 10 * gpu.major + gpu.minor)

    for part, _, tune in jobs:
        print(f"\n{part}", flush=True)
        table = json.loads(TABLE_PATH.read_text())
        table.setdefault(gpu_name(), {}).setdefault(part, {}).update(tune())
        one_tile_a_line = re.sub(
            r"\[[^]]*]", lambda tile: json.dumps(json.loads(tile[0])), json.dumps(table, indent=1)
        )
        TABLE_PATH.write_text(one_tile_a_line + "\n")
        measured.cache_clear()


if __name__ == "__main__":
    main()
