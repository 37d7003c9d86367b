"""The base of drafters that decode with a model of their own, one token after another.

The drafter works on a copy of the slots' state, so the tokens that it samples land where drafts belong. It
draws with the target's noise, and so agrees with the target more often than an independent draw would.
"""

from dataclasses import replace

import numpy as np

from paceline.config import ConfigError, EngineConfig
from paceline.models.interfaces import HasRecurrentState, Model, is_capturable
from paceline.step import SchedulerOutput
from paceline.weights.loader import open_checkpoint
from paceline.weights.source import Source
from paceline.worker.cuda_graphs import GraphCapturer, PaddedGraphs
from paceline.worker.forward import ModelForward
from paceline.worker.kv_cache import KVCache
from paceline.worker.recurrent_state import StateLayout
from paceline.worker.speculation.drafter import Drafter, Target
from paceline_kernels import ops


class AutoregressiveDrafter(Drafter):
    def __init__(self, target: Target, model: Model, hidden_size: int, config: EngineConfig) -> None:
        self._target, self._model = target, model
        like, kinds = target.hidden, [group.kind for group in target.groups]
        # Every layer borrows the block table of a group that keeps all of its blocks.
        self._group = next((index for index, kind in enumerate(kinds) if kind in ("full", "mla")), -1)
        if self._group < 0:
            raise ConfigError(
                "a drafter with a cache needs a model in which some layer has no sliding window"
            )
        state = _state_layout(target, model) if isinstance(model, HasRecurrentState) else None
        self.caches = [
            KVCache(layers, target.limits.block_size, like.dtype, like.device, config.kv_cache_dtype, state)
            for layers in ([model.attentions] if state else [[layer] for layer in model.attentions])
        ]
        for cache in self.caches:
            cache.renumber_groups([self._group])
        self._slots = target.slots.with_own_state()
        # Without a recurrent state, its own longest decode run is two tokens.
        limits = target.limits if state else replace(target.limits, max_drafts=1)
        self._hidden = like.new_zeros(limits.max_num_logits, hidden_size)
        num_in_flight = limits.queue_depth * 2 * target.limits.max_drafts  # a forward pass sends up to twice
        self._forward = ModelForward(
            model, self.caches, self._slots, limits, self._hidden, num_in_flight=num_in_flight
        )
        self._sample = PaddedGraphs(self._compute_and_sample)

    def propose(self, step: SchedulerOutput) -> None:
        if step.num_drafts is None:
            return
        self._slots.state.copy_(self._target.slots.state)
        for position in range(int(step.num_drafts.max())):
            drafting = step.num_drafts > position
            slots, seq_lens = step.slots[drafting], (step.seq_lens - step.num_drafts + position)[drafting]
            if position == 0:
                self._first_forward(slots, seq_lens)
            else:
                self._later_forward(slots, seq_lens, position)
            self._sample(len(slots))

    def dummy_run(self, num_tokens: int) -> None:
        self._forward.dummy_run(num_tokens)  # catching up may fill a step
        self._compute_and_sample(min(num_tokens, len(self._hidden)))

    def capture_graphs(self, capturer: GraphCapturer) -> None:
        if is_capturable(self._model):
            self._forward.capture_graphs(capturer)
            self._sample.capture(capturer, len(self._hidden))

    def _first_forward(self, slots: np.ndarray, seq_lens: np.ndarray) -> None:
        """Run the forward pass that gives each sequence's first draft."""
        self._forward.run(drafter_step(slots, seq_lens))

    def _later_forward(self, slots: np.ndarray, seq_lens: np.ndarray, num_drafted: int) -> None:
        """Run the forward pass that gives each sequence's next draft."""
        self._forward.run(drafter_step(slots, seq_lens))

    def _compute_and_sample(self, num_seqs: int) -> None:
        state, inputs = self._slots.state, self._forward.inputs
        slots = inputs.slots[:num_seqs]
        tokens = ops.sample(self._model.logits(self._hidden[:num_seqs]), state, slots)
        ops.advance_slots(state, self._slots.tokens, slots, inputs.query_start_loc, tokens)


def _state_layout(target: Target, model: HasRecurrentState) -> StateLayout:
    """Lay a drafter's state out in its own part of the blocks that hold the target's state."""
    spans = [group.span for group in target.groups if group.kind == "recurrent"]
    if not spans:
        raise ConfigError("a draft model with recurrent layers needs a served model that has some too")
    state = StateLayout(model.recurrent_layers, max_decode_len=1 + target.limits.max_drafts)
    if not state.fit_in(spans[0]):
        raise ConfigError("the draft model's recurrent state is of another kind than the served model's")
    return state


def drafter_step(
    slots: np.ndarray, seq_lens: np.ndarray, query_lens: np.ndarray | None = None
) -> SchedulerOutput:
    """Return a step for the drafter's own model, by default of one token for each sequence."""
    ones = np.ones_like(slots)
    return SchedulerOutput(slots, ones if query_lens is None else query_lens, seq_lens, ones > 0, epochs=ones)


def open_source(target: Target, config: EngineConfig) -> Source:
    return Source(open_checkpoint(config), config, target.hidden.device, target.hidden.dtype)
