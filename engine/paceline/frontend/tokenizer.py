"""A checkpoint's tokenizer, read without transformers, whose import takes seconds and brings in torch."""

import re
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import tokenizers

from paceline.frontend.detokenizer import TokenPieces
from paceline.frontend.params import MAX_TEXT, RequestError
from paceline.weights.files import read_json, unreadable

# The library caches words for each thread. Its default, 10,000, slowly takes 4 MiB in each of dozens.
_CACHED_WORDS = 1000
_ADDED_TOKEN_FIELDS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_WORDPIECE_CLASSES = re.compile("(Distil)?BertTokenizer(Fast)?")
_CUT_MARGIN_TOKENS = 256  # cutting a text changes how it is split near the cut, so these are discarded


class _TemplateEntry(NamedTuple):
    """One item of the post-processor's template, such as [CLS] A [SEP] B [SEP]."""

    text_index: int | None  # None for a special token
    special_id: int
    token_type: int


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "tokenizer.json"
        self.config = read_json(folder / "special_tokens_map.json")
        self.config |= read_json(folder / "tokenizer_config.json")
        try:
            self._backend = self._load_backend()
        except Exception as error:  # the library raises nothing narrower
            raise unreadable(self.path, error) from None
        if str(self.config.get("tokenizer_class")).startswith("T5Tokenizer"):
            # SentencePiece drops spaces at the end and before a special token. Older files leave that out.
            steps = tokenizers.pre_tokenizers
            self._backend.pre_tokenizer = steps.Sequence([steps.WhitespaceSplit(), steps.Metaspace()])
        self._backend.no_truncation()
        self._backend.no_padding()
        if resize_cache := getattr(self._backend.model, "_resize_cache", None):  # WordPiece has none
            resize_cache(_CACHED_WORDS)
        # Such as bos_token and eos_token.
        self.named_tokens = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in self.config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self._add_tokens_from_config()
        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = frozenset(token.content for token in added.values() if token.content.strip())
        named_ids = {self.token_id(token) for token in self.named_tokens.values()}
        self.special_ids = frozenset(id for id, token in added.items() if token.special or id in named_ids)
        # llguidance matches these by their id alone, and never as the text that spells them.
        self.control_tokens = frozenset(
            (token.content, id)
            for id, token in added.items()
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        )
        self.size = max(self._backend.get_vocab().values()) + 1
        self.pieces = TokenPieces(self._backend)

    def _load_backend(self) -> tokenizers.Tokenizer:
        """Load tokenizer.json as it is, or else the vocab.txt of an early BERT checkpoint."""
        vocab_path = self.path.with_name("vocab.txt")
        is_wordpiece = _WORDPIECE_CLASSES.fullmatch(self.config.get("tokenizer_class") or "BertTokenizer")
        if self.path.exists() or not vocab_path.exists() or not is_wordpiece:
            return tokenizers.Tokenizer.from_file(str(self.path))
        wordpiece = tokenizers.BertWordPieceTokenizer(
            str(vocab_path),
            lowercase=self.config.get("do_lower_case", True),
            strip_accents=self.config.get("strip_accents"),
            handle_chinese_chars=self.config.get("tokenize_chinese_chars", True),
        )
        return tokenizers.Tokenizer.from_str(wordpiece.to_str())

    def _add_tokens_from_config(self) -> None:
        """Some checkpoints list their last tokens only in tokenizer_config.json."""
        listed = self.config.get("added_tokens_decoder", {})
        for id in sorted(listed, key=int):
            if self.token_id(listed[id]["content"]) is None:
                fields = {key: value for key, value in listed[id].items() if key in _ADDED_TOKEN_FIELDS}
                self._backend.add_tokens([tokenizers.AddedToken(listed[id]["content"], **fields)])

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def spelling(self, token_id: int) -> str:
        """Return a token as the vocabulary writes it, such as `Ġthe`."""
        return self._backend.id_to_token(token_id) or ""

    def hard_boundaries(self, sample: str) -> list[str]:
        """Return the added tokens in `sample` before which a text can always be cut, with no id changing."""
        added = self._backend.get_added_tokens_decoder().values()

        def can_overlap(token: str, other: str) -> bool:
            """Whether an occurrence of `token` could be read as part of an occurrence of `other`."""
            return (token in other and token != other) or any(
                other.endswith(token[:size]) and len(other) > size for size in range(1, len(token))
            )

        return [
            token.content
            for token in added
            if token.content in sample
            and not (token.lstrip or token.single_word or token.content[0].isspace())
            and not (token.normalized and self._backend.normalizer)
            and not any(can_overlap(token.content, other.content) for other in added)
        ]

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.encode_batch([text], add_special_tokens)[0]

    def encode_batch(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        try:  # the batch call releases the GIL and skips offsets
            encodings = self._backend.encode_batch_fast(texts, add_special_tokens=add_special_tokens)
            return [encoding.ids for encoding in encodings]
        except (TypeError, UnicodeError):
            raise RequestError("The text holds half of a surrogate pair.", "prompt") from None
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:  # a Rust panic, as when a regular expression gives up, is no Exception
            raise RequestError(f"The tokenizer failed on this text: {error!s:.200}.", "prompt") from None

    def encode_with_offsets(self, text: str, add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """Return the tokens of `text`, and the index of the character at which each starts."""
        encoding = self._backend.encode(text, add_special_tokens=add_special_tokens)
        starts, previous_end = [], 0
        for start, end in encoding.offsets:  # a token that the post-processor added spans nothing
            starts.append(start if end else previous_end)
            previous_end = max(previous_end, end)
        return encoding.ids, starts

    def encode_bounded(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        max_tokens: int,
        keep: Literal["first", "last"],
        encode_whole: Callable[[str], list[int]] | None = None,
    ) -> tuple[list[int], bool]:
        """Encode `text` without doing the work for all of a huge one.

        Returns the tokens and whether they are complete. If not, they are the `max_tokens` at the `keep` end.
        Complete tokens may be more than `max_tokens`, and come from `encode_whole` if that is given.
        """
        size = max(8 * max_tokens, 2**16)
        while size < len(text):
            token_ids = self.encode(text[:size] if keep == "first" else text[-size:], add_special_tokens)
            if len(token_ids) >= max_tokens + _CUT_MARGIN_TOKENS:
                return token_ids[:max_tokens] if keep == "first" else token_ids[-max_tokens:], False
            if size >= MAX_TEXT:
                raise RequestError(f"Text with so few tokens may have at most {size} characters.", "prompt")
            size = min(4 * size, MAX_TEXT)
        return encode_whole(text) if encode_whole else self.encode(text, add_special_tokens), True

    def build_input(self, texts: list[list[int]], add_special_tokens: bool) -> tuple[list[int], list[int]]:
        """Join the tokens of one text or a pair with special tokens. Returns token ids and token type ids."""
        token_ids: list[int] = []
        token_types: list[int] = []
        for entry in self._templates[len(texts) - 1]:
            if entry.text_index is not None:
                added = texts[entry.text_index]
            else:
                added = [entry.special_id] if add_special_tokens else []
            token_ids += added
            token_types += [entry.token_type] * len(added)
        return token_ids, token_types

    @cached_property
    def _templates(self) -> list[list[_TemplateEntry]]:
        """The post-processor's templates for one text and for a pair, as sample encodings show them."""
        templates = []
        for sample in (self._backend.encode("a"), self._backend.encode("a", "a")):
            template: list[_TemplateEntry] = []
            for index, id, token_type in zip(sample.sequence_ids, sample.ids, sample.type_ids, strict=True):
                entry = _TemplateEntry(index, id if index is None else 0, token_type)
                if index is None or entry not in template:  # the sample text may be several tokens
                    template.append(entry)
            templates.append(template)
        return templates

    def decode(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    def token_bytes(self, token_id: int) -> bytes:
        piece = self.pieces[token_id]
        return piece.encode() if isinstance(piece, str) else piece

    def token_text(self, token_id: int) -> str:
        """Return a token's name in log-probabilities. Part of a character is written as OpenAI writes it."""
        piece = self.pieces[token_id]
        return piece if isinstance(piece, str) else "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
