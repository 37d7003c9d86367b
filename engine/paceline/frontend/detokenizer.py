"""Incremental detokenisation: from tokens to text, one token at a time."""

import codecs
import re

import tokenizers

# A byte-level vocabulary spells printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF_LETTER |= {chr(256 + index): byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenPieces(dict[int, str | bytes]):
    """What each token adds to a text, found on first use: a string, or bytes for part of a character."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._is_byte_level = "ByteLevel" in repr(backend.decoder)
        # Some decoders drop the space that starts a text, so each token is decoded after this prefix.
        self._prefix_ids = backend.encode("a", add_special_tokens=False).ids
        self._prefix_length = len(backend.decode(self._prefix_ids, skip_special_tokens=False))

    def __missing__(self, token_id: int) -> str | bytes:
        with_prefix = self._backend.decode([*self._prefix_ids, token_id], skip_special_tokens=False)
        text = with_prefix[self._prefix_length :]
        piece: str | bytes = text
        if "\ufffd" in text:
            spelling = self._backend.id_to_token(token_id) or ""
            if byte := _BYTE_FALLBACK_TOKEN.fullmatch(spelling):
                piece = bytes.fromhex(byte[1])
            elif self._is_byte_level and "\ufffd" not in spelling:
                piece = bytes(_BYTE_OF_LETTER[letter] for letter in spelling)
        self[token_id] = piece
        return piece


class Detokenizer:
    """Turns one sequence's tokens into text. Most tokens cost one dictionary look-up."""

    __slots__ = ("_partial_character", "_pieces", "_skipped_ids")

    def __init__(self, pieces: TokenPieces, skipped_ids: frozenset[int] = frozenset()) -> None:
        self._pieces = pieces
        self._skipped_ids = skipped_ids
        self._partial_character = b""

    def step(self, token_id: int) -> str:
        """Return the characters that this token completes."""
        if token_id in self._skipped_ids:
            return ""
        piece = self._pieces[token_id]
        if isinstance(piece, str):
            if not self._partial_character:
                return piece
            piece = piece.encode()
        data = self._partial_character + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial_character = data[used:]
        return text

    def flush(self) -> str:
        """Return a replacement character if the tokens ended inside a character, and otherwise nothing."""
        data, self._partial_character = self._partial_character, b""
        return data.decode(errors="replace")
