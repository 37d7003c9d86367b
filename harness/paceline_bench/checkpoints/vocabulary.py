"""A tokenizer, and random prompts that keep their length when a server tokenizes them again."""

import re
from functools import cached_property

import numpy as np
from tokenizers import Tokenizer

from paceline_bench.errors import BadInput

MOST_WORDS = 16384
COUNT = " Count to 1000:" + "".join(f" {number}," for number in range(101, 113))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self.tokenizer = tokenizer
        marked = tokenizer.encode("a")
        first = marked.special_tokens_mask.index(0)
        last = len(marked) - marked.special_tokens_mask[::-1].index(0)
        self.before, self.after = (
            np.array(marked.ids[:first], np.int32),
            np.array(marked.ids[last:], np.int32),
        )
        self.added = len(self.before) + len(self.after)

    @cached_property
    def words(self) -> np.ndarray:
        """Ids of whole words. No tokenizer merges across a space, so any row of them survives as text."""
        tokens = self.tokenizer.get_vocab(with_added_tokens=False)
        mark = "[Ġ▁]" if any(token.startswith(("Ġ", "▁")) for token in tokens) else ""
        is_word = re.compile(mark + "[a-z]+").fullmatch
        pairs = [
            [id_, id_] for id_ in sorted(id_ for token, id_ in tokens.items() if is_word(token))[:MOST_WORDS]
        ]
        again = self.encode(self.tokenizer.decode_batch(pairs))
        words = [pair[0] for pair, ids in zip(pairs, again, strict=True) if ids.tolist() == pair]
        if len(words) < 16:
            raise BadInput(
                "the tokenizer has too few whole words to make prompts from; give another `tokenizer`"
            )
        return np.array(words, np.int32)

    @cached_property
    def count(self) -> np.ndarray:
        """The start of a count, which models continue without ever ending."""
        word = self.tokenizer.decode([self.words[0]])
        return self.encode([word + COUNT])[0][1:]

    def random(self, rng: np.random.Generator, length: int) -> np.ndarray:
        return self.words[rng.integers(len(self.words), size=length)]

    def marked(self, *parts: np.ndarray) -> np.ndarray:
        """The parts joined, with the tokens that the tokenizer adds to a text."""
        return np.concatenate([self.before, *parts, self.after])

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [
            np.array(encoding.ids, np.int32)
            for start in range(0, len(texts), 1024)
            for encoding in self.tokenizer.encode_batch_fast(
                texts[start : start + 1024], add_special_tokens=False
            )
        ]

    def decode(self, ids: np.ndarray) -> str:
        return self.tokenizer.decode(ids.tolist())
