"""The tail that checks drafts.

It samples at each draft's place as plain decoding would, with that position's noise, and keeps tokens for
as long as they equal the drafts. The output is therefore plain decoding's, seed for seed.
"""

from dataclasses import replace

import torch
from torch import Tensor

from paceline.step import ModelRunnerOutput, PendingResult, SchedulerOutput
from paceline.worker.cuda_graphs import GraphRecorder
from paceline.worker.sampling.sampler import Tail
from paceline.worker.speculation.drafter import Drafter, Target
from paceline_kernels import ops
from paceline_kernels.sampling.drafts import REJECTED
from paceline_kernels.slots import LENGTH


class Verifier(Tail):
    def __init__(self, target: Target, drafter: Drafter) -> None:
        super().__init__(target.model, target.rows, target.body.inputs, target.hidden)
        self._drafter = drafter
        self._entries = torch.arange(len(target.hidden), dtype=torch.int32, device=target.hidden.device)

    def expect(self, plan: SchedulerOutput) -> None:
        """The plan's drafts have been written."""
        self._editor.fetch_drafts(plan)

    def run(self, plan: SchedulerOutput, prompt_states: Tensor) -> PendingResult:
        pending = super().run(plan, prompt_states)
        return pending if plan.depths is None else lambda: _without_rejected(pending())

    def rehearse(self, tokens: int) -> None:
        self._drafter.rehearse(tokens)
        super().rehearse(tokens)

    def record_graphs(self, recorder: GraphRecorder) -> None:
        super().record_graphs(recorder)
        self._drafter.record_graphs(recorder)

    def _pick(self, logits: Tensor) -> Tensor:
        rows, counts = self._inputs.rows[: len(logits)], self._inputs.counts[: len(logits)]
        state = self._rows.state.index_select(0, rows)
        state[:, LENGTH].sub_(counts.clamp(max=0))
        tokens = ops.sample(logits, state, self._entries[: len(logits)])
        ops.accept_drafts(self._rows.state, self._rows.tokens, rows, counts, tokens)
        return tokens


def _without_rejected(result: ModelRunnerOutput) -> ModelRunnerOutput:
    kept, gains = result.tokens != REJECTED, result.gains.copy()
    gains[gains > 0] = kept
    places = kept.cumsum() - 1
    logprobs = {int(places[index]): scores for index, scores in result.logprobs.items() if kept[index]}
    return replace(result, gains=gains, tokens=result.tokens[kept], logprobs=logprobs)
