"""`text_offset` in a completion's log-probabilities: where each token starts in the text."""

import codecs

from paceline.frontend.tokenizer import Tokenizer


class CharacterCounter:
    """Counts the characters that have begun in a stream of bytes, with those that replace invalid ones."""

    def __init__(self, start: int = 0) -> None:
        self._num_decoded = start
        self._partial_character = b""

    @property
    def count(self) -> int:
        return self._num_decoded + bool(self._partial_character)

    def add(self, data: bytes) -> None:
        data = self._partial_character + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._num_decoded += len(text)
        self._partial_character = data[used:]


def prompt_offsets(
    tokenizer: Tokenizer, token_ids: list[int], text: str, add_special_tokens: bool
) -> list[int]:
    """Return each token's offset in `text`, which the tokens were encoded from or decode to."""
    pieces = list(map(tokenizer.token_bytes, token_ids))
    if not b"".join(pieces).decode(errors="replace").endswith(text):
        # The tokenizer normalised the text or dropped some of it, so only it knows where the tokens lie.
        encoded_ids, starts = tokenizer.encode_with_offsets(text, add_special_tokens)
        if encoded_ids == token_ids:
            return starts
    counter, offsets = CharacterCounter(), []
    for piece in pieces:
        offsets.append(counter.count)
        counter.add(piece)
    num_hidden = counter.count - len(text)  # the prompt may start with a token that the text does not show
    return [max(offset - num_hidden, 0) for offset in offsets]
