"""A checkpoint's tokenizer, read without transformers, whose import takes seconds and brings in torch."""

import codecs
import re
from functools import cached_property
from pathlib import Path
from typing import Literal

import tokenizers

from paceline.frontend.params import MAX_TEXT, RequestError
from paceline.weights.files import read_json, unreadable

# Byte-level vocabularies spell printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_TOKEN_STYLE = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WORD_PIECES = re.compile("(Distil)?BertTokenizer(Fast)?")
_MARGIN = 256  # tokens. A cut changes how the text near it is split, so these many are not used
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer.json"
        self.config = read_json(folder / "special_tokens_map.json") | read_json(
            folder / "tokenizer_config.json"
        )
        try:
            self._backend = self._read()
        except Exception as error:  # the library raises nothing narrower
            raise unreadable(self.path, error) from None
        self._backend.no_truncation()
        self._backend.no_padding()
        self.named_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self.config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._add_listed_tokens()
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = [token.content for token in added.values() if token.content.strip()]
        named = {self.token_id(token) for token in self.named_tokens.values()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special or id in named)
        self.size = max(self._backend.get_vocab().values()) + 1
        self.pieces = _Pieces(self._backend)

    def _read(self) -> tokenizers.Tokenizer:
        """Early BERT checkpoints have a list of words, and no tokenizer.json."""
        words, kind = self.path.with_name("vocab.txt"), self.config.get("tokenizer_class") or "BertTokenizer"
        if self.path.exists() or not words.exists() or not _WORD_PIECES.fullmatch(kind):
            return tokenizers.Tokenizer.from_file(str(self.path))
        made = tokenizers.BertWordPieceTokenizer(
            str(words),
            lowercase=self.config.get("do_lower_case", True),
            strip_accents=self.config.get("strip_accents"),
            handle_chinese_chars=self.config.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(made.to_str())

    def _add_listed_tokens(self) -> None:
        """Some checkpoints list their last tokens only in tokenizer_config.json."""
        listed = self.config.get("added_tokens_decoder", {})
        for id in sorted(listed, key=int):
            if self.token_id(listed[id]["content"]) is None:
                style = {key: value for key, value in listed[id].items() if key in _TOKEN_STYLE}
                self._backend.add_tokens([tokenizers.AddedToken(listed[id]["content"], **style)])

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def spelling(self, token_id: int) -> str:
        """A token as the vocabulary writes it."""
        return self._backend.id_to_token(token_id) or ""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        try:  # the batch call releases the GIL and skips offsets
            return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        except (TypeError, UnicodeError):
            raise RequestError("The text holds half of a surrogate pair.", "prompt") from None

    def encode_end(
        self, text: str, add_special_tokens: bool, count: int, end: Literal["first", "last"]
    ) -> tuple[list[int], bool]:
        """A text's tokens, and whether they are all. Of a huge one, only the `count` at one end are made."""
        size = max(8 * count, 2**16)
        while size < len(text):
            token_ids = self.encode(text[:size] if end == "first" else text[-size:], add_special_tokens)
            if len(token_ids) >= count + _MARGIN:
                return token_ids[:count] if end == "first" else token_ids[-count:], False
            if size >= MAX_TEXT:
                raise RequestError(f"Text with so few tokens may have at most {size} characters.", "prompt")
            size = min(4 * size, MAX_TEXT)
        return self.encode(text, add_special_tokens), True

    def frame(self, parts: list[list[int]], add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """One text's tokens or a pair's, with the special tokens around them, and each token's type."""
        token_ids, types = list[int](), list[int]()
        for part, id, kind in self._frames[len(parts) - 1]:
            added = [id] * add_special_tokens if part is None else parts[part]
            token_ids += added
            types += [kind] * len(added)
        return token_ids, types

    @cached_property
    def _frames(self) -> list[list[tuple[int | None, int, int]]]:
        """For a text and for a pair: which text or special token comes next, and its type."""
        frames = []
        for sample in (self._backend.encode("a"), self._backend.encode("a", "a")):
            entries = zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True)
            slots = [(part, id if part is None else 0, kind) for part, id, kind in entries]
            frames.append(
                [slot for at, slot in enumerate(slots) if slot[0] is None or slot not in slots[:at]]
            )
        return frames

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        piece = self.pieces[token_id]
        return piece.encode() if isinstance(piece, str) else piece

    def token_text(self, token_id: int) -> str:
        """A token's name in log-probabilities. Part of a character is written as OpenAI writes it."""
        piece = self.pieces[token_id]
        return piece if isinstance(piece, str) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class _Pieces(dict[int, str | bytes]):
    """What each token adds to a text: a string, or bytes when it holds part of a character."""

    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self._backend = backend
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        # Some decoders drop the space that starts a text, so a token is decoded behind another.
        self._anchor = backend.encode("a", add_special_tokens=False).ids
        self._anchor_length = len(backend.decode(self._anchor, skip_special_tokens=False))

    def __missing__(self, token_id: int) -> str | bytes:
        text = self._backend.decode([*self._anchor, token_id], skip_special_tokens=False)[
            self._anchor_length :
        ]
        piece: str | bytes = text
        if "\ufffd" in text:
            spelling = self._backend.id_to_token(token_id) or ""
            if byte := _BYTE_TOKEN.fullmatch(spelling):
                piece = bytes.fromhex(byte[1])
            elif self._byte_level and "\ufffd" not in spelling:
                piece = bytes(_BYTE_OF[letter] for letter in spelling)
        self[token_id] = piece
        return piece


class Detokenizer:
    """Turns one sequence's tokens into text, at the cost of a dictionary look-up for most of them."""

    __slots__ = ("_hidden", "_partial", "_pieces")

    def __init__(self, tokenizer: Tokenizer, hidden: frozenset[int]) -> None:
        self._pieces = tokenizer.pieces
        self._hidden = hidden
        self._partial = b""  # the start of a character

    def step(self, token_id: int) -> str:
        if token_id in self._hidden:
            return ""
        piece = self._pieces[token_id]
        if isinstance(piece, str):
            if not self._partial:
                return piece
            piece = piece.encode()
        data = self._partial + piece
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._partial = data[used:]
        return text

    def flush(self) -> str:
        """What is left when the tokens end inside a character."""
        return self._partial.decode(errors="replace")
