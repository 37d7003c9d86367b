"""`truncation: "auto"`, which drops a conversation's oldest turns until a reply has room."""

from bisect import bisect_left
from itertools import takewhile

from paceline.server.conversation import prompt_token_ids
from paceline.server.openai.schemas import Json, ResponsesRequest
from paceline.server.service import Service

REPLY_SHARE = 1 / 8  # of the context, kept for a reply that has no max_output_tokens


def drop_oldest_turns(service: Service, body: ResponsesRequest, messages: list[Json]) -> list[Json]:
    """A turn starts at a user's message. The last one stays, as do the instructions and the tools."""
    context = service.input_processor.info.max_model_len
    room = context - (body.max_tokens or max(int(context * REPLY_SHARE), 1))
    instructions = list(takewhile(lambda message: message["role"] in ("system", "developer"), messages))
    first = len(instructions)
    starts = [first, *(at for at in range(first + 1, len(messages)) if messages[at]["role"] == "user")]

    def fits(start: int) -> bool:
        return len(prompt_token_ids(service, body, instructions + messages[start:])) <= room

    start = first if fits(first) else starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)]
    return instructions + messages[start:]
