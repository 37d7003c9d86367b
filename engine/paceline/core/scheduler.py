"""Decides how many tokens each request advances in the next step, and takes in the output of past steps.

There are no prefill and decode phases. A request has computed some of its tokens, and a step computes more of
them within a token budget. Chunked prefill, a prefix cache hit and resuming after preemption all follow.
"""

import heapq
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import count
from operator import attrgetter

import numpy as np

from paceline.core.kv_cache.coordinator import KVCacheCoordinator, PrefixHit
from paceline.core.lora import LoRAScheduler
from paceline.core.output_collector import OutputCollector
from paceline.core.sequence import Sequence
from paceline.core.slots import RequestSlots
from paceline.core.speculation.draft_scheduler import DraftScheduler
from paceline.core.step_time import StepTimer
from paceline.core.time_budget import StepTimeTarget, TimeBudget
from paceline.core.token_masks.mask_scheduler import MaskScheduler
from paceline.messages import Adapter, Request, StepOutput
from paceline.step import (
    KVCacheConfig,
    Limits,
    ModelRunnerOutput,
    NewRequest,
    PromptLogprobsRequest,
    SchedulerOutput,
)


@dataclass(frozen=True)
class SchedulingPolicy:
    """The settings of the same names in `EngineConfig`, and what `StepTimeTarget` must know of the model."""

    enable_prefix_caching: bool = True
    enable_chunked_prefill: bool = True
    long_prefill_token_threshold: int = 0
    scheduling_policy: str = "priority"
    target_step_ms: float = 0
    efficient_tokens: int = 1  # the fewest in a step that make it worth reading the weights


@dataclass
class SchedulerTotals:
    preemptions: int = 0
    prefix_queried_tokens: int = 0
    prefix_hit_tokens: int = 0
    external_queried_tokens: int = 0
    external_hit_tokens: int = 0


