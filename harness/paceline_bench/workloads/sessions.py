"""What the data sets of sessions share. A session is a request, and those that `follow` it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from typing import Protocol, TypeVar

from paceline_bench.errors import BadInput
from paceline_bench.results.remarks import Remark
from paceline_bench.suite.fields import MAX_REQUESTS
from paceline_bench.workloads.factory import RequestFactory, check_total_tokens
from paceline_bench.workloads.request import Request

MAX_NAMED_SESSIONS = 5


class Turn(Protocol):
    @property
    def input_len(self) -> int: ...
    @property
    def output_len(self) -> int: ...


class Recorded(Protocol):
    """A session as it was read from a file."""

    @property
    def name(self) -> str: ...
    @property
    def turns(self) -> Iterable[Turn]: ...


R = TypeVar("R", bound=Recorded)


def continue_session(request: Request, turn: int, pause_s: float) -> None:
    """Make a request this turn, counted from 0, of a session in which each turn waits for the last reply."""
    if turn:
        request.follows, request.after, request.turn, request.at_s = True, (turn - 1,), turn, pause_s


def split_sessions(requests: list[Request]) -> list[list[Request]]:
    starts = [index for index, request in enumerate(requests) if not request.follows]
    return [requests[start:end] for start, end in pairwise([*starts, len(requests)])]


def context_needed(turns: Iterable[Turn]) -> int:
    """Return the tokens of the longest turn, with its reply."""
    return max(turn.input_len + turn.output_len for turn in turns)


def sessions_text(names: list[str]) -> str:
    """Return the first few of these sessions' names, for a message."""
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - MAX_NAMED_SESSIONS} more" if len(names) > MAX_NAMED_SESSIONS else ""
    return ", ".join(names[:MAX_NAMED_SESSIONS]) + more


def build_sessions(
    factory: RequestFactory, recorded: Iterator[R], build: Callable[[list[R]], list[Request]]
) -> list[Request]:
    """Build `factory.count` sessions, going through the recorded ones as often as that takes.

    `build` is called once for each round, and must give it tokens that no other round has.
    """
    sessions = _sessions_that_fit(factory, recorded)
    count = factory.count or len(sessions)
    whole_rounds, rest = divmod(count, len(sessions))
    turns, last_turns = (
        [turn for each in part for turn in each.turns] for part in (sessions, sessions[:rest])
    )
    _check_size(
        num_turns=whole_rounds * len(turns) + len(last_turns),
        num_tokens=whole_rounds * _prompt_tokens(turns) + _prompt_tokens(last_turns),
    )
    rounds = (sessions[: count - done] for done in range(0, count, len(sessions)))
    return [request for each in rounds for request in build(each)]


def _sessions_that_fit(factory: RequestFactory, recorded: Iterator[R]) -> list[R]:
    """Read sessions until there are enough, and note those that are empty or pass `max_context_len`."""
    limit, path = factory.workload.max_context_len, factory.workload.path
    sessions, too_long, empty, num_turns, num_tokens = [], [], [], 0, 0
    for session in recorded:
        if not (turns := list(session.turns)):
            empty.append(session.name)
            continue
        if limit and context_needed(turns) > limit:
            too_long.append(session.name)
            continue
        sessions.append(session)
        num_turns, num_tokens = num_turns + len(turns), num_tokens + _prompt_tokens(turns)
        _check_size(num_turns, num_tokens)
        if len(sessions) == factory.count:
            break
    if not sessions:
        wanted = f"within max_context_len {limit}" if too_long else "with a turn that a model could reply to"
        raise BadInput(f"{path} has no session {wanted}")
    if empty:
        text = f"Sessions with no turn to reply to were left out: {sessions_text(empty)}."
        factory.notes.append(Remark.of("sessions_empty", text, sessions=len(empty)))
    if too_long:
        names = sessions_text(too_long)
        text = f"{len(too_long)} sessions pass max_context_len {limit:,}, and were left out: {names}."
        factory.notes.append(Remark.of("sessions_left_out", text, sessions=len(too_long), limit=limit))
    return sessions


def _prompt_tokens(turns: list[Turn]) -> int:
    return sum(turn.input_len for turn in turns)


def _check_size(num_turns: int, num_tokens: int) -> None:
    if num_turns > MAX_REQUESTS:
        raise BadInput(f"the sessions have over {MAX_REQUESTS:,} turns, a pass's limit: lower num_prompts")
    check_total_tokens(num_tokens)
