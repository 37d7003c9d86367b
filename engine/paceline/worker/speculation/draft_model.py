"""Draft with a smaller model. It runs only while drafts are wanted, and catches up on what it missed."""

import numpy as np
import torch

from paceline.config import ConfigError, EngineConfig
from paceline.layers.batch import upload
from paceline.models.registry import find_family
from paceline.step import SchedulerOutput
from paceline.weights.model_config import contexts_of, read_model_config
from paceline.worker.speculation.decoder import Decoder, open_source, step_of
from paceline.worker.speculation.drafter import Target, drafted_rows
from paceline_kernels.slots import COMPUTED


class DraftModel(Decoder):
    def __init__(self, target: Target, config: EngineConfig) -> None:
        own, context = read_model_config(config), target.limits.context
        family, text = find_family(own, config), own.get_text_config()
        if text is not own or own.is_encoder_decoder:
            raise ConfigError(f"the draft model {config.model} must take text alone")
        if own.vocab_size != target.config.vocab_size:
            sizes = f"{own.vocab_size} tokens, and the served one {target.config.vocab_size}"
            raise ConfigError(f"the draft model {config.model} has {sizes}")
        if (longest := contexts_of(own)[0]) < context:
            raise ConfigError(f"the draft model {config.model} takes {longest} tokens; lower max_model_len")
        source = open_source(target, config)
        super().__init__(target, family(own, source, context), own.hidden_size, config)
        source.checkpoint.close()
        self._missed = np.zeros(target.limits.rows, np.int32)  # computed tokens that our cache may lack

    def propose(self, plan: SchedulerOutput) -> None:
        for admission in plan.admissions:
            self._missed[admission.row] = admission.computed
        super().propose(plan)
        self._missed[plan.rows] += plan.counts
        self._missed[drafted_rows(plan)] = 1  # the last draft, should it be accepted

    def _start(self, rows: np.ndarray, contexts: np.ndarray) -> None:
        missed = self._missed[rows]
        self._advance(rows, -missed)
        while (missed > 1).any():
            wanted = missed - 1
            counts = np.minimum(wanted, self._target.limits.step_tokens - (wanted.cumsum() - wanted)).clip(0)
            chosen = counts > 0
            self._body.run(step_of(rows[chosen], (contexts - missed + counts)[chosen], counts[chosen]))
            self._advance(rows, counts)
            missed -= counts.astype(np.int32)
            if self._hidden.is_cuda:  # or the body's staging buffers could be refilled too soon
                torch.cuda.synchronize()
        # The last two tokens go as entries of their own, which keeps the step in the cheapest kind of graph.
        self._body.run(step_of(rows.repeat(2), contexts.repeat(2), depths=np.tile([0, 1], len(rows))))
        self._hidden[: len(rows)] = self._hidden[1 : 2 * len(rows) : 2].clone()
        self._body.inputs.send_entries(rows, np.full(len(rows), 2))

    def _advance(self, rows: np.ndarray, counts: np.ndarray) -> None:
        changes = upload(np.stack([rows, counts]).astype(np.int32), self._hidden)
        self._rows.state[:, COMPUTED].index_add_(0, *changes)
