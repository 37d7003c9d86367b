"""What follows the forward pass in a step: sampling, pooling or, early in a pipeline, nothing."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline.step import (
    ModelRunnerOutput,
    NewRequest,
    PendingOutput,
    PromptLogprobsRequest,
    SchedulerOutput,
    TokenMasks,
)
from paceline.worker.cuda_graphs import GraphCapturer
from paceline.worker.inputs import StepInputs
from paceline.worker.slots import DeviceSlots
from paceline_kernels import ops


class OutputStage:
    """By itself it only advances the sequences, which is all that a pipeline's earlier stages do."""

    def __init__(self, slots: DeviceSlots, inputs: StepInputs) -> None:
        self._slots, self._inputs = slots, inputs

    def add_request(self, new: NewRequest) -> None:
        pass

    def wanted_prompt_states(self, step: SchedulerOutput) -> Sequence[PromptLogprobsRequest]:
        """Return the tokens whose hidden states `run` needs, beside those of the positions that sample."""
        return step.prompt_logprobs

    def run(self, step: SchedulerOutput, prompt_states: Tensor, masks: TokenMasks | None) -> PendingOutput:
        self._advance(len(step.slots))
        return lambda: ModelRunnerOutput(np.zeros_like(step.slots), np.zeros(0, np.int32))

    def dummy_run(self, num_tokens: int) -> None:
        """Run what may follow a forward pass of this size, to compile kernels or to measure memory."""
        self._advance(1)

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        pass

    def _advance(self, num_seqs: int, sampled: Tensor | None = None) -> None:
        slots = self._inputs.slots[:num_seqs]
        sampled = torch.zeros_like(slots) if sampled is None else sampled
        ops.advance_slots(self._slots.state, self._slots.tokens, slots, self._inputs.query_start_loc, sampled)
