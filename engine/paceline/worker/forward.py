"""The model's forward pass: from a scheduled step to the hidden states that logits are computed from."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.models.interfaces import Model
from paceline.step import Limits, PromptLogprobsRequest, SchedulerOutput
from paceline.worker.cascade import Cascade
from paceline.worker.cuda_graphs import GraphCapturer, graph_sizes
from paceline.worker.inputs import BatchShape, DeviceLayout, StepInputs, lay_out
from paceline.worker.kv_cache import BlockTableId, KVCache
from paceline.worker.lora import LoRAManager
from paceline.worker.multimodal.encoder_runner import EncoderRunner
from paceline.worker.slots import DeviceSlots
from paceline_kernels import ops
from paceline_kernels.attention.jobs import LONG_STEP, AttentionJobs, JobPlanner
from paceline_kernels.attention.mla_jobs import ExpandedJobs, ExpansionPlanner, expanded_tile
from paceline_kernels.attention.rope import PagedTokens
from paceline_kernels.cpu.graph import CpuGraph
from paceline_kernels.recurrent.state import RecurrentBatch

# A CPU's graph keeps every layer's activations, and in a larger step Python's share of the time is small.
MAX_CPU_GRAPH_TOKENS = 4


class ModelForward:
    """Runs the model, under a CUDA graph where one fits.

    Attention reads a list of jobs from a fixed buffer, so steps that include prefill replay graphs too.
    """

    def __init__(
        self,
        model: Model,
        caches: Sequence[KVCache],
        slots: DeviceSlots,
        limits: Limits,
        hidden: Tensor,
        *,
        batch_invariant: bool = False,
        num_in_flight: int | None = None,
        encoder_runner: EncoderRunner | None = None,
        lora: LoRAManager | None = None,
        decode_only: bool = False,
        shares_prefixes: bool = False,
        cpu_graphs: bool = False,
    ) -> None:
        """`hidden` is the fixed buffer that gets the hidden state of each position that samples.

        `decode_only` promises that every token of every step samples, as in a draft head's.
        `shares_prefixes` allows cascade attention, for which `run` must see every step.
        `cpu_graphs` lets a CPU replay its small decode steps.
        """
        self._model, self._slots, self._limits, self._hidden = model, slots, limits, hidden
        self._encoder_runner, self._lora, self._decode_only = encoder_runner, lora, decode_only
        self._has_state = any(group.kind == "recurrent" for cache in caches for group in cache.groups)
        # Layers share attention metadata if they read the same block table and their work divides alike.
        metadata: dict[tuple[BlockTableId, JobPlanner | None], int] = {}
        table_ids = {layer: table_id for cache in caches for layer, table_id in cache.block_table_ids.items()}
        for layer in model.attentions:
            planner = None
            if ops.runs_triton(hidden.device):  # no other implementation takes jobs
                planner = layer.job_planner(hidden.dtype, batch_invariant, limits.max_drafts + 1)
            layer.metadata_index = metadata.setdefault((table_ids[layer], planner), len(metadata))
        self._planners = list(dict.fromkeys(planner for _, planner in metadata if planner))
        self._metadata = [
            (slots.block_tables[table_id], self._planners.index(planner) if planner else None)
            for table_id, planner in metadata
        ]
        self._expansion = None
        if self._planners and any(layer.spec.kv_lora_rank for layer in model.attentions):
            self._expansion = ExpansionPlanner(expanded_tile(hidden.itemsize))
        self._cascade = Cascade.of(model.attentions, list(metadata), limits) if shares_prefixes else None
        tokens, logits = limits.max_num_batched_tokens, limits.max_num_logits
        most_jobs = tuple(
            count
            for each in self._planners
            for count in (each.max_decode_jobs(logits), tokens + each.max_prefill_splits)
        )
        most_jobs += self._expansion.max_jobs(tokens) if self._expansion else ()
        largest = self._with_prefixes(BatchShape(tokens, tokens + logits, most_jobs))
        self.inputs = StepInputs(limits, largest, num_in_flight or limits.queue_depth, hidden.device)
        self._ids = torch.zeros(tokens, dtype=torch.int32, device=hidden.device)
        self._lora_variants = lora.variants if lora else (False,)
        self._graphs: dict[tuple[BatchShape, bool], Callable[[], Tensor]] = {}  # by shape and use of LoRA
        self._capturer: GraphCapturer | None = None
        self._cpu_graphs: dict[BatchShape, CpuGraph] | None = None
        if cpu_graphs and ops.runs_c(hidden.device, hidden.dtype) and not (encoder_runner or lora):
            self._cpu_graphs = defaultdict(CpuGraph)
        self._decode_shapes: list[BatchShape] = []
        self._mixed_shapes: list[BatchShape] = []

    def run(self, step: SchedulerOutput, prompt_states: Sequence[PromptLogprobsRequest] = ()) -> Tensor:
        """Fill `hidden`, and return the hidden states of the tokens that `prompt_states` asks for."""
        if self._encoder_runner:
            self._encoder_runner.prepare(step)
        uses_lora = self._lora.prepare(step) if self._lora else False
        planners = [planner.for_step(step.query_lens, step.seq_lens) for planner in self._planners]
        layout = lay_out(step, planners, prompt_states, self._expansion)
        shape = layout.shape
        padded = self._graph_shape(shape) if planners == self._planners and not prompt_states else None
        shape = padded or shape
        if self._cascade and (prefixes := self._cascade.lay_out(step, shape)):
            layout, shape = layout._replace(prefixes=prefixes), self._with_prefixes(shape)
        self.inputs.send(step, layout, shape)
        if padded:
            return self._graph(shape, uses_lora)()
        return self._compute(shape, step.num_logits, uses_lora, planners)

    def dummy_run(self, num_tokens: int) -> None:
        """Run a step of padding, to compile its kernels or to measure its memory."""
        shape = self._decode_shape(num_tokens) if self._decode_only else self._mixed_shape(num_tokens)
        planners = [each.for_long_steps() if num_tokens > LONG_STEP else each for each in self._planners]
        shapes = {shape, self._with_prefixes(shape) if num_tokens == 1 else shape}
        for shape, uses_lora in product(sorted(shapes), self._lora_variants):
            self.inputs.send_padding(shape)
            self._compute(shape, shape.num_logits, uses_lora, planners)

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        mixed_sizes = [size for size in graph_sizes(self._limits.max_num_batched_tokens) if size >= 16]
        self._decode_shapes = list(map(self._decode_shape, graph_sizes(self._limits.max_num_logits)))
        self._mixed_shapes = [] if self._decode_only else list(map(self._mixed_shape, mixed_sizes))
        variants = product(self._decode_shapes + self._mixed_shapes, self._lora_variants)
        self._capturer, self._graphs = capturer, {}
        # Largest first, so that the others fit in the memory that it frees.
        for shape, uses_lora in sorted(variants, reverse=True):
            self._graph(shape, uses_lora)

    def _graph(self, shape: BatchShape, uses_lora: bool) -> Callable[[], Tensor]:
        """Most traffic shares no long prefix, so the graphs that attend to one are captured on first use."""
        if (shape, uses_lora) not in self._graphs:
            assert self._capturer
            work = partial(self._compute, shape, shape.num_logits, uses_lora, self._planners)
            self._graphs[shape, uses_lora] = self._capturer.capture(work)
        return self._graphs[shape, uses_lora]

    def _with_prefixes(self, shape: BatchShape) -> BatchShape:
        return shape._replace(num_prefix_jobs=self._cascade.max_jobs(shape)) if self._cascade else shape

    def _decode_shape(self, num_tokens: int) -> BatchShape:
        jobs = (count for planner in self._planners for count in (planner.max_decode_jobs(num_tokens), 0))
        return BatchShape(num_tokens, 0, tuple(jobs))

    def _mixed_shape(self, num_tokens: int) -> BatchShape:
        num_logits, jobs = min(num_tokens, self._limits.max_num_logits), []
        for planner in self._planners:
            # Padding jobs are cheap but not free, so a step of very many short prompts takes a larger graph.
            prefill_jobs = num_tokens // planner.tokens_per_prefill_job + max(num_tokens // 64, 4)
            prefill_jobs = min(prefill_jobs, num_tokens) + planner.max_prefill_splits
            jobs += [planner.max_decode_jobs(num_logits), prefill_jobs]
        jobs += self._expansion.max_jobs(num_tokens, in_graph=True) if self._expansion else ()
        return BatchShape(num_tokens, num_logits, tuple(jobs))

    def _graph_shape(self, shape: BatchShape) -> BatchShape | None:
        """Return the smallest captured shape that holds this one."""
        shapes = self._decode_shapes if shape.is_decode else self._mixed_shapes
        return next(filter(shape.fits_in, shapes[bisect_left(shapes, shape[:1]) :]), None)

    def _compute(
        self, shape: BatchShape, num_logits: int, uses_lora: bool, planners: list[JobPlanner]
    ) -> Tensor:
        layout, ids = self.inputs.device_layout(shape), self._ids[: shape.num_tokens]
        logits_indices = None if shape.is_decode else layout.logits_indices
        # Kernels read metadata early (see `pdl_wait`), so none may be written after `gather_inputs`.
        lora_slots = (
            self._lora.token_slots(uses_lora, layout.token_slots, logits_indices) if self._lora else None
        )
        ops.gather_inputs(self._slots.state, self._slots.tokens, layout.token_slots, layout.positions, ids)
        launches, expanded = _attention_jobs(layout, planners), None
        if self._expansion and not shape.is_decode and len(layout.jobs[-3]):
            expanded = ExpandedJobs(self._expansion.tile, *layout.jobs[-3:])
        jobs: list[Sequence[AttentionJobs]] = [
            () if planner is None else launches[planner] for _, planner in self._metadata
        ]
        if self._cascade and layout.prefixes:
            self._cascade.attach(jobs, *layout.prefixes)
        query_start_loc, recurrent = self.inputs.query_start_loc[: num_logits + 1], None
        if self._has_state:
            recurrent = RecurrentBatch(
                query_start_loc=query_start_loc[: self._limits.max_num_seqs + 1],
                request_slots=layout.token_slots,
                positions=layout.positions,
                block_table=self._slots.state_blocks,
                snapshot_positions=self._slots.snapshot_positions,
                decode_only=shape.is_decode,
            )
        batch = Batch(
            ids=ids,
            groups=[PagedTokens(layout.token_slots, layout.positions, table) for table, _ in self._metadata],
            jobs=jobs,
            logits_indices=logits_indices,
            query_start_loc=query_start_loc,
            images=self._encoder_runner.image_embeddings(layout.token_slots)
            if self._encoder_runner
            else None,
            lora_slots=lora_slots,
            recurrent=recurrent,
            expanded=expanded,
        )
        hidden, forward = self._hidden, partial(self._model.forward, batch)
        if self._cpu_graphs is not None and shape.is_decode and shape.num_tokens <= MAX_CPU_GRAPH_TOKENS:
            forward = partial(self._cpu_graphs[shape].run, forward)
        states = ops.with_cpu_threads(hidden.device, hidden.dtype, forward)
        hidden[:num_logits] = states[:num_logits]
        return states[num_logits:] if len(states) > num_logits else hidden[:0]


def _attention_jobs(layout: DeviceLayout, planners: list[JobPlanner]) -> list[list[AttentionJobs]]:
    """Return the launches of attention for each planner: decode, prefill, or both."""
    launches = []
    for planner, decode, prefill in zip(planners, layout.jobs[::2], layout.jobs[1::2], strict=False):
        both = AttentionJobs(planner.decode_tile, decode), AttentionJobs(planner.prefill_tile, prefill)
        launches.append([each for each in both if len(each.table)])
    return launches
