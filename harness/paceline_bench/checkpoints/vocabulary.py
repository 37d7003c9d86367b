"""Wraps a tokenizer, and draws random prompts that keep their length when a server tokenizes their text."""

import re
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from paceline_bench.errors import BadInput

MIN_WORDS, MAX_WORDS = 16, 16384
ENCODE_BATCH = 1024
COUNTING_TEXT = " Count to 1000:" + "".join(f" {number}," for number in range(101, 113))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        example = tokenizer.encode("a")
        start = example.special_tokens_mask.index(0)
        end = len(example) - example.special_tokens_mask[::-1].index(0)
        self._special_before = np.array(example.ids[:start], np.int32)
        self._special_after = np.array(example.ids[end:], np.int32)
        self.num_special_tokens = len(self._special_before) + len(self._special_after)
        """How many tokens, such as BOS, the tokenizer adds to every text."""

    @cached_property
    def words(self) -> np.ndarray:
        """The ids of whole words. No tokenizer merges across a space, so their text encodes back to them."""
        tokens = self.tokenizer.get_vocab(with_added_tokens=False)
        space = "[Ġ▁]" if any(token.startswith(("Ġ", "▁")) for token in tokens) else ""
        is_word = re.compile(space + "[a-z]+").fullmatch
        candidates = sorted(id_ for token, id_ in tokens.items() if is_word(token))[:MAX_WORDS]
        pairs = [[id_, id_] for id_ in candidates]
        round_trips = self.encode(self.tokenizer.decode_batch(pairs))
        words = [pair[0] for pair, ids in zip(pairs, round_trips, strict=True) if ids.tolist() == pair]
        if len(words) < MIN_WORDS:
            raise BadInput(
                "the tokenizer has too few whole words to make prompts from; give another `tokenizer`"
            )
        return np.array(words, np.int32)

    @cached_property
    def counting_ids(self) -> np.ndarray:
        """The start of a count. A model that cannot be told to ignore EOS continues it up to the limit."""
        word = self.tokenizer.decode([self.words[0]])
        return self.encode([word + COUNTING_TEXT])[0][1:]

    def random_words(self, rng: np.random.Generator, length: int) -> np.ndarray:
        return self.words[rng.integers(len(self.words), size=length)]

    def with_special_tokens(self, *parts: np.ndarray) -> np.ndarray:
        """Join the parts, and add the tokens that the tokenizer would put around their text."""
        return np.concatenate([self._special_before, *parts, self._special_after])

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        """Tokenize texts, without special tokens."""
        batches = (texts[start : start + ENCODE_BATCH] for start in range(0, len(texts), ENCODE_BATCH))
        return [
            np.array(encoding.ids, np.int32)
            for batch in batches
            for encoding in self.tokenizer.encode_batch_fast(batch, add_special_tokens=False)
        ]

    def decode(self, ids: np.ndarray) -> str:
        return self.tokenizer.decode(ids.tolist())
