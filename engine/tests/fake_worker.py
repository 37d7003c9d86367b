"""A worker with no model. Each cache entry holds a digest of the tokens up to it, so a wrong read shows."""

import random
import socket
import time

import numpy as np

from paceline.core.disaggregation import ENGINE_CORES_BY_ROLE, read_kv_transfer_config
from paceline.core.engine_core import EngineCore
from paceline.core.scheduler import Scheduler, SchedulingPolicy
from paceline.messages import EngineInfo
from paceline.step import KVCacheGroup, ModelRunnerOutput

VOCAB = 6
FULL = KVCacheGroup("full")
RECURRENT = KVCacheGroup("recurrent", 2)
IS_STATE = 1 << 61  # marks a recurrent state's entries, which attention must never come across
STATES = []  # by the number that a state's block holds, the digests of the prefixes that it can resume at


def window(size):
    return KVCacheGroup("sliding_window", size)


def digest(request, tokens):
    media = [(item.start, *item.key) for item in request.media if item.start < len(tokens)]
    return hash((len(request.cache_salt), *request.cache_salt.encode(), *media, *tokens)) >> 8


def next_token(request, tokens, allowed=range(VOCAB)):
    return allowed[digest(request, tokens) % len(allowed)]


def expected_reply(request):
    tokens, rules = list(request.prompt), request.logits_processors
    for made in range(request.max_tokens):
        banned = request.stop_token_ids if rules and made < rules.min_tokens else set()
        if rules and made:
            banned = banned | {last for first, last in rules.bad_words if first == tokens[-1]}
        tokens.append(next_token(request, tokens, [token for token in range(VOCAB) if token not in banned]))
        if tokens[-1] in request.stop_token_ids:
            return tokens[len(request.prompt) :], "stop"
    return tokens[len(request.prompt) :], "length"


def first_attended(group, position):
    if group.kind == "sliding_window":
        return max(position - group.span + 1, 0)
    return position // group.span * group.span if group.kind == "chunked" else 0


