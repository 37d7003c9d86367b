"""Measure this GPU on common shapes, and update `tiles.json`. For your own model, use `paceline tune`."""

import argparse
from collections.abc import Iterable, Iterator
from functools import partial

import torch

from paceline_kernels.attention.tiles import attention_section
from paceline_kernels.cuda.kernel import runs_cuda_kernels
from paceline_kernels.gpu import current_gpu
from paceline_kernels.tile_table import architecture_entry, store_in_table
from paceline_kernels.tune.attention import attention_job, fp8_decode_job
from paceline_kernels.tune.gemm import gemm_job
from paceline_kernels.tune.moe import any_size_moe_job
from paceline_kernels.tune.problems import MODELS, WIDE_HEADS
from paceline_kernels.tune.run import run_jobs
from paceline_kernels.tune.search import TuningJob
from paceline_kernels.tune.weights import FP8, INT4, PLAIN, WeightFormat

# The GEMMs to tune: their format, whether they are batch-invariant, and the models whose shapes are measured.
GEMMS: dict[str, tuple[WeightFormat, bool, list[str]]] = {
    "16-bit": (PLAIN, False, [*MODELS]),
    "16-bit invariant": (PLAIN, True, ["llama-8b", "qwen3-0.6b"]),
    "fp8": (FP8, False, ["llama-8b"]),
    "w4a16": (INT4._replace(may_repack=False), False, ["llama-8b"]),
    "mixed": (INT4, False, ["llama-8b"]),
}
ATTENTION = {
    attention_section(model.head_size): model for model in (MODELS["llama-8b"], *WIDE_HEADS.values())
}
PARTS = (*ATTENTION, "fp8-attention", "moe", *GEMMS)


def tuning_jobs(part: str, model_names: Iterable[str], device: torch.device) -> Iterator[TuningJob]:
    if part in ATTENTION:
        yield attention_job(ATTENTION[part], part, device)
    elif part == "fp8-attention":
        if current_gpu().architecture >= 89:  # earlier cards have no FP8
            yield from (fp8_decode_job(model, section, device) for section, model in ATTENTION.items())
    elif part == "moe":
        yield any_size_moe_job(MODELS["qwen3-30b-a3b"].moe, device)
    elif part != "mixed" or runs_cuda_kernels():
        weight_format, invariant, names = GEMMS[part]
        for model in (MODELS[name] for name in names if name in model_names):
            layer = {name: gemm._replace(weight_format=weight_format) for name, gemm in model.gemms.items()}
            head = {"head": layer.pop("head")}
            yield gemm_job(layer, model, device, invariant=invariant)
            if weight_format == PLAIN:  # an LM head is seldom quantised
                yield gemm_job(head, None, device, invariant=invariant)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the kernels to tune")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="whose GEMMs to measure")
    parser.add_argument(
        "--card", action="store_true", help="update this card's entry, not its architecture's"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    gpu, device = current_gpu(), torch.device("cuda")
    jobs = [job for part in arguments.only for job in tuning_jobs(part, arguments.models, device)]
    run_jobs(jobs, gpu, partial(store_in_table, gpu.name if arguments.card else architecture_entry(gpu)))


if __name__ == "__main__":
    main()
