"""Whisper's logits processor for timestamps. It is plain data, so it can be sent to the engine's process."""

from math import inf
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from torch import Tensor


class TimestampRules(Struct, frozen=True):
    """Makes text come in segments, each between two timestamps that do not run backwards."""

    text_end: int  # the first token id after those of text
    timestamp_begin: int  # the token for time 0. The one before it is <|notimestamps|>
    num_initial_timestamps: int  # the first segment starts at one of this many

    def __call__(self, prompt: list[int], output: list[int], logits: "Tensor") -> "Tensor":
        begin = self.timestamp_begin
        others, timestamps = logits[:begin], logits[begin:]
        others[-1:] = -inf
        if not output:
            others[:] = timestamps[self.num_initial_timestamps :] = -inf
            return logits
        latest = max(output) - begin
        if output[-1] < begin:  # inside a segment, which must end later than it began
            timestamps[: latest + 1] = -inf
        elif len(output) > 1 and output[-2] < begin:  # a segment has ended: start the next, or stop
            others[: self.text_end] = timestamps[:latest] = -inf
        else:  # a segment has begun, and needs text
            timestamps[:] = -inf
        # A pause spreads its probability over many neighbouring timestamps, so they count together.
        others.masked_fill_(timestamps.float().logsumexp(0) > others.max(), -inf)
        return logits
