"""The interface of a drafter, and what it may use of the model that it drafts for."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from paceline.layers.copies import download, upload
from paceline.models.interfaces import Model
from paceline.step import KVCacheGroup, Limits, PendingDrafts, SchedulerOutput, run_offsets
from paceline.weights.model_config import ModelConfig
from paceline.worker.cuda_graphs import GraphCapturer
from paceline.worker.inputs import StepInputs
from paceline.worker.kv_cache import KVCache
from paceline.worker.slots import DeviceSlots
from paceline_kernels.slots import NUM_TOKENS


class Target(NamedTuple):
    """The model that is served, as its runner holds it."""

    model: Model
    config: ModelConfig
    groups: tuple[KVCacheGroup, ...]
    cache: KVCache
    kv_cache_dtype: str
    slots: DeviceSlots
    inputs: StepInputs
    limits: Limits
    hidden: Tensor


class Drafter(ABC):
    """Proposes draft tokens for speculative decoding. All are verified, so it never changes an output."""

    caches: Sequence[KVCache] = ()  # the runner allocates these with the same blocks as the target's

    @abstractmethod
    def propose(self, step: SchedulerOutput) -> None:
        """Write each sequence's drafts after its last token on the device. It is called for every step."""

    def observe(self, held_slots: np.ndarray | None) -> None:  # noqa: B027
        """Learn from the step that was just sampled. `held_slots` did not advance past their last token."""

    @abstractmethod
    def dummy_run(self, num_tokens: int) -> None: ...

    def capture_graphs(self, capturer: GraphCapturer) -> None:  # noqa: B027
        pass


def drafter_step(
    slots: np.ndarray, seq_lens: np.ndarray, query_lens: np.ndarray | None = None
) -> SchedulerOutput:
    """Return a step for the drafter's own model, by default of one token for each sequence."""
    ones = np.ones_like(slots)
    return SchedulerOutput(slots, ones if query_lens is None else query_lens, seq_lens, ones > 0, epochs=ones)


def download_drafts(step: SchedulerOutput, slots: DeviceSlots) -> PendingDrafts | None:
    """Start copying the drafts of the step's masked sequences to the host, whose masks depend on them."""
    if step.num_drafts is None or not step.masked:
        return None
    counts = step.num_drafts[step.masked]
    owners, offsets = upload(
        np.stack([step.slots[step.masked].repeat(counts), run_offsets(counts)]), slots.state
    )
    wait = download(slots.tokens[owners, slots.state[owners, NUM_TOKENS] + offsets])
    return lambda: [own.tolist() for own in np.split(wait(), counts.cumsum()[:-1])]
