"""Measures whether Llama 8B's layers run faster with decode attention beside the GEMMs, on two streams.

Attention waits for memory and a large GEMM for arithmetic, but within one batch each needs the other's
result. So the batch is halved, and one half attends while the other multiplies. Each half reads the weights.

It prints one JSON line for each step, in microseconds a layer. `whole` is what the engine does, `halves` has
both halves on one stream, and `overlapped` has them on two. Only `overlapped` below `whole` is a gain.
"""

import json
from typing import NamedTuple

import torch

from paceline_kernels import ops
from paceline_kernels.tune.problems import MODELS, AttentionProblem
from paceline_kernels.tune.timing import graph_seconds
from paceline_kernels.tune.weights import normal
from paceline_kernels.workspace import Workspace, use_workspace

MODEL, BLOCK_SIZE, NUM_LAYERS = MODELS["llama-8b"], 64, 4
GEMMS = [MODEL.gemms[name] for name in ("output", "up", "down", "qkv")]  # from one attention to the next


class Step(NamedTuple):
    decodes: int
    context: int  # of each decoding request
    prompt_tokens: int = 0  # these only add rows to the GEMMs

    @property
    def half(self) -> "Step":
        return Step(self.decodes // 2, self.context, self.prompt_tokens // 2)


STEPS = [
    Step(32, 8192),
    Step(256, 1024),
    Step(512, 512),
    Step(512, 2048),
    Step(32, 8192, prompt_tokens=1024),
    Step(256, 1024, prompt_tokens=1024),
    Step(512, 512, prompt_tokens=2048),
]


class Batch:
    """A step's inputs, and the two phases of a layer."""

    def __init__(self, step: Step, weights: list[torch.Tensor], device: torch.device) -> None:
        self._attention = AttentionProblem(
            MODEL, [1] * step.decodes, [step.context] * step.decodes, BLOCK_SIZE, device
        )
        self._jobs, rows = self._attention.jobs(), step.decodes + step.prompt_tokens
        self._linears = [
            (normal(rows, gemm.k, device=device), weight, *gemm.fused_arguments(rows, device))
            for gemm, weight in zip(GEMMS, weights, strict=True)
        ]

    def attend(self) -> None:
        step = self._attention
        ops.paged_attention(step.queries, step.caches[0], step.tokens, MODEL.head_size**-0.5, jobs=self._jobs)

    def multiply(self) -> None:
        for arguments in self._linears:
            ops.linear(*arguments)

    def run_layers(self, attention_first: bool = True) -> None:
        phases = [self.attend, self.multiply] if attention_first else [self.multiply, self.attend]
        for phase in phases * NUM_LAYERS:
            phase()


def measure(step: Step, weights: list[torch.Tensor], device: torch.device) -> dict[str, float]:
    whole, first, second = (Batch(each, weights, device) for each in (step, step.half, step.half))
    side_stream, side_workspace = torch.cuda.Stream(), Workspace(device)

    def halves() -> None:
        first.run_layers()
        second.run_layers()

    def overlapped() -> None:
        side_stream.wait_stream(torch.cuda.current_stream())
        first.run_layers()
        with torch.cuda.stream(side_stream), use_workspace(side_workspace):
            second.run_layers(attention_first=False)
        torch.cuda.current_stream().wait_stream(side_stream)

    schedules = {"whole": whole.run_layers, "halves": halves, "overlapped": overlapped}
    # Long enough for the card to reach its power limit, which may cancel the gain.
    seconds = {name: graph_seconds(work, for_seconds=0.5) for name, work in schedules.items()}
    return {name: round(each / NUM_LAYERS * 1e6, 1) for name, each in seconds.items()}


@torch.inference_mode()
def main() -> None:
    device = torch.device("cuda", torch.cuda.current_device())
    weights = [normal(gemm.n, gemm.k, device=device, std=0.02) for gemm in GEMMS]
    for step in STEPS:
        row = {"gpu": torch.cuda.get_device_name(), **step._asdict(), **measure(step, weights, device)}
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
