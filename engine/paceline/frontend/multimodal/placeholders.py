"""Finds the placeholder tokens of images and videos in a prompt, before and after it is tokenised."""

from collections.abc import Container

from msgspec.structs import replace

from paceline.frontend.params import RequestError
from paceline.messages import Media


def split_at_placeholders(prompt: str, token: str, count: int, limit: int, noun: str) -> list[str]:
    """Return the texts around the `token`s that stand for `count` images or videos, as `noun` calls them."""
    if count > limit:
        raise RequestError(f"A prompt may have at most {limit} {noun}, not {count}.", "messages")
    texts = prompt.split(token)
    if len(texts) != count + 1:
        counts = f"{count} {noun}, but holds {token} {len(texts) - 1} times"
        raise RequestError(f"The prompt has {counts}. Its own text may not spell that token.", "messages")
    return texts


def locate_placeholders(
    token_ids: list[int], span_ids: Container[int | None], media: list[Media]
) -> list[Media]:
    """Return `media`, each with the position of its first placeholder in the tokenised prompt."""
    positions = [position for position, id in enumerate(token_ids) if id in span_ids]
    if len(positions) != sum(each.length for each in media):
        raise RequestError("truncate_prompt_tokens would cut an image or a video.", "truncate_prompt_tokens")
    located, first = [], 0
    for each in media:
        located.append(replace(each, start=positions[first]))
        first += each.length
    return located
