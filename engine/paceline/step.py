"""The plain data that passes between the scheduler and a worker."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from paceline.messages import AdapterMove, Request, TokenLogprobs

MAX_STEP_TOKENS = 65535  # kernels put tokens on a grid axis of this size


@dataclass(frozen=True)
class Limits:
    rows: int
    step_tokens: int
    context: int
    block_size: int
    drafts: int = 0  # the most that a row checks in one step
    adapts_drafts: bool = True
    spare_rows: int = 0  # they seat no request, and leave a step room for drafts' entries
    stages: int = 1  # of a pipeline
    adapter_slots: int = 0


@dataclass(frozen=True)
class CacheLayout:
    blocks: int  # usable ones, numbered from 1: padding writes to block 0
    windows: tuple[int | None, ...]  # for each group of layers, how far back it reads
    # If set, one more group follows those. It holds so many of an encoder's outputs for each row.
    cross_tokens: int = 0
    host_blocks: int = 0  # slots in host memory, numbered from 1

    @property
    def groups(self) -> int:
        return len(self.windows) + bool(self.cross_tokens)

    def cross_blocks(self, block_size: int) -> int:
        return -(-self.cross_tokens // block_size)

    def tokens(self, block_size: int) -> int:
        """How many one row could hold, if it had every block."""
        growing = self.blocks - self.cross_blocks(block_size)
        return growing // len(self.windows) * block_size if self.windows else 0

    def blocks_a_row(self, tokens: int, block_size: int) -> int:
        return len(self.windows) * -(-tokens // block_size) + self.cross_blocks(block_size)


class Admission(NamedTuple):
    """A request takes a row, for the first time or after preemption."""

    row: int
    request: Request
    tokens: np.ndarray
    computed: int


class BlockGrant(NamedTuple):
    """Entries of one row's block table, from `first` on."""

    group: int
    row: int
    first: int
    blocks: list[int]


class Moves(NamedTuple):
    """Copies between device and host, as (block, slot). Saves run first, then loads, then the step."""

    saves: list[tuple[int, int]]
    loads: list[tuple[int, int]]


class PromptScoring(NamedTuple):
    """The first `tokens` tokens of one of the plan's entries each predict a prompt token to score."""

    entry: int
    tokens: int
    top: int


@dataclass
class SchedulerOutput:
    """One step: which rows advance, and by how many tokens.

    The arrays have an entry for each such row, followed by an entry of one token for each of its drafts.
    """

    rows: np.ndarray
    counts: np.ndarray
    ends: np.ndarray  # an upper bound on each row's computed tokens after this step
    yields: np.ndarray  # whether each entry may gain a token
    epochs: np.ndarray
    admissions: list[Admission]
    grants: list[BlockGrant]
    scorings: list[PromptScoring]
    depths: np.ndarray | None = None  # if there are drafts: 0 for a row's own entry, then 1, 2, ...
    moves: Moves | None = None
    newest: np.ndarray | None = None  # for a pipeline: each entry's last token
    adapter_moves: list[AdapterMove] = field(default_factory=list)


@dataclass
class ModelRunnerOutput:
    gains: np.ndarray  # whether each of the plan's entries gained a token
    tokens: np.ndarray  # those tokens
    logprobs: dict[int, TokenLogprobs] = field(default_factory=dict)  # by index into `tokens`
    prompt_logprobs: dict[int, list[TokenLogprobs]] = field(default_factory=dict)  # by index into the plan
    vectors: dict[int, bytes] = field(default_factory=dict)  # by index into the plan


PendingResult = Callable[[], ModelRunnerOutput]  # waits for the step to finish
