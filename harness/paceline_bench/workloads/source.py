"""What every data set draws on."""

from dataclasses import dataclass
from typing import cast

import numpy as np

from paceline_bench.checkpoints.vocabulary import Vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.suite.workload import Length, Spread, Workload
from paceline_bench.workloads.request import Request

MAX_PASS_TOKENS = 200_000_000


def check_size(tokens: int) -> None:
    if tokens > MAX_PASS_TOKENS:
        raise BadInput(
            f"the prompts hold {tokens:,} tokens, and a pass at most {MAX_PASS_TOKENS:,}: lower num_prompts"
        )


@dataclass
class Source:
    workload: Workload
    """With one value for each length."""
    count: int | None
    vocabulary: Vocabulary
    shape: np.random.Generator
    """Draws what must be the same in every pass: lengths, rows, order."""
    content: np.random.Generator
    """Draws what must be new in every pass: the tokens."""

    def lengths(self, length: object, count: int) -> list[int]:
        spread, ratio = cast(Length, length), self.workload.range_ratio or 0
        if isinstance(spread, int):
            least, most = max(1, int(spread * (1 - ratio))), int(np.ceil(spread * (1 + ratio)))
            spread = Spread.model_construct(min=least, max=most)
        if spread.lognormal is None:
            return self.shape.integers(spread.min, spread.max + 1, count).tolist()
        return (
            self.shape.lognormal(*spread.lognormal, count).clip(spread.min, spread.max).astype(int).tolist()
        )

    def words(self, length: int) -> np.ndarray:
        return self.vocabulary.random(self.content, length)

    def own_words(self, length: int) -> np.ndarray:
        """The end of a prompt: the part that no other request shares."""
        words = self.words(length)
        if self.workload.counting and (room := min(length - 2, len(self.vocabulary.count))) > 0:
            words[-room:] = self.vocabulary.count[:room]
        return words

    def request(self, output_len: int, *parts: np.ndarray, at_s: float = 0) -> Request:
        ids = self.vocabulary.marked(*parts)
        return Request(ids, output_len, input_len=len(ids), at_s=at_s)