class FakeWorker:
    def __init__(self, limits, config):
        self.limits, self.config = limits, config
        self.luck = random.Random(0)
        self.cache, self.tables, self.tokens, self.computed, self.requests = {}, {}, {}, {}, {}
        self.host = np.zeros((config.num_host_blocks + 1, limits.block_size), np.int64)
        self.block_bytes = self.host[0].nbytes
        self.groups = {
            index: group
            for index, group in enumerate(config.groups)
            if group.kind not in ("cross", "recurrent")
        }
        self.snapshot_positions = {}
        self.num_computed = 0

    def forward(self, step):
        limits = self.limits
        assert step.query_lens.min() > 0 and step.query_lens.sum() <= limits.max_num_batched_tokens
        assert len(set(step.slots)) == len(step.slots) and step.num_logits <= limits.max_num_logits
        for slot, request, tokens, computed in step.new_requests:
            self.tokens[slot], self.computed[slot], self.requests[slot] = tokens.tolist(), computed, request
            self.tables[slot] = {}
        for group, slot, start, blocks in step.new_blocks:
            assert all(0 < block <= self.config.num_blocks for block in blocks)
            self.tables[slot] |= {(group, start + index): block for index, block in enumerate(blocks)}
        if step.swaps:
            self.swap(step.swaps)
        if step.state_updates:
            self.update_states(step.state_updates)
        self.check_encoder(step)

        num_drafts = np.zeros_like(step.slots) if step.num_drafts is None else step.num_drafts
        assert num_drafts.max() <= limits.max_drafts
        self.step, self.drafts = step, list(map(self.propose, step.slots, num_drafts))
        runs = []
        for slot, query_len, seq_len, samples, drafts in zip(
            step.slots, step.query_lens, step.seq_lens, step.samples, self.drafts, strict=True
        ):
            start, end, tokens = (
                self.computed[slot],
                self.computed[slot] + query_len,
                self.tokens[slot] + drafts,
            )
            assert end <= seq_len <= limits.max_model_len and end <= len(tokens)
            assert end == seq_len or limits.max_drafts or self.requests[slot].logits_processors
            assert self.config.groups or query_len == len(tokens), "chunked without a cache"
            for item in self.requests[slot].media:
                assert not (item.indivisible and item.start < end < item.start + item.length)
            assert samples == (end == len(tokens))
            assert all(self.cache[entry] == self.requests[slot].id for entry in self.cross_entries(slot))
            runs.append((slot, start, end, tokens))
            self.num_computed += query_len
        # As in a real layer, every sequence writes its keys before any attends.
        writers = {}
        for slot, start, end, tokens in runs:
            for entry, content in self.entries(slot, tokens, lambda group, start=start: start, end):
                assert writers.setdefault(entry[0], slot) == slot, "two writers"
                self.cache[entry] = content
        for slot, start, end, tokens in runs:
            for entry, content in self.entries(
                slot, tokens, lambda group, at=start: first_attended(group, at), end
            ):
                assert self.cache[entry] == content
                if RECURRENT in self.config.groups:  # a kernel reads whole tiles
                    assert all(self.cache[entry[0], at] < IS_STATE for at in range(limits.block_size))
        if RECURRENT in self.config.groups:
            for run in runs:
                self.advance_state(*run, writers)
        masked_drafts = [self.drafts[index] for index in step.masked]
        return (lambda: masked_drafts) if step.masked and step.num_drafts is not None else None

    def update_states(self, updates):
        offsets, targets = range(self.limits.block_size), {target for _, target in updates.restores}
        assert targets.isdisjoint(source for source, _ in updates.restores)
        self.cache |= {(block, offset): 0 for block in updates.cleared for offset in offsets}
        for source, target in updates.restores:
            self.cache |= {(target, offset): self.cache[source, offset] for offset in offsets}
        self.snapshot_positions |= updates.snapshot_positions

    def advance_state(self, slot, start, end, tokens, writers):
        """Check the state that a run starts from. Write the next one, and the snapshots on the way."""
        group, request, span = self.config.groups.index(RECURRENT), self.requests[slot], RECURRENT.span

        def write(row, positions):
            for part in range(span):
                block = self.tables[slot][group, row * span + part]
                assert block not in writers, "two writers"
                writers[block], content = slot, IS_STATE + len(STATES)
                self.cache |= {(block, offset): content for offset in range(self.limits.block_size)}
                STATES.append({(part, digest(request, tokens[:position])) for position in positions})

        for part in range(span if start else 0):
            state = STATES[self.cache[self.tables[slot][group, part], 0] - IS_STATE]
            assert (part, digest(request, tokens[:start])) in state
        write(0, range(max(start, end - 1 - self.limits.max_drafts), end + 1))
        for row, position in enumerate(self.snapshot_positions[slot], 1):
            if start < position <= end:
                write(row, [position])

    def propose(self, slot, count):
        """Drafts that are usually what the request would sample with no mask."""
        tokens = list(self.tokens[slot])
        for _ in range(count):
            tokens.append((next_token(self.requests[slot], tokens) + (self.luck.random() > 0.7)) % VOCAB)
        return tokens[len(self.tokens[slot]) :]

    def entries(self, slot, tokens, start_of, end):
        """Each (block, offset) that a run touches, with what it must hold."""
        for index, group in self.groups.items():
            for position in range(start_of(group), end):
                block, offset = divmod(position, self.limits.block_size)
                content = digest(self.requests[slot], tokens[: position + 1]) * 4 + index
                yield (self.tables[slot][index, block], offset), content

    def sample(self, masks):
        step, sampled, num_sampled, vectors = self.step, [], [], {}
        assert bool(masks) == bool(step.masked)
        bitmasks = {}
        if masks and masks.logits_rows:
            bitmasks = dict(zip(masks.logits_rows, masks.bitmasks.reshape(-1, 4), strict=True))
        for index, (slot, first_row, drafts) in enumerate(
            zip(step.slots, step.logits_starts, self.drafts, strict=True)
        ):
            request, tokens, before = self.requests[slot], self.tokens[slot], len(sampled)
            self.computed[slot] += (
                step.query_lens[index] - len(drafts) - bool(masks and slot in masks.held_slots)
            )
            if self.computed[slot] == len(tokens):
                if request.pooling:
                    vectors[index] = bytes(tokens)
                for row, draft in enumerate([*drafts, None], first_row):
                    allowed = [token for token in range(VOCAB) if bitmasks.get(row, b"\xff")[0] >> token & 1]
                    tokens.append(next_token(request, tokens, allowed))
                    sampled.append(tokens[-1])
                    if tokens[-1] != draft:
                        break
                self.computed[slot] = len(tokens) - 1
            num_sampled.append(len(sampled) - before)
        output = ModelRunnerOutput(
            np.array(num_sampled, np.int32), np.array(sampled, np.int32), vectors=vectors
        )
        return lambda: output

    def swap(self, swaps):
        offsets = range(self.limits.block_size)
        assert all(block > 0 and host > 0 for block, host in swaps.to_host + swaps.to_device)
        for block, host in swaps.to_host:
            self.host[host] = [self.cache[block, offset] for offset in offsets]
        for block, host in swaps.to_device:
            self.cache |= {(block, offset): self.host[host, offset] for offset in offsets}

    def fence(self):
        return []

    def bytes_of(self, host_block):
        return self.host[host_block].view(np.uint8)

    def check_encoder(self, step):
        """Only a step's last new request may take the encoder past the token budget."""
        query_lens, work = dict(zip(step.slots, step.query_lens, strict=True)), []
        for slot, request, _, start in step.new_requests:
            self.cache |= dict.fromkeys(self.cross_entries(slot), request.id)
            work.append(
                sum(item.length for item in request.media if item.overlaps(start, start + query_lens[slot]))
            )
        assert sum(work[:-1]) < self.limits.max_num_batched_tokens

    def cross_entries(self, slot):
        return [
            (self.tables[slot][index, position // self.limits.block_size], position % self.limits.block_size)
            for index, group in enumerate(self.config.groups)
            if group.kind == "cross"
            for position in range(group.span)
        ]


def fake_engine(limits, config, kv_transfer=None, worker=FakeWorker, clock=time.perf_counter, **policy):
    info = EngineInfo("none", "none", VOCAB, limits.max_model_len, config.num_blocks * limits.block_size)
    worker = worker(limits, config)
    parts = Scheduler(limits, config, VOCAB, SchedulingPolicy(**policy), clock), worker, info
    return (
        ENGINE_CORES_BY_ROLE[kv_transfer["kv_role"]](*parts, worker, read_kv_transfer_config(kv_transfer), {})
        if kv_transfer
        else EngineCore(*parts)
    )


def pair_settings(**both):
    """For a producer and its consumer, on a port that is free."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        both["kv_port"] = probe.getsockname()[1]
    return [{"kv_role": role, **both} for role in ("kv_producer", "kv_consumer")]
