"""Changes to the logits before sampling, in float32: biases, penalties, Python processors, then token masks.

All but the Python processors read fixed buffers, so they run inside the sampler's CUDA graph.
"""

import numpy as np
import torch
from torch import Tensor

from paceline.layers.copies import upload
from paceline.messages import Request
from paceline.step import NewRequest, SchedulerOutput, TokenMasks
from paceline.worker.slots import DeviceSlots
from paceline_kernels import ops
from paceline_kernels.sampling.bitmask import NO_MASK
from paceline_kernels.sampling.penalties import penalty_scratch
from paceline_kernels.slots import NUM_TOKENS

# For Python processors: each is a row of logits, its slot and its request.
CustomRows = list[tuple[int, int, Request]]


class LogitsProcessorRunner:
    def __init__(self, slots: DeviceSlots, max_rows: int, vocab_size: int) -> None:
        device = slots.state.device
        self._slots = slots
        self._has_penalties = np.zeros(len(slots.state), bool)  # by slot; biases count too
        self._custom: dict[int, Request] = {}  # by slot, the requests that have Python processors
        self._scratch = penalty_scratch(max_rows, vocab_size, device)
        self._bitmasks = torch.zeros(max_rows, -(-vocab_size // 32), dtype=torch.int32, device=device)
        self._mask_indices = torch.full((max_rows,), NO_MASK, dtype=torch.int32, device=device)
        self._has_masks = False

    def add_request(self, new: NewRequest) -> None:
        own = new.request.logits_processors
        self._has_penalties[new.slot] = own is not None and bool(
            own.logit_bias or own.frequency_penalty or own.presence_penalty or own.repetition_penalty != 1
        )
        if own and own.processors:
            self._custom[new.slot] = new.request
        else:
            self._custom.pop(new.slot, None)

    def prepare(self, step: SchedulerOutput, masks: TokenMasks | None) -> bool:
        """Send the step's masks. Return whether any of its sequences has a mask, a bias or a penalty."""
        had_masks, self._has_masks = self._has_masks, bool(masks and masks.logits_rows)
        if masks and masks.bitmasks is not None:
            indices = np.full(len(self._mask_indices), NO_MASK, np.int32)
            indices[masks.logits_rows] = range(len(masks.logits_rows))
            words = masks.bitmasks.view(np.int32).reshape(len(masks.logits_rows), -1)
            self._mask_indices.copy_(upload(indices, self._mask_indices))
            # NumPy fills it: PyTorch would wake all its threads, which then spin beside the grammar's.
            staging = torch.empty(words.shape, dtype=torch.int32, pin_memory=self._bitmasks.is_cuda)
            staging.numpy()[:] = words
            self._bitmasks[: len(words)].copy_(staging, non_blocking=True)
        elif had_masks:
            self._mask_indices.fill_(NO_MASK)
        return self._has_masks or bool(self._has_penalties[step.slots].any())

    def custom_rows(self, step: SchedulerOutput, masks: TokenMasks | None) -> CustomRows:
        """Return the rows that sample a token in this step and have Python processors."""
        if not self._custom:
            return []
        held = masks.held_slots if masks else ()
        rows = zip(step.logits_starts[step.samples].tolist(), step.slots[step.samples].tolist(), strict=True)
        return [
            (row, slot, self._custom[slot]) for row, slot in rows if slot in self._custom and slot not in held
        ]

    def apply(self, logits: Tensor, state: Tensor, slots: Tensor, custom_rows: CustomRows) -> None:
        """Change float32 logits in place. Row i belongs to `slots[i]`, and has the settings `state[i]`."""
        ops.apply_penalties(logits, state, slots, self._slots.tokens, self._slots.biases, self._scratch)
        if custom_rows:
            lengths = state[:, NUM_TOKENS].tolist()  # waits for the device
            for row, slot, request in custom_rows:
                assert request.logits_processors
                output = self._slots.tokens[slot, len(request.prompt) : lengths[row]].tolist()
                for processor in request.logits_processors.processors:
                    logits[row] = processor(request.prompt, output, logits[row])
        ops.apply_bitmasks(logits, self._bitmasks, self._mask_indices[: len(logits)])
