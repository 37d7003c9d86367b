"""Refuses a request whose restrictions are known, before it runs, to leave no valid output.

Any other conflict shows when a step has no token left, and the engine then fails the request.
"""

from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.structured_output.constraints import Choice, Constraint
from paceline.messages import LogitsProcessors


def refuse_unsatisfiable(
    params: SamplingParams,
    processors: LogitsProcessors,
    constraint: Constraint | None,
    stop_ids: frozenset[int],
) -> None:
    if processors.allowed_token_ids:
        _check_allowed_tokens(processors, stop_ids)
    if isinstance(constraint, Choice):
        _check_choices(constraint.choices, params, processors.min_tokens)


def _check_allowed_tokens(processors: LogitsProcessors, stop_ids: frozenset[int]) -> None:
    banned = {word[0] for word in processors.bad_words if len(word) == 1}
    allowed = set(processors.allowed_token_ids) - banned
    if not allowed:
        raise RequestError("bad_words forbids every token in allowed_token_ids.", "allowed_token_ids")
    if processors.min_tokens and allowed <= stop_ids:
        raise RequestError("min_tokens cannot be reached: every allowed token ends the output.", "min_tokens")


def _check_choices(choices: tuple[str, ...], params: SamplingParams, min_tokens: int) -> None:
    bad_words = {word.lstrip() for word in params.bad_words or ()}
    allowed = [choice for choice in choices if choice.removeprefix(" ") not in bad_words]
    if not allowed:
        raise RequestError("bad_words forbids every choice.", "bad_words")
    most_tokens = max(len(choice.encode()) for choice in allowed)  # a token holds at least one byte
    if min_tokens > most_tokens and not params.ignore_eos:
        raise RequestError(f"min_tokens cannot be reached: no choice has {min_tokens} tokens.", "min_tokens")
