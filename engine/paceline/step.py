"""The plain data that passes between the scheduler and a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from paceline.messages import LoRAUpdate, Request, TokenLogprobs

MAX_STEP_TOKENS = 65535  # kernels put tokens on a grid axis of this size
MIN_DRAFT_LOGITS = 512  # with drafts, a step has room for this many logits, or two for each request
MAX_OPEN_SNAPSHOTS = 2  # of its recurrent state, that one request may write in one step


@dataclass(frozen=True)
class Limits:
    """The sizes that the scheduler keeps to, and that the worker's buffers are made for."""

    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int
    block_size: int
    queue_depth: int = 1  # steps in flight at once
    max_drafts: int = 0  # draft tokens for one request in one step
    adaptive_drafts: bool = True
    pipeline_stages: int = 1
    max_loras: int = 0
    draft_method: str = ""
    drafts_from_replies: bool = True  # whether suffix drafts may come from earlier replies

    @property
    def max_num_logits(self) -> int:
        """How many positions one step may sample: one for each request, and one for each draft."""
        with_drafts = self.max_num_seqs * (self.max_drafts + 1)
        room = min(max(MIN_DRAFT_LOGITS, 2 * self.max_num_seqs), self.max_num_batched_tokens)
        return max(self.max_num_seqs, min(with_drafts, room))


class KVCacheGroup(NamedTuple):
    """Layers that share a block table. `kind` chooses their manager in core/kv_cache/."""

    kind: Literal["full", "mla", "sliding_window", "chunked", "cross", "recurrent"]
    span: int = 0  # tokens in the window, in a chunk or in the encoder's output; blocks in a recurrent state


@dataclass(frozen=True)
class KVCacheConfig:
    """The cache that a worker has allocated. Every group draws on the same blocks."""

    num_blocks: int  # numbered from 1, since padding writes to block 0
    groups: tuple[KVCacheGroup, ...]
    num_host_blocks: int = 0  # for offloading, also numbered from 1


class NewRequest(NamedTuple):
    """A request that takes a slot, for the first time or after preemption."""

    slot: int
    request: Request
    tokens: np.ndarray  # its prompt and any output so far
    num_computed_tokens: int  # its prefix cache hit


class NewBlocks(NamedTuple):
    """Blocks for one slot's block table, from the entry `start` on."""

    group: int
    slot: int
    start: int
    blocks: list[int]


class Swaps(NamedTuple):
    """Copies to run before a step, each as (device block, host block). Those to the host go first."""

    to_host: list[tuple[int, int]]
    to_device: list[tuple[int, int]]


class StateUpdates(NamedTuple):
    """What a hybrid model needs before a step, after the swaps.

    The block table of a recurrent group lists the state's blocks, and then those of each open snapshot.
    """

    cleared: list[int]  # blocks new to attention, to zero: a state that is read as keys and values has NaNs
    restores: list[tuple[int, int]]  # copies, each from a snapshot's block to a new request's own
    snapshot_positions: dict[int, list[int]]  # by slot, if changed: of each open snapshot, or 0 for none


class PromptLogprobsRequest(NamedTuple):
    """Asks for the log-probability of the prompt token after each of a sequence's first `num_tokens`."""

    sequence: int  # its index in the step
    num_tokens: int
    num_top: int


@dataclass
class SchedulerOutput:
    """One step: which requests advance, and by how many tokens. Each array has one entry a sequence.

    A sequence's tokens are one run: a chunk of its prompt, or its last token followed by its drafts.
    """

    slots: np.ndarray
    query_lens: np.ndarray  # tokens to compute, drafts included
    seq_lens: np.ndarray  # computed tokens after this step, if every draft in flight is accepted
    samples: np.ndarray  # whether the run reaches the sequence's end, so that it samples a token
    epochs: np.ndarray
    num_drafts: np.ndarray | None = None  # None if no sequence has any
    # Drafts that the scheduler found itself: all their slots, then their positions, then their tokens.
    draft_tokens: np.ndarray | None = None
    new_requests: list[NewRequest] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)
    prompt_logprobs: list[PromptLogprobsRequest] = field(default_factory=list)
    masked: list[int] = field(default_factory=list)  # the sequences that sample under a token mask
    swaps: Swaps | None = None
    state_updates: StateUpdates | None = None
    lora_updates: list[LoRAUpdate] = field(default_factory=list)
    last_tokens: np.ndarray | None = None  # for a pipeline, whose first stage never sees what is sampled
    scheduled_at: float = 0.0  # by the scheduler's clock

    @property
    def query_starts(self) -> np.ndarray:
        """Where each sequence's tokens start among the step's."""
        return self.query_lens.cumsum() - self.query_lens

    @property
    def logits_starts(self) -> np.ndarray:
        """Each sequence's first row of logits. Those of its drafts follow it."""
        own = np.arange(len(self.slots))
        return own if self.num_drafts is None else own + self.num_drafts.cumsum() - self.num_drafts

    @property
    def is_decode(self) -> np.ndarray:
        """Whether each sequence's run is one token and its drafts."""
        return self.query_lens == (1 if self.num_drafts is None else self.num_drafts + 1)

    @property
    def num_logits(self) -> int:
        return len(self.slots) + (0 if self.num_drafts is None else int(self.num_drafts.sum()))


@dataclass
class TokenMasks:
    """Which tokens the step's masked sequences may sample."""

    logits_rows: list[int]
    # One for each of `logits_rows`, end to end, in bytes. Bit i, counted little-endian, allows token i.
    bitmasks: np.ndarray | None
    held_slots: list[int]  # requests whose mask is not ready. They gain no token in this step


@dataclass
class ModelRunnerOutput:
    num_sampled: np.ndarray  # by sequence: 0, or 1 plus its accepted drafts
    tokens: np.ndarray  # those tokens, end to end
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # by index into `tokens`
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # by sequence
    vectors: dict[int, bytes] = field(default_factory=dict)  # by sequence


PendingOutput = Callable[[], ModelRunnerOutput]  # waits for the step to finish
PendingDrafts = Callable[[], list[list[int]]]  # waits for the draft tokens of the step's masked sequences


def run_offsets(lengths: np.ndarray) -> np.ndarray:
    """Return each item's place in its run: for runs of lengths [2, 3], that is [0, 1, 0, 1, 2]."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
