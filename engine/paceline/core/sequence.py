"""What the scheduler remembers of a request, whether it holds a row or not."""

from dataclasses import dataclass, field
from hashlib import sha256

import numpy as np

from paceline.messages import Request, TokenLogprobs


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    rank: tuple[int, int]  # priority, then arrival: the lowest is admitted first and preempted last
    tokens: np.ndarray  # while it holds a row, a view of that row's whole buffer
    row: int | None = None
    started: bool = False  # its first token has been reported
    scheduled_at: float | None = None  # when it first took a row
    cached_tokens: int = 0
    loaded_tokens: int = 0  # of its latest hit, those from the first block that was only on the host
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)
    _block_keys: list[bytes] = field(default_factory=list)

    def __lt__(self, other: "Sequence") -> bool:
        return self.rank < other.rank

    @property
    def scores_prompt(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.started

    def block_keys(self, blocks: int, block_size: int) -> list[bytes]:
        """Keys for at least the first `blocks` blocks. Each covers all input up to its end."""
        keys = self._block_keys
        for index in range(len(keys), blocks):
            parent = keys[-1] if keys else self._root_key()
            start, end = index * block_size, (index + 1) * block_size
            key = sha256(parent + self.tokens[start:end].tobytes())
            for item in self.request.media:
                if start <= item.start < end:
                    key.update(repr((item.start, item.key)).encode())
            keys.append(key.digest())
        return keys

    def _root_key(self) -> bytes:
        return sha256(ascii((self.request.cache_salt, self.request.adapter)).encode()).digest()
