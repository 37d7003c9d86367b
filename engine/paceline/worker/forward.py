"""The first half of a step: from the plan to the hidden states that logits are made from."""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial
from itertools import product
from operator import le

import numpy as np
import torch
from torch import Tensor

from paceline.layers.batch import Batch
from paceline.models import Model
from paceline.step import Limits, SchedulerOutput
from paceline.weights.lora import AdapterSlots
from paceline.worker.cuda_graphs import GraphRecorder, graph_sizes
from paceline.worker.inputs import Shape, StepInputs, lay_out
from paceline.worker.lora import AdapterStore
from paceline.worker.multimodal.encoder_runner import Feed
from paceline.worker.slots import DeviceRows
from paceline_kernels import ops
from paceline_kernels.attention.jobs import JOB_WIDTH, LONG_STEP, AttentionJobs, JobPlanner
from paceline_kernels.attention.rope import PagedTokens


class Body:
    def __init__(
        self,
        model: Model,
        rows: DeviceRows,
        planner: JobPlanner,
        limits: Limits,
        depth: int,
        hidden: Tensor,
        feed: Feed | None,
        adapters: AdapterSlots | None = None,
    ) -> None:
        self._model, self._rows, self._limits, self._hidden, self._feed = model, rows, limits, hidden, feed
        self._planner, self._has_jobs = planner, ops.runs_triton(hidden.device)
        tokens = limits.step_tokens
        largest = Shape(tokens, tokens + limits.rows, planner.most_narrow_jobs(limits.rows), tokens)
        self.inputs = StepInputs(limits, largest, depth, hidden.device)
        self._ids = torch.zeros(tokens, dtype=torch.int32, device=hidden.device)
        self._adapters = AdapterStore(adapters, limits.rows, hidden) if adapters else None
        self._variants = self._adapters.variants if self._adapters else (False,)
        self._graphs: dict[tuple[Shape, bool], Callable[[], Tensor]] = {}
        self._shapes: dict[bool, list[Shape]] = {False: [], True: []}  # by whether they have wide jobs

    def run(self, plan: SchedulerOutput) -> Tensor:
        """Fill `hidden` with one state for each row. Return those of the tokens that score a prompt."""
        if self._feed:
            self._feed.prepare(plan)
        adapted = self._adapters.apply(plan) if self._adapters else False
        planner = self._planner.for_step(plan.counts, plan.ends)
        layout = lay_out(plan, planner if self._has_jobs else None)
        shape = layout.shape
        padded = None if plan.scorings or planner is not self._planner else self._graph_shape(shape)
        counts = plan.counts if plan.depths is None else np.where(plan.depths, -plan.depths, plan.counts)
        self.inputs.send(plan.rows, counts, layout, padded or shape)
        if padded:
            return self._graphs[padded, adapted]()
        return self._compute(shape, len(plan.rows), adapted, planner)

    def rehearse(self, tokens: int) -> None:
        """Run a step of padding, to compile its kernels or to measure its memory."""
        shape = self._mixed_shape(tokens)
        planner = self._planner.for_long_steps() if tokens > LONG_STEP else self._planner
        for adapted in self._variants:
            self.inputs.send_padding(shape)
            self._compute(shape, shape.wanted, adapted, planner)

    def record_graphs(self, recorder: GraphRecorder) -> None:
        # Steps of one token a row are the commonest, and need neither wide jobs nor a choice of tokens.
        self._shapes = {
            False: [
                Shape(size, 0, self._planner.most_narrow_jobs(size), 0)
                for size in graph_sizes(self._limits.rows)
            ],
            True: [self._mixed_shape(size) for size in graph_sizes(self._limits.step_tokens) if size >= 16],
        }
        # Largest first, so that the others fit in the memory that it frees.
        for shape, adapted in sorted(product(self._shapes[False] + self._shapes[True], self._variants))[::-1]:
            work = partial(self._compute, shape, shape.wanted or shape.tokens, adapted, self._planner)
            self._graphs[shape, adapted] = recorder.record(work)

    def _mixed_shape(self, tokens: int) -> Shape:
        rows = min(tokens, self._limits.rows)
        # Padding jobs are cheap but not free: a step of very many short prompts takes a larger graph.
        wide_jobs = min(tokens // self._planner.tokens_a_wide_job + max(tokens // 64, 4), tokens)
        return Shape(tokens, rows, self._planner.most_narrow_jobs(rows), wide_jobs)

    def _graph_shape(self, shape: Shape) -> Shape | None:
        shapes = self._shapes[shape.wide_jobs > 0]
        return next(
            (padded for padded in shapes[bisect_left(shapes, shape[:1]) :] if all(map(le, shape, padded))),
            None,
        )

    def _compute(self, shape: Shape, rows: int, adapted: bool, planner: JobPlanner) -> Tensor:
        token_rows, positions, wanted, *tables = self.inputs.parts(shape)
        ids = self._ids[: shape.tokens]
        ops.gather_inputs(self._rows.state, self._rows.tokens, token_rows, positions, ids)
        tiles = planner.narrow, planner.wide
        batch = Batch(
            ids,
            [PagedTokens(token_rows, positions, table) for table in self._rows.block_tables],
            [
                AttentionJobs(tile, jobs.view(-1, JOB_WIDTH))
                for tile, jobs in zip(tiles, tables, strict=True)
                if len(jobs)
            ],
            wanted if shape.wanted else None,
            self._feed.inserts(token_rows) if self._feed else None,
            slots=self._adapters.begin(adapted, token_rows, wanted) if self._adapters else None,
        )
        states = ops.with_cpu_threads(
            self._hidden.device, self._hidden.dtype, partial(self._model.forward, batch)
        )
        self._hidden[:rows] = states[:rows]
        return states[rows:] if len(states) > rows else self._hidden[:0]
