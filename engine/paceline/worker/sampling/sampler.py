"""The second half of a step: from hidden states to each row's next token."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from paceline.layers.batch import download, upload
from paceline.models import Model
from paceline.step import Admission, ModelRunnerOutput, PendingResult, SchedulerOutput
from paceline.worker.cuda_graphs import GraphRecorder, graph_sizes
from paceline.worker.inputs import StepInputs
from paceline.worker.logits_processors import Editor
from paceline.worker.sampling.logprobs import PendingLogprobs
from paceline.worker.slots import DeviceRows
from paceline_kernels import ops

# Logits are large, so log-probabilities are taken of this many tokens at a time.
SCORED_AT_ONCE = 128


class BareTail:
    """Rows advance and gain no token. It is the whole tail of a pipeline's early stages."""

    def __init__(self, rows: DeviceRows, inputs: StepInputs) -> None:
        self._rows, self._inputs = rows, inputs

    def admit(self, admission: Admission) -> None:
        pass

    def run(self, plan: SchedulerOutput, prompt_states: Tensor) -> PendingResult:
        self._advance(len(plan.rows))
        return lambda: ModelRunnerOutput(0 * plan.yields, plan.yields[:0])

    def rehearse(self, tokens: int) -> None:
        """Run what may follow a body of so many tokens, to compile its kernels or to measure its memory."""
        self._advance(1)

    def record_graphs(self, recorder: GraphRecorder) -> None:
        pass

    def _advance(self, count: int, tokens: Tensor | None = None) -> None:
        rows, counts = self._inputs.rows[:count], self._inputs.counts[:count]
        tokens = torch.zeros_like(rows) if tokens is None else tokens
        ops.advance_rows(self._rows.state, self._rows.tokens, rows, counts, tokens)


class Tail(BareTail):
    def __init__(self, model: Model, rows: DeviceRows, inputs: StepInputs, hidden: Tensor) -> None:
        super().__init__(rows, inputs)
        self._model, self._hidden = model, hidden
        self._top_logprobs = np.full(len(hidden), -1)  # by row; -1 where none are asked for
        self._editor = Editor(rows)
        self._sizes: list[int] = []
        self._graphs: list[Callable[[], Tensor]] = []

    def admit(self, admission: Admission) -> None:
        self._editor.admit(admission)
        top = admission.request.sampling.logprobs
        self._top_logprobs[admission.row] = -1 if top is None else top

    def run(self, plan: SchedulerOutput, prompt_states: Tensor) -> PendingResult:
        count, yielding = len(plan.rows), plan.yields.nonzero()[0]
        tops = self._top_logprobs[plan.rows[yielding]]
        scored = (tops >= 0).nonzero()[0]
        pending: list[PendingLogprobs] = []
        edited = self._editor.touches(plan)
        if not len(scored) and not edited:
            tokens = self.pick(count)
        else:
            logits = self._model.logits(self._hidden[:count])
            if edited:  # log-probabilities are of the logits before edits
                tokens = self._editor.sample(plan, logits.clone() if len(scored) else logits, self._pick)
            else:
                tokens = self._pick(logits)
            for first in range(0, len(scored), SCORED_AT_ONCE):
                part = scored[first : first + SCORED_AT_ONCE]
                entries = upload(yielding[part], logits)
                chosen = tokens[entries].clamp_(min=0)  # a rejected draft's scores are dropped later
                pending.append(PendingLogprobs(logits[entries], chosen, tops[part].tolist()))
        prompts = self._score_prompts(plan, prompt_states)
        host_tokens = download(tokens)

        def wait() -> ModelRunnerOutput:
            return ModelRunnerOutput(
                plan.yields,
                host_tokens()[yielding],
                dict(zip(scored.tolist(), (entry for part in pending for entry in part.read()), strict=True)),
                {
                    index: [entry for part in parts for entry in part.read()]
                    for index, parts in prompts.items()
                },
            )

        return wait

    def pick(self, rows: int) -> Tensor:
        """Sample for so many rows, whatever the step's inputs hold."""
        bucket = bisect_left(self._sizes, rows)
        return self._graphs[bucket]() if bucket < len(self._graphs) else self._compute(rows)

    def rehearse(self, tokens: int) -> None:
        rows, width = self._hidden.shape
        self._compute(min(tokens, rows))
        if (scored := min(tokens, SCORED_AT_ONCE)) > rows:
            self._model.logits(self._hidden.new_zeros(scored, width))

    def record_graphs(self, recorder: GraphRecorder) -> None:
        self._sizes = graph_sizes(len(self._hidden))
        self._graphs = [recorder.record(partial(self._compute, size)) for size in reversed(self._sizes)][::-1]

    def _compute(self, rows: int) -> Tensor:
        return self._pick(self._model.logits(self._hidden[:rows]))

    def _pick(self, logits: Tensor) -> Tensor:
        tokens = ops.sample(logits, self._rows.state, self._inputs.rows[: len(logits)])
        self._advance(len(logits), tokens)
        return tokens

    def _score_prompts(self, plan: SchedulerOutput, states: Tensor) -> dict[int, list[PendingLogprobs]]:
        prompts = {}
        for index, count, top in plan.scorings:
            own, states = states[:count], states[count:]
            targets = self._rows.tokens[plan.rows[index], plan.ends[index] - plan.counts[index] + 1 :][:count]
            prompts[index] = [
                PendingLogprobs(self._model.logits(part), tokens, [top] * len(part))
                for part, tokens in zip(own.split(SCORED_AT_ONCE), targets.split(SCORED_AT_ONCE), strict=True)
            ]
        return prompts
