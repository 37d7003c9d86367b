"""`python -m paceline_kernels.tune` measures this GPU and updates its entry in `tiles.json`."""

import argparse
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch

from paceline_kernels.attention.tiles import attention_section
from paceline_kernels.gemm.tile_rule import GemmKind
from paceline_kernels.gemm.tiles import table_section
from paceline_kernels.gpu import Gpu, current_gpu
from paceline_kernels.tile_table import store_tiles
from paceline_kernels.tune import attention, gemm, moe
from paceline_kernels.tune.precompile import precompile
from paceline_kernels.tune.problems import MODELS, WIDE_HEADS

# The GEMMs to tune: their kind, whether they are batch-invariant, and the models whose shapes are measured.
GEMMS: list[tuple[GemmKind, bool, list[str]]] = [
    ("16-bit", False, [*MODELS]),
    ("16-bit", True, ["llama-8b", "qwen3-0.6b"]),
    ("fp8", False, ["llama-8b"]),
    ("w4a16", False, ["llama-8b"]),
]
ATTENTION = {
    attention_section(model.head_size): model for model in (MODELS["llama-8b"], *WIDE_HEADS.values())
}
SECTIONS = (*ATTENTION, "moe", *(table_section(kind, invariant) for kind, invariant, _ in GEMMS))


class TuningJob(NamedTuple):
    section: str  # of the table
    launches: Iterable[Callable[[], None]]  # one for each kernel variant that it will compile
    tune: Callable[[], dict[str, Any]]


def tuning_jobs(gpu: Gpu, model_names: Iterable[str]) -> Iterator[TuningJob]:
    for section, model in ATTENTION.items():
        yield TuningJob(section, attention.launches(model), partial(attention.tune, model))
    yield TuningJob("moe", moe.launches(), moe.tune)
    for kind, invariant, names in GEMMS:
        space = gemm.SearchSpace(gpu, kind, invariant)
        for model in (MODELS[name] for name in names if name in model_names):
            section = table_section(kind, invariant)
            yield TuningJob(section, gemm.launches(model, space), partial(gemm.tune, model, space))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, help="the sections to tune")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="whose GEMMs to measure")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    gpu = current_gpu()
    jobs = [job for job in tuning_jobs(gpu, arguments.models) if job.section in arguments.only]
    precompile([launch for job in jobs for launch in job.launches], gpu)
    for job in jobs:
        print(f"\n{job.section}", flush=True)
        store_tiles(gpu, job.section, job.tune())


if __name__ == "__main__":
    main()
