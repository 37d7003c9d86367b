"""Replays traced agent sessions: each turn's lengths, the blocks that it reuses, its pause, and sub-agents.

A trace holds no text. Each request lists one id for each whole block of its prompt, and two prompts share
a prefix as far as their ids agree. docs/sessions.md describes the format.
"""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, cast

import msgspec
import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import MAX_TOKENS
from paceline_bench.workloads.factory import RequestFactory
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.session_files import read_session_objects
from paceline_bench.workloads.sessions import build_sessions

Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
IN_THE_BACKGROUND = "async_launched"
"""The `status` of a sub-agent that its parent did not wait for."""


class Entry(msgspec.Struct):
    """An item of a trace's `requests`: a request, or a sub-agent with `requests` of its own."""

    t: Seconds | None = None
    input_len: Length | None = msgspec.field(default=None, name="in")
    output_len: Length | None = msgspec.field(default=None, name="out")
    hash_ids: list[int | str] | None = None
    api_time: Seconds | None = None
    think_time: Seconds | None = None
    type: str | None = None
    requests: "list[Entry] | None" = None
    duration_ms: Seconds | None = None
    status: str | None = None


class Trace(msgspec.Struct):
    requests: list[Entry]
    id: str | int | None = None
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)] = 64
    hash_id_scope: Literal["local", "global"] | None = None


class TracedTurn(NamedTuple):
    input_len: int
    output_len: int
    hash_ids: list[int | str]
    """Of its whole blocks."""
    pause_s: float
    after: tuple[int, ...]
    turn: int
    """These two are as in `Request`."""


@dataclass
class TracedSession:
    name: str
    where: str
    block_size: int
    shares_ids: bool
    """Whether an id means the same block in every session that says so."""
    max_output_len: int
    turns: list[TracedTurn] = field(default_factory=list)

    def add_agent(self, entries: list[Entry], after: tuple[int, ...], path: str) -> tuple[int, ...]:
        """Add one agent's turns, which begin once the turns in `after` have ended. Return its last ones.

        Sub-agents that are listed together start together, and their parent's next turn waits for them all.
        """
        previous: Entry | None = None
        turn, subagent_ends, subagent_s = 0, list[int](), 0.0
        for index, entry in enumerate(entries):
            where = f"{path}requests[{index}]"
            if entry.type == "subagent" or entry.requests is not None:
                ends = self.add_agent(entry.requests or [], after, f"{where}.")
                if entry.status != IN_THE_BACKGROUND:
                    subagent_ends += ends
                    subagent_s = max(subagent_s, (entry.duration_ms or 0) / 1000)
            elif entry.input_len != 0:  # A request without a prompt never reached the model.
                # The traced pause counts from this agent's last reply, so it includes the sub-agents' time.
                pause_s = max(0, _pause_s(entry, previous) - subagent_s)
                awaited = tuple(dict.fromkeys([*after, *subagent_ends]))
                self.turns.append(TracedTurn(*self._prompt(entry, where), pause_s, awaited, turn))
                after, previous = (len(self.turns) - 1,), entry
                turn, subagent_ends, subagent_s = turn + 1, [], 0.0
        return (*after, *subagent_ends)

    def _prompt(self, entry: Entry, where: str) -> tuple[int, int, list[int | str]]:
        """Return a request's input length, its output length and the ids of its whole blocks."""
        if entry.input_len is None or entry.output_len is None or entry.hash_ids is None:
            raise BadInput(f"{self.where}: {where} needs in, out and hash_ids")
        if (len(entry.hash_ids) - 1) * self.block_size >= entry.input_len:
            raise BadInput(
                f"{self.where}: {where} has {len(entry.hash_ids)} hash_ids, too many for "
                f"{entry.input_len} tokens in blocks of {self.block_size}; check block_size"
            )
        # A request that was cancelled before its first token still filled the cache.
        output_len = min(max(1, entry.output_len), self.max_output_len)
        return entry.input_len, output_len, entry.hash_ids


def _pause_s(entry: Entry, previous: Entry | None) -> float:
    if entry.think_time is not None:
        return entry.think_time
    if previous is None or previous.t is None or entry.t is None:
        return 0
    return entry.t - previous.t - (previous.api_time or 0)


def read_traces(path: Path, max_output_len: int | None) -> Iterator[TracedSession]:
    """Yield the sessions of a file or a folder."""
    for where, stored in read_session_objects(path):
        try:
            trace = msgspec.convert(stored, Trace, strict=False)
            session = TracedSession(
                name=Path(where).name if trace.id is None else f"{trace.id!s:.80}",
                where=where,
                block_size=trace.block_size,
                shares_ids=trace.hash_id_scope == "global",
                max_output_len=max_output_len or MAX_TOKENS,
            )
            session.add_agent(trace.requests, after=(), path="")
        except (msgspec.ValidationError, RecursionError, UnicodeError) as error:
            raise BadInput(f"{where} is not an agent trace: {error}") from None
        yield session


@dataclass(slots=True)
class Block:
    """A node in the tree of prompts, whose paths from the root are the traced prefixes."""

    tokens: np.ndarray
    children: dict[Hashable, "Block"] = field(default_factory=dict)
    next_word: int | None = None
    """Where in the vocabulary the next continuation of this prefix takes its first word from."""


class PromptTree:
    """Draws random tokens for traced prompts, so that any two share exactly the traced prefix."""

    def __init__(self, factory: RequestFactory) -> None:
        self.factory, self.root = factory, Block(factory.random_words(0))

    def prompt(self, turn: TracedTurn, block_size: int, scope: Hashable) -> np.ndarray:
        """Return a prompt without its special tokens. Ids name the same blocks only within one `scope`."""
        special = self.factory.vocabulary.num_special_tokens
        length, block, parts = max(1, turn.input_len - special), self.root, []
        for hash_id in turn.hash_ids:
            if (key := (scope, hash_id)) not in block.children:
                # A BOS takes its place in the first block, so that the blocks keep their traced bounds.
                size = max(1, block_size - special) if block is self.root else block_size
                block.children[key] = Block(self._branch(block, self.factory.random_words(size)))
            block = block.children[key]
            parts.append(block.tokens)
        if (rest := length - sum(map(len, parts))) > 0:
            parts.append(self._branch(block, self.factory.random_suffix(rest)))
        return np.concatenate(parts)[:length]

    def _branch(self, parent: Block, tokens: np.ndarray) -> np.ndarray:
        """Give a continuation a first word that differs from those of the prefix's other continuations."""
        words = self.factory.vocabulary.words
        if parent.next_word is None:
            parent.next_word = int(words.searchsorted(tokens[0]))
        tokens[0] = words[parent.next_word % len(words)]
        parent.next_word += 1
        return tokens


def replay(factory: RequestFactory) -> list[Request]:
    workload, tree = factory.workload, PromptTree(factory)
    max_pause_s = np.inf if workload.max_think_s is None else workload.max_think_s

    def build(sessions: list[TracedSession]) -> list[Request]:
        requests, this_round = [], object()
        for session in sessions:
            scope: Any = (this_round, session.block_size) if session.shares_ids else object()
            for place, turn in enumerate(session.turns):
                request = factory.request(turn.output_len, tree.prompt(turn, session.block_size, scope))
                request.session_name, request.turn = session.name, turn.turn
                if place:
                    request.follows, request.after = True, turn.after
                    request.at_s = min(turn.pause_s, max_pause_s)
                requests.append(request)
        return requests

    return build_sessions(factory, read_traces(cast(Path, workload.path), workload.max_output_len), build)
