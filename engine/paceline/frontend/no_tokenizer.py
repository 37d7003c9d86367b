"""Stands in for the tokenizer under --skip-tokenizer-init: token ids go in and out, and text is refused."""

import os
from pathlib import Path

import tokenizers

from paceline.frontend.detokenizer import TokenPieces
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.tokenizer import Tokenizer


class NoTokenizer(Tokenizer):
    """It reads no file. Every token's text is empty."""

    def __init__(self) -> None:
        self.path = Path(os.devnull, "tokenizer.json")  # no chat template lies beside this
        self.config, self.named_tokens = {}, {}
        self._backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        self.added_tokens, self.special_ids, self.control_tokens = frozenset(), frozenset(), frozenset()
        self.size = 0
        self.pieces = TokenPieces(self._backend)

    def encode_batch(self, texts: list[str], add_special_tokens: bool) -> list[list[int]]:
        raise needs_tokenizer("Text", "prompt")

    def build_input(self, texts: list[list[int]], add_special_tokens: bool) -> tuple[list[int], list[int]]:
        token_ids = [token_id for text in texts for token_id in text]
        return token_ids, [0] * len(token_ids)

    def token_text(self, token_id: int) -> str:
        return f"token_id:{token_id}"


def refuse_text_params(params: SamplingParams) -> None:
    """Raise for a setting that is matched against text, and so would silently do nothing."""
    for name in ("stop", "bad_words", "structured_outputs"):
        if getattr(params, name):
            raise needs_tokenizer(name, name)


def needs_tokenizer(subject: str, field: str | None) -> RequestError:
    return RequestError(f"{subject} needs a tokenizer, which skip_tokenizer_init leaves out.", field)