class Scheduler:
    def __init__(
        self,
        limits: Limits,
        kv_cache_config: KVCacheConfig,
        vocab_size: int,
        policy: SchedulingPolicy = SchedulingPolicy(),
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.limits, self._policy = limits, policy
        self.slots = RequestSlots(limits)
        self.kv_cache = KVCacheCoordinator(limits, kv_cache_config, policy.enable_prefix_caching)
        self.drafts = DraftScheduler(limits, self.slots, self.kv_cache) if limits.max_drafts else None
        self.masks = MaskScheduler(self.slots, vocab_size)
        self.lora = LoRAScheduler(limits.max_loras)
        self.sequences: dict[int, Sequence] = {}  # by request id
        self.totals = SchedulerTotals()
        self._outputs = OutputCollector(self.slots, vocab_size, limits.max_drafts)
        self._timer = StepTimer(clock)
        self._target: StepTimeTarget | None = None
        if policy.target_step_ms:
            self._target = StepTimeTarget(policy.target_step_ms / 1000, policy.efficient_tokens, self.slots)
        self._waiting: list[Sequence] = []  # a heap; aborted ones leave when they reach the top
        self._arrivals = count()
        self._num_calls = 0
        # The last request that found no slot or no blocks, and the last that could preempt nobody for them.
        self._stalled: Sequence | None = None
        self._cannot_preempt: Sequence | None = None
        self._has_custom_processors = np.zeros(limits.max_num_seqs, bool)
        self._indivisible_slots: set[int] = set()  # of requests with `has_indivisible_media`

    def add(self, request: Request) -> None:
        # Interleave the sequences of different API calls, so that one with n=256 does not block the next.
        self._num_calls += request.index == 0
        priority = request.priority if self._policy.scheduling_policy == "priority" else 0
        sequence = Sequence(request, priority, self._num_calls + request.index, next(self._arrivals))
        if request.adapter:
            self.lora.add(sequence)
        self.sequences[request.id] = sequence
        self._outputs.add(request)
        self.masks.add(sequence)
        self._enqueue([sequence])

    def remove(self, request_id: int) -> None:
        """Forget a request that has finished or was aborted, and free what it holds."""
        sequence = self.sequences.pop(request_id, None)
        if sequence is None:
            return
        self._outputs.remove(sequence.request)
        self.masks.remove(sequence)
        if self.drafts:
            self.drafts.finish(sequence)
        if sequence.slot is not None:
            self._release_slot(sequence.slot)
            return
        if sequence.request.adapter:
            self._enqueue(self.lora.release(sequence))
        if len(self._waiting) > 2 * len(self.sequences):
            self._waiting = sorted(filter(self._is_live, self._waiting))

    def preempt_all(self) -> None:
        """Send every running request back to the queue, as when the KV cache's contents are lost."""
        for sequence in list(self.slots.sequences.values()):
            self._preempt(sequence)

    def load_adapter(self, adapter: Adapter, kept: Iterable[str]) -> None:
        self.lora.load(adapter, [*kept, *(each.request.adapter for each in self.sequences.values())])

    def resume_paused(self, output: StepOutput) -> None:
        """Let the requests whose token mask is ready run again, and fail those whose constraint has."""
        for sequence, error in self.masks.resume_ready():
            if error:
                output.finished[sequence.request.id], output.errors[sequence.request.id] = "error", error
                self.remove(sequence.request.id)
            elif sequence.slot is None:
                self._enqueue([sequence])

    def schedule(self) -> SchedulerOutput | None:
        """Return the next step, or None if no request can advance."""
        if self._stalled is not self._cannot_preempt:
            self._preempt_for_stalled()
        preemptions = self.totals.preemptions
        wanted = self._wanted_tokens()
        time_budget = self._target.budget(wanted, len(self._waiting)) if self._target else None
        slots, query_lens = self._schedule_running(wanted, time_budget)
        new_requests: list[NewRequest] = []
        # A preemption shows that there is no room.
        if self._waiting and self.totals.preemptions == preemptions:
            new_requests, new_lens = self._schedule_waiting(int(query_lens.sum()), time_budget)
            if new_requests:
                slots = np.append(slots, [new.slot for new in new_requests])
                query_lens = np.append(query_lens, new_lens)
        is_full = bool(time_budget and time_budget.is_spent)
        return self._build_step(slots, query_lens, new_requests, is_full) if len(slots) else None

    def update(self, step: SchedulerOutput, result: ModelRunnerOutput, output: StepOutput) -> None:
        """Take in what a step sampled, and append what the front end needs of it to `output`."""
        slots, seconds = self.slots, self._timer.finish(step)
        if self._target:
            self._target.model.record(step, seconds)
        live = slots.epochs[step.slots] == step.epochs  # not finished, aborted or preempted meanwhile
        for index, logprobs in result.prompt_logprobs.items():
            if live[index]:
                slots.sequences[step.slots[index]].prompt_logprobs += logprobs
        for index, vector in result.vectors.items():
            if live[index]:
                output.vectors[int(slots.request_ids[step.slots[index]])] = vector
        if step.num_drafts is not None or step.masked:
            self._roll_back(step, result.num_sampled, live)
        if self.drafts:
            self.drafts.record(step, result.num_sampled, live, seconds)
        finished = self._outputs.append_tokens(step, result, live, output)
        self._commit(step.slots[live], step.seq_lens[live])
        for request_id in finished:
            self.remove(request_id)

    def _wanted_tokens(self) -> np.ndarray:
        """Return how many tokens each running request would compute in this step, given the room."""
        slots, running = self.slots, self.slots.running
        expected, computed = slots.num_expected_tokens[running], slots.num_computed_tokens[running]
        wanted = (expected - computed) * (expected < slots.max_num_tokens[running])
        if self.masks.paused:
            wanted[np.isin(running, [each.slot for each in self.masks.paused if each.slot is not None])] = 0
        if (stages := self.limits.pipeline_stages) > 1:
            wanted *= expected == slots.num_tokens[running]  # the first stage must be sent the last token
            wanted *= (wanted > 0).cumsum() <= -(-len(running) // stages)  # leave work for every stage
        if self._policy.long_prefill_token_threshold:
            wanted = np.minimum(wanted, self._max_chunk())
        return wanted

    def _schedule_running(
        self, wanted: np.ndarray, time_budget: TimeBudget | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Share the budgets among the running requests, oldest first. Return slots and token counts."""
        slots, running = self.slots, self.slots.running
        computed, budget = slots.num_computed_tokens[running], self.limits.max_num_batched_tokens
        if time_budget:
            for index in (wanted > 1).nonzero()[0].tolist():
                wanted[index] = time_budget.take(int(computed[index]), int(wanted[index]))
        if self._indivisible_slots:
            self._round_to_images(wanted, np.full_like(wanted, budget))
        query_lens = np.minimum(wanted, budget - (wanted.cumsum() - wanted))
        if self._indivisible_slots:
            self._round_to_images(query_lens, budgets=query_lens)
        seq_lens = computed + query_lens
        for index in (seq_lens > self.kv_cache.capacity[running]).nonzero()[0].tolist():
            for victim in self._allocate_or_preempt(int(running[index]), int(seq_lens[index])):
                query_lens[running == victim] = 0
        for index in (query_lens > 1).nonzero()[0].tolist():
            slot = int(running[index])
            self.kv_cache.publish(slot, slots.sequences[slot], int(seq_lens[index]))
        advancing = query_lens > 0
        return running[advancing], query_lens[advancing]

    def _round_to_images(self, query_lens: np.ndarray, budgets: np.ndarray) -> None:
        """Change the running requests' `query_lens` so that none ends inside an indivisible image."""
        slots = self.slots
        for index in (np.isin(slots.running, list(self._indivisible_slots)) & (query_lens > 0)).nonzero()[0]:
            slot = slots.running[index]
            start = slots.num_computed_tokens[slot]
            query_lens[index] = slots.sequences[slot].chunk_len(start, query_lens[index], budgets[index])

    def _allocate_or_preempt(self, slot: int, num_tokens: int) -> list[int]:
        """Get a slot its blocks, preempting the last in order until they fit. Return the preempted slots."""
        slots, victims = self.slots, []
        if slot in slots.sequences:
            settled = min(int(slots.num_computed_tokens[slot]), int(slots.num_tokens[slot]) - 1)
            self.kv_cache.commit(slot, slots.sequences[slot], settled)
        while slot in slots.sequences and not self.kv_cache.allocate(slot, num_tokens):
            victims.append(self._preempt(self._last_running()))
        return victims

    def _schedule_waiting(
        self, used_tokens: int, time_budget: TimeBudget | None
    ) -> tuple[list[NewRequest], list[int]]:
        """Admit waiting requests in order while there is room. Return them, and their tokens in this step."""
        budget, new_requests, query_lens = self.limits.max_num_batched_tokens - used_tokens, [], []
        deferred: list[Sequence] = []  # they wait for a snapshot, and let later requests pass
        while budget > 0 and self._waiting and len(deferred) < self.limits.max_num_seqs:
            if time_budget and time_budget.is_spent:
                break
            sequence, request = self._waiting[0], self._waiting[0].request
            if not self._is_live(sequence) or (request.adapter and self.lora.park_if_waiting(sequence)):
                heapq.heappop(self._waiting)
                continue
            if not self._may_start(sequence, budget):
                break
            slot = self.slots.free[-1] if self.slots.free else None
            if slot is not None and self.kv_cache.awaits_snapshot(sequence):
                deferred.append(heapq.heappop(self._waiting))
                continue
            if slot is None or (hit := self.kv_cache.admit(slot, sequence)) is None:
                self._stalled = sequence
                break
            heapq.heappop(self._waiting)
            query_len = self._first_chunk_len(sequence, hit.num_tokens, budget, time_budget)
            start, end = hit.num_tokens, hit.num_tokens + query_len
            new_requests.append(NewRequest(slot, request, sequence.tokens, start))
            query_lens.append(query_len)
            self.kv_cache.allocate(slot, end)
            self.kv_cache.publish(slot, sequence, end)
            self._take_slot(slot, sequence, hit)
            # An encoder takes each image whole, however little of it this step reaches.
            budget -= max(query_len, sum(item.length for item in request.media if item.overlaps(start, end)))
        for sequence in deferred:
            heapq.heappush(self._waiting, sequence)
        return new_requests, query_lens

    def _first_chunk_len(
        self, sequence: Sequence, start: int, budget: int, time_budget: TimeBudget | None = None
    ) -> int:
        wanted = min(len(sequence.tokens) - start, budget, self._max_chunk())
        return sequence.chunk_len(start, time_budget.take(start, wanted) if time_budget else wanted, budget)

    def _may_start(self, sequence: Sequence, budget: int) -> bool:
        """Return whether a prompt may begin in a step that has `budget` tokens left."""
        if sequence.has_indivisible_media and not self._first_chunk_len(
            sequence, self.kv_cache.num_cached_tokens(sequence), budget
        ):
            return False
        if self._policy.enable_chunked_prefill and self.kv_cache.managers:
            return True
        uncached = len(sequence.tokens) - self.kv_cache.num_cached_tokens(sequence)
        return uncached <= budget or uncached > self.limits.max_num_batched_tokens

    def _max_chunk(self) -> int:
        """Return the most tokens that one request may compute in a step."""
        policy = self._policy
        is_shared = len(self.sequences) > 1 and policy.enable_chunked_prefill and self.kv_cache.managers
        return (is_shared and policy.long_prefill_token_threshold) or self.limits.max_num_batched_tokens

    def _build_step(
        self, slots: np.ndarray, query_lens: np.ndarray, new_requests: list[NewRequest], is_full: bool
    ) -> SchedulerOutput:
        state = self.slots
        seq_lens = state.num_computed_tokens[slots] + query_lens
        samples = seq_lens == state.num_expected_tokens[slots]
        state.num_computed_tokens[slots] = seq_lens
        state.num_expected_tokens[slots] += samples
        step = SchedulerOutput(slots, query_lens, seq_lens, samples, state.epochs[slots])
        step.new_requests = new_requests
        self._timer.start(step)
        if state.unstarted:
            step.prompt_logprobs = self._prompt_logprobs_requests(slots, query_lens - samples)
        if self.masks.masked_slots:
            step.masked = (np.isin(slots, list(self.masks.masked_slots)) & samples).nonzero()[0].tolist()
        if self.drafts:
            # A Python logits processor may keep state, so it must not see tokens that are then rejected.
            may_draft = ~(self._has_custom_processors[slots] | is_full)
            for index in step.masked:
                may_draft[index] &= not self.masks.is_slow(state.sequences[slots[index]])
            self.drafts.add_drafts(step, may_draft)
        self.kv_cache.add_to_step(step)
        step.lora_updates = self.lora.take_updates()
        if self.limits.pipeline_stages > 1:
            step.last_tokens = state.tokens[slots, seq_lens - 1]
        return step

    def _prompt_logprobs_requests(self, slots: np.ndarray, counts: np.ndarray) -> list[PromptLogprobsRequest]:
        sequences = self.slots.sequences
        return [
            PromptLogprobsRequest(
                index, int(counts[index]), sequences[slot].request.sampling.prompt_logprobs or 0
            )
            for slot in self.slots.unstarted
            if sequences[slot].needs_prompt_logprobs
            for index in ((slots == slot) & (counts > 0)).nonzero()[0].tolist()
        ]

    def _roll_back(self, step: SchedulerOutput, num_sampled: np.ndarray, live: np.ndarray) -> None:
        """Take back the tokens that a step did not gain: rejected drafts, and tokens whose mask was late."""
        expected = step.samples + (0 if step.num_drafts is None else step.num_drafts)
        missing = (expected - num_sampled) * live
        self.slots.num_expected_tokens[step.slots] -= missing
        self.slots.num_computed_tokens[step.slots] -= missing

    def _commit(self, slots: np.ndarray, seq_lens: np.ndarray) -> None:
        settled = np.minimum(seq_lens, self.slots.num_tokens[slots] - 1)
        has_new_block = settled // self.limits.block_size > self.kv_cache.num_committed[slots]
        for index in has_new_block.nonzero()[0].tolist():
            slot = int(slots[index])
            self.kv_cache.commit(slot, self.slots.sequences[slot], int(settled[index]))

    def _is_live(self, sequence: Sequence) -> bool:
        return self.sequences.get(sequence.request.id) is sequence

    def _enqueue(self, sequences: Iterable[Sequence]) -> None:
        for sequence in sequences:
            if sequence not in self.masks.paused:  # or `resume_paused` will
                heapq.heappush(self._waiting, sequence)

    def _last_running(self) -> Sequence:
        return max(self.slots.sequences.values(), key=attrgetter("order"))

    def _preempt_for_stalled(self) -> None:
        """Preempt the last running sequence if a stalled one outranks it. A call's first choice is spared."""
        stalled = self._cannot_preempt = self._stalled
        if stalled and stalled.slot is None and self._is_live(stalled) and self.slots.sequences:
            victim = self._last_running()
            if victim.request.index and stalled < victim:
                self._preempt(victim)
                self._cannot_preempt = None

    def _preempt(self, sequence: Sequence) -> int:
        """Send a running request back to the queue, to be recomputed. Return the slot that it had."""
        slot = sequence.slot
        assert slot is not None
        self._release_slot(slot)
        sequence.prompt_logprobs = []
        self._enqueue([sequence])
        self.totals.preemptions += 1
        return slot

    def _take_slot(self, slot: int, sequence: Sequence, hit: PrefixHit) -> None:
        request = sequence.request
        self.slots.assign(sequence, hit.num_tokens)
        self.masks.admit(slot, sequence)
        if sequence.has_indivisible_media:
            self._indivisible_slots.add(slot)
        self._has_custom_processors[slot] = bool(
            request.logits_processors and request.logits_processors.processors
        )
        if request.adapter:
            self.lora.acquire(sequence)
        if sequence.scheduled_at is None:
            sequence.scheduled_at, sequence.num_cached_tokens = time.monotonic(), hit.num_tokens
            if self.kv_cache.looks_up(sequence):
                self._count_lookup(len(request.prompt), hit)

    def _count_lookup(self, num_prompt_tokens: int, hit: PrefixHit) -> None:
        on_device = hit.num_tokens - hit.num_host_tokens
        self.totals.prefix_queried_tokens += num_prompt_tokens
        self.totals.prefix_hit_tokens += on_device
        if self.kv_cache.offload:
            self.totals.external_queried_tokens += num_prompt_tokens - on_device
            self.totals.external_hit_tokens += hit.num_host_tokens

    def _release_slot(self, slot: int) -> None:
        sequence = self.slots.sequences[slot]
        if sequence.request.adapter:
            self._enqueue(self.lora.release(sequence))
        # A step in flight may still write to these blocks, but it runs before any step of their next owner.
        self.kv_cache.free(slot)
        self.masks.release(slot)
        self._indivisible_slots.discard(slot)
        self.slots.release(slot)
