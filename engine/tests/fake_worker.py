"""A worker with no model. Each cache slot holds a digest of the tokens up to it, so a wrong read shows."""

import random
import socket

import numpy as np

from paceline.core.disaggregation import LOOPS, read_pairing
from paceline.core.engine_core import EngineCore
from paceline.core.scheduler import Scheduler
from paceline.messages import EngineInfo
from paceline.step import ModelRunnerOutput

VOCAB = 6


def digest(request, tokens):
    media = [(item.start, *item.key) for item in request.media if item.start < len(tokens)]
    return hash((len(request.cache_salt), *request.cache_salt.encode(), *media, *tokens)) >> 8


def expected_reply(request):
    tokens = list(request.prompt)
    for _ in range(request.max_tokens):
        tokens.append(digest(request, tokens) % VOCAB)
        if tokens[-1] in request.stop_token_ids:
            return tokens[len(request.prompt) :], "stop"
    return tokens[len(request.prompt) :], "length"


class FakeWorker:
    def __init__(self, limits, layout):
        self.limits, self.layout = limits, layout
        self.luck = random.Random(0)
        self.slots, self.tables, self.tokens, self.computed, self.requests = {}, {}, {}, {}, {}
        self.host = np.zeros((layout.host_blocks + 1, limits.block_size), np.int64)
        self.block_bytes = self.host[0].nbytes

    def forward(self, plan):
        assert plan.counts.min() > 0 and plan.counts.sum() <= self.limits.step_tokens
        for row, request, tokens, computed in plan.admissions:
            self.tokens[row], self.computed[row], self.requests[row] = tokens.tolist(), computed, request
            self.tables[row] = {}
        for group, row, first, blocks in plan.grants:
            assert all(0 < block <= self.layout.blocks for block in blocks)
            self.tables[row] |= {(group, first + index): block for index, block in enumerate(blocks)}
        if plan.moves:
            self.move(plan.moves)
        self.check_encoder(plan)

        writers, readers, sampled = {}, {}, []
        depths, gains = np.zeros_like(plan.rows) if plan.depths is None else plan.depths, []
        assert len(plan.rows) <= self.limits.rows and depths.max() <= self.limits.drafts
        for row, count, bound, yields, depth in zip(
            plan.rows, plan.counts, plan.ends, plan.yields, depths, strict=True
        ):
            start, tokens = self.computed[row], self.tokens[row]
            gains.append(yields and (not depth or (gains[-1] and self.luck.random() < 0.7)))
            if depth and not gains[-1]:  # a wrong draft leaves rubbish in the cache
                self.spoil(row, start + gains[::-1].index(1) - 1)
                continue
            end = start + count
            assert (
                end <= bound <= self.limits.context
                and end <= len(tokens)
                and (end == bound or self.limits.drafts)
            )
            assert self.layout.windows or count == len(tokens), "chunked without a cache"
            assert all(self.slots[slot] == self.requests[row].id for slot in self.cross_slots(row))
            for group, window in enumerate(self.layout.windows):
                for position in range(max(start - window + 1, 0) if window else 0, end):
                    block = self.tables[row][group, position // self.limits.block_size]
                    slot = block, position % self.limits.block_size
                    content = digest(self.requests[row], tokens[: position + 1]) * 4 + group
                    if position < start:
                        assert self.slots[slot] == content
                        readers.setdefault(block, set()).add((row, group))
                    else:
                        assert writers.setdefault(block, (row, group)) == (row, group), "two writers"
                        self.slots[slot] = content
            self.computed[row] = end
            assert yields == (end == len(tokens))
            if yields:
                tokens.append(digest(self.requests[row], tokens) % VOCAB)
                sampled.append(tokens[-1])
        assert all(readers.get(block, set()) <= {writer} for block, writer in writers.items())
        pooled = [at for at in plan.yields.nonzero()[0] if self.requests[plan.rows[at]].pooling]
        vectors = {at: bytes(self.tokens[plan.rows[at]][:-1]) for at in pooled}
        self.result = ModelRunnerOutput(
            np.array(gains, np.int32), np.array(sampled, np.int32), vectors=vectors
        )

    def move(self, moves):
        offsets = range(self.limits.block_size)
        assert all(slot > 0 and block > 0 for block, slot in moves.saves + moves.loads)
        for block, slot in moves.saves:
            self.host[slot] = [self.slots[block, offset] for offset in offsets]
        for block, slot in moves.loads:
            self.slots |= {(block, offset): self.host[slot, offset] for offset in offsets}

    def fence(self):
        return []

    def bytes_of(self, slot):
        return self.host[slot].view(np.uint8)

    def spoil(self, row, position):
        index, offset = divmod(position, self.limits.block_size)
        self.slots |= {
            (self.tables[row][group, index], offset): None for group in range(len(self.layout.windows))
        }

    def check_encoder(self, plan):
        """Only a step's last admission may take the encoder past the budget."""
        counts, work = dict(zip(plan.rows, plan.counts, strict=True)), []
        for row, request, _, start in plan.admissions:
            self.slots |= dict.fromkeys(self.cross_slots(row), request.id)
            work.append(
                sum(item.length for item in request.media if item.overlaps(start, start + counts[row]))
            )
        assert sum(work[:-1]) < self.limits.step_tokens

    def cross_slots(self, row):
        places = (divmod(position, self.limits.block_size) for position in range(self.layout.cross_tokens))
        return [(self.tables[row][len(self.layout.windows), index], offset) for index, offset in places]

    def sample(self):
        result = self.result
        return lambda: result


def fake_loop(limits, layout, depth=1, prefix_caching=True, pairing=None):
    info = EngineInfo("none", "none", VOCAB, limits.context, layout.blocks * limits.block_size)
    worker = FakeWorker(limits, layout)
    parts = Scheduler(limits, layout, VOCAB, prefix_caching), worker, depth, info
    return (
        LOOPS[pairing["kv_role"]](*parts, worker, read_pairing(pairing), {})
        if pairing
        else EngineCore(*parts)
    )


def pair_settings(**both):
    """For a producer and its consumer, on a port that is free."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        both["kv_port"] = probe.getsockname()[1]
    return [{"kv_role": role, **both} for role in ("kv_producer", "kv_consumer")]
