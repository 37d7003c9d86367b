"""What every data set builds its requests with: the settings, a vocabulary and random numbers."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np

from paceline_bench.checkpoints.vocabulary import Vocabulary
from paceline_bench.errors import BadInput
from paceline_bench.results.remarks import Remark
from paceline_bench.suite.workload import Length, LengthDistribution, Workload
from paceline_bench.workloads.request import Request

MAX_PASS_TOKENS = 200_000_000


def check_total_tokens(tokens: int) -> None:
    """Refuse a pass that is too large, before its prompts are built."""
    if tokens > MAX_PASS_TOKENS:
        raise BadInput(
            f"the prompts hold {tokens:,} tokens, and a pass may hold {MAX_PASS_TOKENS:,}: lower num_prompts"
        )


@dataclass
class RequestFactory:
    """Draws the lengths and the random tokens of one pass, and makes requests of them."""

    workload: Workload
    """With its sweeps expanded, so that each length has one value."""
    count: int | None
    """How many prompts to build. None means every row of a file."""
    vocabulary: Vocabulary
    shape_rng: np.random.Generator
    """Draws what must be the same in every pass: lengths, rows and their order."""
    content_rng: np.random.Generator
    """Draws what must be new in every pass: the tokens."""
    notes: list[Remark] = field(default_factory=list)
    """What a data set has to say about the requests that it built, such as which sessions it left out."""

    def sample_lengths(self, length: object, count: int) -> list[int]:
        """Draw `count` lengths from a distribution, or around a fixed length by `range_ratio`."""
        distribution, ratio = cast(Length, length), self.workload.range_ratio or 0
        if isinstance(distribution, int):
            least, most = max(1, int(distribution * (1 - ratio))), int(np.ceil(distribution * (1 + ratio)))
            distribution = LengthDistribution.model_construct(min=least, max=most)
        if distribution.lognormal is None:
            return self.shape_rng.integers(distribution.min, distribution.max + 1, count).tolist()
        lengths = self.shape_rng.lognormal(*distribution.lognormal, count)
        return lengths.clip(distribution.min, distribution.max).astype(int).tolist()

    def random_words(self, length: int) -> np.ndarray:
        return self.vocabulary.random_words(self.content_rng, length)

    def random_suffix(self, length: int) -> np.ndarray:
        """Draw the end of a prompt, which no other request shares. With `counting`, it ends in a count."""
        words = self.random_words(length)
        if self.workload.counting:
            count_len = min(length - 2, len(self.vocabulary.counting_ids))
            if count_len > 0:
                words[-count_len:] = self.vocabulary.counting_ids[:count_len]
        return words

    def request(self, output_len: int, *parts: np.ndarray, at_s: float = 0) -> Request:
        """Make a request whose prompt is `parts` joined, with the tokenizer's special tokens."""
        token_ids = self.vocabulary.with_special_tokens(*parts)
        return Request(token_ids, output_len, input_len=len(token_ids), at_s=at_s)
