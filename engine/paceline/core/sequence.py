"""The scheduler's record of one request, whether it is waiting or running."""

from hashlib import sha256

import numpy as np

from paceline.messages import Request, TokenLogprobs


class Sequence:
    def __init__(self, request: Request, priority: int = 0, turn: int = 0, arrival: int = 0) -> None:
        self.request = request
        self.arrival = arrival
        # The lowest is admitted first and preempted last.
        self.order = priority, turn, arrival
        self.tokens = np.array(request.prompt, np.int32)  # while it runs, a view of its slot's whole buffer
        self.slot: int | None = None
        self.has_indivisible_media = any(item.indivisible for item in request.media)
        self.started = False  # whether its first token has been reported
        self.scheduled_at: float | None = None  # when it first took a slot
        self.num_cached_tokens = 0
        self.prompt_logprobs: list[TokenLogprobs] = []
        self._block_hashes: list[bytes] = []

    def __lt__(self, other: "Sequence") -> bool:
        return self.order < other.order

    @property
    def needs_prompt_logprobs(self) -> bool:
        return self.request.sampling.prompt_logprobs is not None and not self.started

    def chunk_len(self, start: int, wanted: int, budget: int) -> int:
        """Return the length nearest `wanted` of a run from `start` that ends in no indivisible image.

        The run stops before such an image or, if it begins with it, takes all of it. If that is over the
        `budget`, return 0.
        """
        for item in self.request.media:
            if item.indivisible and item.start < start + wanted < item.start + item.length:
                length = (item.start if start < item.start else item.start + item.length) - start
                return length if length <= budget else 0
        return wanted

    def block_hashes(self, num_blocks: int, block_size: int) -> list[bytes]:
        """Return the hashes of at least the first `num_blocks` blocks.

        A hash covers everything that decides the block's contents: all tokens and media up to its end, the
        LoRA adapter and the cache salt.
        """
        hashes = self._block_hashes
        for index in range(len(hashes), num_blocks):
            parent = hashes[-1] if hashes else self._root_hash()
            start, end = index * block_size, (index + 1) * block_size
            digest = sha256(parent + self.tokens[start:end].tobytes())
            for item in self.request.media:
                if start <= item.start < end:
                    digest.update(repr((item.start, item.key)).encode())
            hashes.append(digest.digest())
        return hashes

    def _root_hash(self) -> bytes:
        return sha256(ascii((self.request.cache_salt, self.request.adapter)).encode()).digest()
