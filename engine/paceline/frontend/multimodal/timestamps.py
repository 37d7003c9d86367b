"""Whisper's rules for timestamp tokens: the one logits processor that can travel to the step loop."""

from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from torch import Tensor


class TimestampRules(Struct, frozen=True):
    """Text comes in segments, each between two timestamps that do not run backwards."""

    text_end: int  # the first token past those of text
    first: int  # the token for time 0. The one before it asks for no timestamps
    first_choices: int  # how many timestamps the first segment may start at

    def __call__(self, prompt: list[int], output: list[int], logits: "Tensor") -> "Tensor":
        others, times = logits[: self.first], logits[self.first :]
        others[-1:] = -inf
        if not output:
            others[:] = times[self.first_choices :] = -inf
            return logits
        latest = max(output) - self.first
        if output[-1] < self.first:  # inside a segment
            times[: latest + 1] = -inf
        elif len(output) > 1 and output[-2] < self.first:  # one has ended
            others[: self.text_end] = times[:latest] = -inf
        else:  # one has begun
            times[:] = -inf
        # A pause spreads its probability over many neighbouring times, so they count together.
        others.masked_fill_(times.float().logsumexp(0) > others.max(), -inf)
        return logits
