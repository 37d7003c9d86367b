"""The sampler: from hidden states to each sequence's next tokens, as one CUDA graph.

Drafts are verified by sampling, not by rejection. Noise depends only on the seed, the position and the token,
so the draw after a draft is the one that plain decoding would make. Tokens are kept for as long as they equal
the drafts, and the output is therefore plain decoding's, seed for seed.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.config import LogprobsMode
from paceline.layers.copies import download
from paceline.models.interfaces import Model
from paceline.step import Limits, ModelRunnerOutput, NewRequest, PendingOutput, SchedulerOutput, TokenMasks
from paceline.worker.cuda_graphs import GraphCapturer, PaddedGraphs
from paceline.worker.inputs import StepInputs
from paceline.worker.output_stage import OutputStage
from paceline.worker.sampling.logits_processors import CustomRows, LogitsProcessorRunner
from paceline.worker.sampling.logprobs import PendingLogprobs, Scorer
from paceline.worker.slots import DeviceSlots
from paceline_kernels import ops
from paceline_kernels.sampling.drafts import REJECTED
from paceline_kernels.slots import NUM_TOKENS, NUM_TOP_LOGPROBS

GRAPH_TOP_LOGPROBS = 20  # OpenAI's limit. A step that asks for more runs without a graph
PROMPT_LOGPROBS_AT_ONCE = 128  # tokens, since logits are large


class Variant(NamedTuple):
    """The optional work of a step. Each combination has graphs of its own."""

    processes_logits: bool
    num_top_logprobs: int | None


class Sampler(OutputStage):
    def __init__(
        self,
        model: Model,
        slots: DeviceSlots,
        inputs: StepInputs,
        hidden: Tensor,
        limits: Limits,
        vocab_size: int,
        batch_invariant: bool,
        synthetic_rates: list[float] | None = None,
        logprobs_mode: LogprobsMode = "raw_logprobs",
    ) -> None:
        """With `synthetic_rates`, drafts are accepted at those rates and not by the model, for timing."""
        super().__init__(slots, inputs)
        self._model, self._hidden, self._vocab_size = model, hidden, vocab_size
        self._scorer = Scorer(logprobs_mode)
        self._verifies_drafts = bool(limits.max_drafts)
        self._synthetic_rates = None
        if synthetic_rates is not None:
            self._synthetic_rates = torch.tensor(synthetic_rates, dtype=torch.float32, device=hidden.device)
        # Sums over 16-bit and float32 logits may round differently, so invariance always takes the latter.
        self._always_processes = batch_invariant
        self._processors = LogitsProcessorRunner(slots, len(hidden), vocab_size)
        self._num_top_logprobs = np.full(limits.max_num_seqs, -1)  # by slot; -1 asks for no log-probabilities
        self._row_indices = torch.arange(len(hidden), dtype=torch.int32, device=hidden.device)
        variants = [
            Variant(processes_logits, num_top)
            for processes_logits in (True, False)
            for num_top in (GRAPH_TOP_LOGPROBS, None)
            if processes_logits or not batch_invariant
        ]
        self._graphs = {variant: PaddedGraphs(partial(self._compute, variant, [])) for variant in variants}

    def add_request(self, new: NewRequest) -> None:
        self._processors.add_request(new)
        num_top = new.request.sampling.logprobs
        self._num_top_logprobs[new.slot] = -1 if num_top is None else min(num_top, self._vocab_size)

    def run(self, step: SchedulerOutput, prompt_states: Tensor, masks: TokenMasks | None) -> PendingOutput:
        custom_rows = self._processors.custom_rows(step, masks)
        processes_logits = (
            self._processors.prepare(step, masks) or self._always_processes or bool(custom_rows)
        )
        num_top = self._num_top_logprobs[step.slots]
        most_top = int(num_top.max())
        variant = Variant(processes_logits, None if most_top < 0 else max(most_top, GRAPH_TOP_LOGPROBS))
        if custom_rows or variant not in self._graphs:
            tokens, results = self._compute(variant, custom_rows, step.num_logits)
        else:
            tokens, results = self._graphs[variant](step.num_logits)
        logprobs = None if results is None else PendingLogprobs(results)
        prompt_logprobs = self._prompt_logprobs(step, prompt_states)
        wait_for_tokens = download(tokens)

        def wait() -> ModelRunnerOutput:
            sampled = wait_for_tokens()[: step.num_logits]
            if self._verifies_drafts:
                gained = sampled != REJECTED
                num_sampled = np.add.reduceat(gained, step.logits_starts, dtype=np.int32)
            else:
                gained = step.samples & ~np.isin(step.slots, masks.held_slots) if masks else step.samples
                num_sampled = gained.astype(np.int32)
            output = ModelRunnerOutput(num_sampled, sampled[gained])
            if logprobs:
                counts = num_top.repeat(num_sampled)
                scored = (counts >= 0).nonzero()[0]
                entries = logprobs.read(gained.nonzero()[0][scored], counts[scored].tolist())
                output.logprobs = dict(zip(scored.tolist(), entries, strict=True))
            for index, parts in prompt_logprobs.items():
                output.prompt_logprobs[index] = [entry for part in parts for entry in part.read()]
            return output

        return wait

    def dummy_run(self, num_tokens: int) -> None:
        max_rows, hidden_size = self._hidden.shape
        # Between them, these two run every kernel.
        for variant in (Variant(True, GRAPH_TOP_LOGPROBS), Variant(self._always_processes, None)):
            self._compute(variant, [], min(num_tokens, max_rows))
        if (num_scored := min(num_tokens, PROMPT_LOGPROBS_AT_ONCE)) > max_rows:
            self._model.logits(self._hidden.new_zeros(num_scored, hidden_size))

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        for graphs in self._graphs.values():
            graphs.capture(capturer, len(self._hidden))

    def _compute(
        self, variant: Variant, custom_rows: CustomRows, num_rows: int
    ) -> tuple[Tensor, Tensor | None]:
        """Sample `num_rows` rows and advance their sequences. Return the tokens and any log-probabilities."""
        inputs, wants_logprobs = self._inputs, variant.num_top_logprobs is not None
        logits = self._model.logits(self._hidden[:num_rows])
        slots = inputs.logits_slots[:num_rows]
        state, state_rows = self._slots.state, slots
        if self._verifies_drafts or variant.processes_logits or wants_logprobs:
            state, state_rows = state.index_select(0, slots), self._row_indices[:num_rows]
        if self._verifies_drafts:  # a row sees the drafts before it as part of its sequence
            state[:, NUM_TOKENS].add_(inputs.logits_offsets[:num_rows])
        processed = logits
        if variant.processes_logits:
            processed = logits.to(torch.float32, copy=wants_logprobs and not self._scorer.is_processed)
            self._processors.apply(processed, state, slots, custom_rows)
        tokens = ops.sample(processed, state, state_rows)
        if self._verifies_drafts:
            self._verify(num_rows, tokens)
        else:
            self._advance(num_rows, tokens)
        if variant.num_top_logprobs is None:
            return tokens, None
        num_top = state[:, NUM_TOP_LOGPROBS].clamp(max=self._vocab_size)
        if self._scorer.is_processed:
            logits = ops.filter_logits(processed, state, tokens)
        return tokens, self._scorer.score(logits, tokens, num_top, variant.num_top_logprobs)

    def _verify(self, max_seqs: int, tokens: Tensor) -> None:
        slots, inputs = self._slots, self._inputs
        ops.verify_drafts(
            slots.state,
            slots.tokens,
            inputs.slots[:max_seqs],
            inputs.query_start_loc[: max_seqs + 1],
            inputs.logits_start_loc[: max_seqs + 1],
            tokens,
            self._synthetic_rates,
        )

    def _prompt_logprobs(self, step: SchedulerOutput, states: Tensor) -> dict[int, list[PendingLogprobs]]:
        """Start computing the log-probabilities of prompt tokens, by sequence."""
        pending = {}
        for index, num_tokens, num_top in step.prompt_logprobs:
            own, states = states[:num_tokens], states[num_tokens:]
            first_target = step.seq_lens[index] - step.query_lens[index] + 1
            targets = self._slots.tokens[step.slots[index], first_target : first_target + num_tokens]
            parts = zip(
                own.split(PROMPT_LOGPROBS_AT_ONCE), targets.split(PROMPT_LOGPROBS_AT_ONCE), strict=True
            )
            pending[index] = [
                self._scorer.score_prompt(self._model.logits(part), tokens, min(num_top, self._vocab_size))
                for part, tokens in parts
            ]
        return pending
