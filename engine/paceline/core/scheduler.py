"""Decide how many tokens each row advances in the next step, and take in the results of past ones."""

import heapq
import time
from collections.abc import Iterable
from itertools import count

import numpy as np

from paceline.core.drafting import Drafting
from paceline.core.kv_cache.manager import BlockTables
from paceline.core.lora import AdapterTurns
from paceline.core.sequence import Sequence
from paceline.core.slots import Rows
from paceline.messages import Adapter, Request, Started, StepOutput
from paceline.step import Admission, CacheLayout, Limits, ModelRunnerOutput, PromptScoring, SchedulerOutput


class Scheduler:
    def __init__(self, limits: Limits, layout: CacheLayout, vocab_size: int, prefix_caching: bool) -> None:
        self.limits = limits
        self.rows = Rows(limits)
        self.tables = BlockTables(limits, layout, prefix_caching)
        self.drafting = Drafting(limits, self.rows, self.tables) if limits.drafts else None
        self.adapters = AdapterTurns(limits.adapter_slots)
        self.sequences: dict[int, Sequence] = {}  # by request id
        self.preemptions = self.prefix_queried_tokens = self.prefix_hit_tokens = 0
        self.external_queried_tokens = self.external_hit_tokens = 0
        self._waiting: list[Sequence] = []  # a heap; aborted ones leave when they reach the top
        self._arrivals = count()
        self._chunks = bool(layout.windows)  # with no cache, a prompt must run in one step
        self._stoppers = np.zeros(vocab_size, np.int32)  # by token, how many open requests it would stop

    def add(self, request: Request) -> None:
        sequence = Sequence(
            request, (request.priority, next(self._arrivals)), np.array(request.prompt, np.int32)
        )
        if request.adapter:
            self.adapters.arrive(sequence)
        self.sequences[request.id] = sequence
        self._stoppers[list(request.stop_token_ids)] += 1
        heapq.heappush(self._waiting, sequence)

    def remove(self, request_id: int) -> None:
        sequence = self.sequences.pop(request_id, None)
        if sequence is None:
            return
        self._stoppers[list(sequence.request.stop_token_ids)] -= 1
        if sequence.row is not None:
            self._vacate(sequence.row)
            return
        if sequence.request.adapter:
            self.adapters.leave(sequence, self._waiting)
        if len(self._waiting) > 2 * len(self.sequences):
            self._waiting = sorted(filter(self._is_live, self._waiting))

    def load_adapter(self, adapter: Adapter, kept: Iterable[str]) -> None:
        self.adapters.load(adapter, [*kept, *(each.request.adapter for each in self.sequences.values())])

    def schedule(self) -> SchedulerOutput | None:
        rows, preemptions = self.rows, self.preemptions
        chosen, counts = self._advance_running()
        # After a preemption there is no room to spare.
        admitted = (
            self._admit(self.limits.step_tokens - int(counts.sum()))
            if self.preemptions == preemptions
            else []
        )
        if admitted:
            chosen = np.append(chosen, [admission.row for admission, _ in admitted])
            counts = np.append(counts, [tokens for _, tokens in admitted])
        if not len(chosen):
            return None
        ends = rows.scheduled[chosen] + counts
        yields = (ends == rows.bound[chosen]).astype(np.int32)
        rows.scheduled[chosen] = ends
        rows.bound[chosen] += yields
        admissions, grants = [admission for admission, _ in admitted], self.tables.take_grants()
        scorings = self._scorings(chosen, counts - yields)
        plan = SchedulerOutput(chosen, counts, ends, yields, rows.epoch[chosen], admissions, grants, scorings)
        plan = self.drafting.extend(plan) if self.drafting else plan
        plan.moves, plan.adapter_moves = self.tables.pool.take_moves(), self.adapters.take_moves()
        if self.limits.stages > 1:
            plan.newest = rows.tokens[chosen, ends - 1]
        return plan

    def update(self, plan: SchedulerOutput, result: ModelRunnerOutput) -> StepOutput:
        rows = self.rows
        live = rows.epoch[plan.rows] == plan.epochs
        for index, scores in result.prompt_logprobs.items():
            if live[index]:
                rows.sequences[plan.rows[index]].prompt_logprobs += scores

        if self.drafting:
            self.drafting.settle(plan, result.gains, live)

        entry = result.gains.nonzero()[0]  # each token's place in the plan
        owners, kept = plan.rows[entry], live[entry]
        positions = rows.confirmed[owners] + (0 if plan.depths is None else plan.depths[entry])
        output = StepOutput()
        at_limit = positions + 1 == rows.limit[owners]
        for index in (self._stoppers[result.tokens] | at_limit).nonzero()[0].tolist():
            if kept[index]:
                request = rows.sequences[owners[index]].request
                stops = int(result.tokens[index]) in request.stop_token_ids
                if stops or at_limit[index]:
                    output.finished[request.id] = "stop" if stops else "length"
                    later = slice(index + 1, index + 1 + self.limits.drafts)
                    kept[later] &= owners[later] != owners[index]

        owners, positions, tokens = owners[kept], positions[kept], result.tokens[kept]
        rows.tokens[owners, positions] = tokens
        rows.confirmed[owners] = positions + 1  # where a row repeats, its last token counts
        output.ids, output.tokens = rows.ids[owners].tolist(), tokens.tolist()
        if result.logprobs:
            renumbered = (kept.cumsum() - 1).tolist()
            output.logprobs = {renumbered[at]: scores for at, scores in result.logprobs.items() if kept[at]}
        if result.vectors:
            output.vectors = {
                int(rows.ids[plan.rows[index]]): vector
                for index, vector in result.vectors.items()
                if live[index]
            }
        if rows.unstarted:
            self._report_starts(rows.unstarted.intersection(owners.tolist()), output)
        self._seal(plan.rows[live], plan.ends[live])
        for request_id in output.finished:
            self.remove(request_id)
        return output

    def _advance_running(self) -> tuple[np.ndarray, np.ndarray]:
        """Share the budget among the running rows, oldest first, preempting until their tokens fit."""
        rows = self.rows
        running = rows.running
        bound, scheduled = rows.bound[running], rows.scheduled[running]
        wanted = (bound - scheduled) * (bound < rows.limit[running])
        if self.limits.stages > 1:  # a row waits for its token, and rows take turns so that every stage works
            wanted *= bound == rows.confirmed[running]
            wanted *= (wanted > 0).cumsum() <= -(-len(running) // self.limits.stages)
        counts = np.minimum(wanted, self.limits.step_tokens - (wanted.cumsum() - wanted))
        ends = scheduled + counts
        for index in (ends > self.tables.capacity[running]).nonzero()[0].tolist():
            row = int(running[index])
            while row in rows.sequences and not self.tables.grow(row, int(ends[index])):
                victim = max(rows.sequences, key=lambda row: rows.sequences[row].rank)
                counts[running == victim] = 0
                self._preempt(victim)
        advancing = counts > 0
        return running[advancing], counts[advancing]

    def _admit(self, budget: int) -> list[tuple[Admission, int]]:
        """Seat waiting requests while there is room. Returns each with its tokens for this step."""
        admitted = []
        while budget > 0 and self._waiting and self.rows.free:
            sequence, row = self._waiting[0], self.rows.free[-1]
            adapter = sequence.request.adapter
            if self._is_live(sequence) and not (adapter and self.adapters.holds_back(sequence)):
                fits = self._chunks or len(sequence.tokens) <= budget
                computed = self.tables.open(row, sequence) if fits else None
                if computed is None:
                    break
                tokens = min(len(sequence.tokens) - computed, budget)
                self.tables.grow(row, computed + tokens)
                admitted.append((Admission(row, sequence.request, sequence.tokens, computed), tokens))
                self.rows.occupy(sequence, computed)
                if adapter:
                    self.adapters.seat(sequence)
                # An encoder takes each item whole, however little of it this step reaches.
                reached = (
                    item for item in sequence.request.media if item.overlaps(computed, computed + tokens)
                )
                budget -= max(tokens, sum(item.length for item in reached))
                if sequence.scheduled_at is None:
                    self._count_hit(sequence, computed)
            heapq.heappop(self._waiting)
        return admitted

    def _count_hit(self, sequence: Sequence, computed: int) -> None:
        sequence.scheduled_at, sequence.cached_tokens = time.monotonic(), computed
        asked, on_device = len(sequence.request.prompt), computed - sequence.loaded_tokens
        self.prefix_queried_tokens += asked
        self.prefix_hit_tokens += on_device
        if self.tables.offload:
            self.external_queried_tokens += asked - on_device
            self.external_hit_tokens += sequence.loaded_tokens

    def _scorings(self, chosen: np.ndarray, counts: np.ndarray) -> list[PromptScoring]:
        return [
            PromptScoring(
                index, int(counts[index]), self.rows.sequences[row].request.sampling.prompt_logprobs or 0
            )
            for row in self.rows.unstarted
            if self.rows.sequences[row].scores_prompt
            for index in ((chosen == row) & (counts > 0)).nonzero()[0].tolist()
        ]

    def _report_starts(self, starting: set[int], output: StepOutput) -> None:
        self.rows.unstarted -= starting
        for row in starting:
            sequence = self.rows.sequences[row]
            scores = sequence.prompt_logprobs if sequence.scores_prompt else None
            output.started[sequence.request.id] = Started(
                sequence.cached_tokens, scores, sequence.scheduled_at
            )
            sequence.started, sequence.prompt_logprobs = True, []

    def _seal(self, advanced: np.ndarray, ends: np.ndarray) -> None:
        blocks = np.minimum(ends, self.rows.confirmed[advanced] - 1) // self.limits.block_size
        for index in (blocks > self.tables.sealed[advanced]).nonzero()[0].tolist():
            row = int(advanced[index])
            self.tables.seal(row, self.rows.sequences[row], int(blocks[index]))

    def _is_live(self, sequence: Sequence) -> bool:
        return self.sequences.get(sequence.request.id) is sequence

    def _preempt(self, row: int) -> None:
        sequence = self._vacate(row)
        sequence.prompt_logprobs = []
        heapq.heappush(self._waiting, sequence)
        self.preemptions += 1

    def _vacate(self, row: int) -> Sequence:
        if (sequence := self.rows.sequences[row]).request.adapter:
            self.adapters.leave(sequence, self._waiting)
        # A step in flight may still write to these blocks, but it runs before any step of their next owner.
        self.tables.close(row)
        return self.rows.vacate(row)
