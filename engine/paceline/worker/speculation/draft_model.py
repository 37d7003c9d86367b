"""Drafts with a smaller model. It runs only while drafts are wanted, and catches up on what it missed."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from paceline.config import ConfigError, EngineConfig
from paceline.models.interfaces import HasRecurrentState
from paceline.models.registry import find_family
from paceline.step import SchedulerOutput
from paceline.weights.model_config import context_lengths, read_model_config
from paceline.weights.source import Source
from paceline.worker.distributed.sizes import check_layout
from paceline.worker.recurrent_state import StateLayout
from paceline.worker.speculation.autoregressive import AutoregressiveDrafter
from paceline.worker.speculation.caches import make_draft_caches
from paceline.worker.speculation.drafter import Target, drafter_step


class DraftModel(AutoregressiveDrafter):
    def __init__(self, target: Target, config: EngineConfig, open_source: Callable[[], Source]) -> None:
        whole, max_model_len = read_model_config(config), target.limits.max_model_len
        family, own = find_family(whole, config), whole.get_text_config()
        if whole.is_encoder_decoder:
            raise ConfigError(f"the draft model {config.model} must take text alone")
        if own.vocab_size != target.config.vocab_size:
            sizes = f"{own.vocab_size} tokens, and the served one {target.config.vocab_size}"
            raise ConfigError(f"the draft model {config.model} has {sizes}")
        if (longest := context_lengths(own)[0]) < max_model_len:
            raise ConfigError(f"the draft model {config.model} takes {longest} tokens; lower max_model_len")
        if config.tensor_parallel_size > 1:
            check_layout(config, whole)
        source = open_source()
        model = family(whole, source, max_model_len)
        state = None
        if isinstance(model, HasRecurrentState) and model.recurrent_layers:
            state = _state_layout(target, model)
        self._has_state = state is not None
        # Without a recurrent state, its own longest decode run is two tokens.
        limits = target.limits if state else replace(target.limits, max_drafts=1)
        caches = make_draft_caches(target, model.attentions, state)
        super().__init__(target, model, own.hidden_size, caches, limits)
        source.checkpoint.close()
        # By slot: how many of the target's last computed tokens may be missing from this model's cache.
        self._num_missed = np.zeros(target.limits.max_num_seqs, np.int64)
        self._drafted_slots = np.zeros(0, np.intp)  # in the last step

    def propose(self, step: SchedulerOutput) -> None:
        for new in step.new_requests:
            self._num_missed[new.slot] = new.num_computed_tokens
        super().propose(step)
        self._num_missed[step.slots] += step.query_lens
        self._drafted_slots = step.slots[:0] if step.num_drafts is None else step.slots[step.num_drafts > 0]
        self._num_missed[self._drafted_slots] = 1  # the last draft, should it be accepted

    def observe(self, held_slots: np.ndarray | None) -> None:
        if held_slots is not None:
            self._num_missed[np.setdiff1d(held_slots, self._drafted_slots)] -= 1

    def _first_forward(self, slots: np.ndarray, seq_lens: np.ndarray) -> None:
        missed, budget = self._num_missed[slots], self._target.limits.max_num_batched_tokens
        self._slots.add_computed(slots, -missed)
        while (missed > 1).any():
            wanted = missed - 1
            counts = np.minimum(wanted, budget - (wanted.cumsum() - wanted)).clip(0)
            chosen, ends = counts > 0, seq_lens - 1 - missed + counts
            self._forward.run(drafter_step(slots[chosen], ends[chosen], counts[chosen]))
            self._slots.add_computed(slots, counts)
            missed -= counts
            if self._hidden.is_cuda:  # or the staging buffers could be refilled too soon
                torch.cuda.synchronize()
        self._run_last_tokens(slots, seq_lens, 2)

    def _later_forward(self, slots: np.ndarray, seq_lens: np.ndarray, num_drafted: int) -> None:
        if not self._has_state:
            return super()._later_forward(slots, seq_lens, num_drafted)
        # A recurrent state can take back only its last run, so each run repeats the drafts so far.
        self._slots.add_computed(slots, np.full_like(slots, -1 - num_drafted))
        self._run_last_tokens(slots, seq_lens, 2 + num_drafted)

    def _run_last_tokens(self, slots: np.ndarray, seq_lens: np.ndarray, count: int) -> None:
        """They run like a token and its drafts, which keeps the step in a decode graph."""
        step = drafter_step(slots, seq_lens, np.full(len(slots), count))
        self._forward.run(replace(step, num_drafts=np.full_like(slots, count - 1)))
        self._hidden[: len(slots)] = self._hidden[count - 1 : count * len(slots) : count].clone()
        self._forward.inputs.send_sequences(step)


def _state_layout(target: Target, model: HasRecurrentState) -> StateLayout:
    """Lay a drafter's state out in its own part of the blocks that hold the target's state."""
    spans = [group.span for group in target.groups if group.kind == "recurrent"]
    if not spans:
        raise ConfigError("a draft model with recurrent layers needs a served model that has some too")
    state = StateLayout(model.recurrent_layers, max_decode_len=1 + target.limits.max_drafts)
    if not state.fit_in(spans[0]):
        raise ConfigError("the draft model's recurrent state is of another kind than the served model's")
    return state
