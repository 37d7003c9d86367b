"""`truncation: "auto"`, which drops a conversation's oldest turns until a reply has room."""

from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import takewhile

from paceline.frontend.chat.messages import SYSTEM_ROLES
from paceline.frontend.chat.turn import Turn
from paceline.frontend.params import ContextLengthError, SamplingParams
from paceline.server.conversation import admit_conversation, prompt_token_ids
from paceline.server.openai.schemas import Json, ResponsesRequest
from paceline.server.service import Service

REPLY_SHARE = 1 / 8  # of the context, kept for a reply that has no max_output_tokens


def admit_truncated(
    service: Service, body: ResponsesRequest, messages: list[Json], params: SamplingParams
) -> Turn:
    room = _prompt_room(service, body)
    with suppress(ContextLengthError):  # most prompts fit, and are then rendered only once
        turn = admit_conversation(service, body, messages, params)
        if len(turn.sequences[0].request.prompt) <= room:
            return turn
    kept = _drop_oldest_turns(messages, room, partial(prompt_token_ids, service, body, use_cache=True))
    return admit_conversation(service, body, kept, params)


def truncated_token_ids(service: Service, body: ResponsesRequest, messages: list[Json]) -> list[int]:
    """Return the prompt that `admit_truncated` would send."""
    room, tokenize = _prompt_room(service, body), partial(prompt_token_ids, service, body)
    whole = tokenize(messages)
    return whole if len(whole) <= room else tokenize(_drop_oldest_turns(messages, room, tokenize))


def _prompt_room(service: Service, body: ResponsesRequest) -> int:
    context = service.input_processor.info.max_model_len
    return context - (body.max_tokens or max(int(context * REPLY_SHARE), 1))


def _drop_oldest_turns(
    messages: list[Json], room: int, tokenize: Callable[[list[Json]], list[int]]
) -> list[Json]:
    """A turn starts at a user's message. The last one stays, as do the instructions and the tools."""
    instructions = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    first = len(instructions)
    starts = [at for at in range(first + 1, len(messages)) if messages[at]["role"] == "user"] or [first]

    def fits(start: int) -> bool:
        return len(tokenize(instructions + messages[start:])) <= room

    return instructions + messages[starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)] :]
