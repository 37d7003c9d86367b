"""Gated DeltaNet's implementations against transformers' own recurrence over each whole sequence."""

import inspect
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from kernel_cases import DEVICE, HALF, ON_GPU, int32, needs_triton, normal
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from paceline_kernels.cpu import library
from paceline_kernels.cpu.delta_net import gated_delta_net_cpu
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent.delta_net import gated_delta_net_triton
from paceline_kernels.recurrent.reference import DeltaNetWeights, gated_delta_net_reference
from paceline_kernels.recurrent.state import DeltaNetShape, Paged, RecurrentBatch, StatePages
from paceline_kernels.recurrent.tiles import delta_net_tiles

pytestmark = pytest.mark.gpu

TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
# The interpreter is slow, so it gets few heads.
SHAPE = DeltaNetShape(2, 4, 128, 128, 4) if ON_GPU else DeltaNetShape(1, 2, 16, 16, 4)
ODD_SHAPE = DeltaNetShape(2, 2, 12, 20, conv_width=3)
NUM_SLOTS, NUM_SNAPSHOTS = 4, 2

needs_c = pytest.mark.skipif(ON_GPU or not library.available(), reason="needs a C compiler, and CPU tensors")
IMPLEMENTATIONS = {
    "reference": pytest.param(gated_delta_net_reference, torch.float32),
    "c": pytest.param(gated_delta_net_cpu, torch.float32, marks=needs_c),
    "triton": pytest.param(gated_delta_net_triton, HALF, marks=needs_triton),
}
each_implementation = pytest.mark.parametrize(
    ("operation", "dtype"), IMPLEMENTATIONS.values(), ids=list(IMPLEMENTATIONS)
)
# The same, for the tests that take the interpreter many seconds.
each_implementation_slowly = pytest.mark.parametrize(
    ("operation", "dtype"),
    [
        IMPLEMENTATIONS["reference"],
        IMPLEMENTATIONS["c"],
        pytest.param(
            gated_delta_net_triton, HALF, marks=[needs_triton, *([] if ON_GPU else [pytest.mark.nightly])]
        ),
    ],
    ids=list(IMPLEMENTATIONS),
)


class Layer:
    """A layer whose pages start in mid-block, among shuffled blocks that are full of NaN."""

    def __init__(self, operation, dtype, shape, bytes_before=0):
        self.operation, self.dtype, self.shape = operation, dtype, shape
        heads, value_width = shape.num_value_heads, shape.num_value_heads * shape.value_size
        self.widths = [2 * shape.num_key_heads * shape.key_size + value_width, value_width, heads, heads]
        self.weights = DeltaNetWeights(
            conv_weight=normal(self.widths[0], shape.conv_width, dtype=dtype, std=0.5),
            a_log=torch.linspace(-5, -1, heads, device=DEVICE),  # long memories, so that a stale state shows
            dt_bias=normal(heads, dtype=dtype),
            norm=Norm(normal(shape.value_size, dtype=dtype), 1e-6),
        )
        page_bytes = 4 * shape.value_size * shape.key_size, shape.ring_bytes(dtype)
        blocks_per_part = (2 + heads) // 3 + 1
        first_block = 1 + bytes_before // (3 * max(page_bytes))
        table = torch.randperm(NUM_SLOTS * (1 + NUM_SNAPSHOTS) * 2 * blocks_per_part) + first_block
        self.block_table = int32(table).view(NUM_SLOTS, 1 + NUM_SNAPSHOTS, -1)
        self.pool = torch.full(
            (first_block + len(table), 3 * max(page_bytes)), 255, dtype=torch.uint8, device=DEVICE
        )
        checkpoints, rings = (self.pool[:, : 3 * size].unflatten(1, (3, size)) for size in page_bytes)
        self.pages = StatePages(
            Paged(checkpoints.view(torch.float32).unflatten(2, (shape.value_size, -1)), first=2),
            Paged(rings, first=3 * blocks_per_part + 1),
        )
        self.snapshot_positions = int32(np.zeros((NUM_SLOTS, NUM_SNAPSHOTS)))

    def tokens(self, count):
        return normal(count, sum(self.widths), dtype=self.dtype)

    def step(self, runs, padding=0):
        """Run `runs`, {slot: (first position, tokens)}, and return each one's output."""
        lengths = [len(tokens) for _, tokens in runs.values()]
        positions = [first + i for first, tokens in runs.values() for i in range(len(tokens))]
        batch = RecurrentBatch(
            query_start_loc=int32(np.cumsum([0, *lengths, *[0] * padding])),
            request_slots=int32([*np.repeat(list(runs), lengths), *[NUM_SLOTS - 1] * padding]),
            positions=int32(positions + [7] * padding),
            block_table=self.block_table,
            snapshot_positions=self.snapshot_positions,
            decode_only=max(lengths) <= self.shape.max_decode_len,
        )
        inputs = torch.cat([*(tokens for _, tokens in runs.values()), self.tokens(padding) * torch.nan])
        out = self.operation(*inputs.split(self.widths, dim=1), self.weights, self.shape, self.pages, batch)
        *outputs, padded = out.split([*lengths, padding])
        assert not padded.any()
        assert (self.pool[self.block_table[-1]] == 255).all() and (self.pool[0] == 255).all()
        return outputs

    def resume(self, slot, source_slot, source_state):
        self.pool[self.block_table[slot, 0]] = self.pool[self.block_table[source_slot, source_state]]

    def expected(self, tokens):
        shape, (conv_weight, a_log, dt_bias, norm) = self.shape, self.weights
        qkv, z, b, a = tokens.float()[None].split(self.widths, dim=2)
        windows = F.pad(qkv, (0, 0, shape.conv_width - 1, 0)).unfold(1, shape.conv_width, 1)
        mixed, key_width = F.silu((windows * conv_weight).sum(-1)), shape.num_key_heads * shape.key_size
        queries, keys = (
            each.unflatten(2, (-1, shape.key_size)).repeat_interleave(
                shape.num_value_heads // shape.num_key_heads, dim=2
            )
            for each in mixed[..., : 2 * key_width].chunk(2, dim=2)
        )
        out, _ = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)(
            queries,
            keys,
            mixed[..., 2 * key_width :].unflatten(2, (-1, shape.value_size)),
            g=-a_log.exp() * F.softplus(a + dt_bias),
            beta=b.sigmoid(),
            initial_state=None,
            output_final_state=False,
            use_qk_l2norm_in_kernel=True,
        )
        gated_norm = qwen.Qwen3_5RMSNormGated(shape.value_size, eps=norm.eps).to(DEVICE)
        return (gated_norm(out, z.view(out.shape)).detach() * norm.weight)[0].flatten(1)

    def error(self, out, tokens):
        """Return the largest relative error of the rows of `out`, which are the last of `tokens`."""
        expected = self.expected(tokens)[-len(out) :]
        return ((out - expected).norm(dim=1) / expected.norm(dim=1)).max() / TOLERANCE[self.dtype]


def check_steps(layer, steps):
    """Run steps of {slot: length}, and check every output."""
    sequences = {}
    for step in steps:
        runs = {slot: (len(sequences.get(slot, ())), layer.tokens(count)) for slot, count in step.items()}
        for (slot, (_, tokens)), out in zip(runs.items(), layer.step(runs, padding=3), strict=True):
            sequences[slot] = torch.cat([sequences.get(slot, tokens[:0]), tokens])
            assert layer.error(out, sequences[slot]) < 1, (step, slot)


@each_implementation
def test_any_mix_of_prefill_and_decode(operation, dtype):
    long = 700 if ON_GPU else 70
    steps = [{0: 1, 2: long, 1: 2}, {1: 1, 0: 1, 2: 1}, {2: 61, 1: 1, 0: 9}, {0: 1, 2: 1}]
    check_steps(Layer(operation, dtype, SHAPE), steps)


@each_implementation_slowly
def test_sizes_that_are_no_powers_of_two(operation, dtype):
    check_steps(Layer(operation, torch.float32, ODD_SHAPE), [{1: 19}, {1: 1}, {1: 3}])


@each_implementation
@pytest.mark.parametrize("max_decode_len", [1, 4] if ON_GPU else [4])
def test_decode_past_a_full_ring_with_rejected_drafts(operation, dtype, max_decode_len):
    layer = Layer(operation, dtype, SHAPE._replace(max_decode_len=max_decode_len))
    accepted, random = layer.tokens(0), np.random.default_rng(0)
    while len(accepted) < (80 if ON_GPU else 24):
        run = layer.tokens(max_decode_len if len(accepted) else 6)
        [out] = layer.step({1: (len(accepted), run)})
        assert layer.error(out, torch.cat([accepted, run])) < 1, len(accepted)
        # Even a prefill's tail may be rejected whole.
        num_rejected = random.integers(max_decode_len) if len(accepted) else max_decode_len
        accepted = torch.cat([accepted, run[: len(run) - num_rejected]])


@each_implementation
@pytest.mark.parametrize("positions", [(37, 6), (71, 69)], ids=str)
def test_a_snapshot_resumes_at_its_position_and_at_no_other(operation, dtype, positions):
    layer = Layer(operation, dtype, SHAPE)
    layer.snapshot_positions[0] = int32(positions)
    tokens = layer.tokens(71)
    for start, stop in ((0, 5), (5, 70), (70, 71)):
        [out] = layer.step({0: (start, tokens[start:stop])})
        assert layer.error(out, tokens[:stop]) < 1
    for state, position in enumerate(filter(None, positions), 1):
        layer.resume(1, 0, state)
        branch = layer.tokens(2)
        [out] = layer.step({1: (position, branch)})
        assert layer.error(out, torch.cat([tokens[:position], branch])) < 1
        assert layer.error(out, torch.cat([tokens[: position - 1], branch])) > 1


@each_implementation
def test_a_nan_stays_in_its_sequence(operation, dtype):
    layer = Layer(operation, dtype, SHAPE)
    before, broken, after = layer.tokens(5), layer.tokens(6) * torch.nan, layer.tokens(7)
    first, _, last = layer.step({0: (0, before), 1: (0, broken), 2: (0, after)})
    assert layer.error(first, before) < 1 and layer.error(last, after) < 1


@each_implementation_slowly
def test_repeated_tokens_that_overwrite_the_state(operation, dtype):
    """Equal keys and a beta near 1 are the worst case of the triangular solve."""
    layer = Layer(operation, dtype, SHAPE)
    tokens = layer.tokens(1).repeat(66, 1)
    tokens[:, -2 * SHAPE.num_value_heads : -SHAPE.num_value_heads] = 6
    assert layer.error(*layer.step({0: (0, tokens)}), tokens) < 1


@each_implementation_slowly
def test_batch_invariance(operation, dtype):
    layer = Layer(partial(operation, invariant=True), dtype, SHAPE._replace(max_decode_len=3))
    tokens = layer.tokens(26)
    layer.snapshot_positions[0, 1] = 23
    [whole] = layer.step({0: (0, tokens)})
    assert layer.error(whole, tokens) < 1
    for start, stop in ((0, 5), (4, 7), (7, 10), (10, 13), (13, 16), (16, 19), (19, 20), (20, 26)):
        neighbour = {2: (0, layer.tokens(2))} if start % 2 else {}
        *_, part = layer.step(neighbour | {1: (start, tokens[start:stop])})
        assert torch.equal(part, whole[start:stop]), start
    layer.resume(1, 0, 2)
    assert torch.equal(*layer.step({1: (23, tokens[23:])}), whole[23:])


@pytest.mark.skipif(not ON_GPU, reason="needs 9 GiB")
def test_pages_beyond_32_bit_offsets():
    check_steps(
        Layer(gated_delta_net_triton, HALF, SHAPE, bytes_before=9 << 30), [{0: 9, 1: 1}, {0: 1, 1: 9}]
    )


@needs_c
def test_the_c_kernel_refuses_a_state_of_another_position():
    layer = Layer(gated_delta_net_cpu, torch.float32, SHAPE)
    layer.step({0: (0, layer.tokens(9))})
    with pytest.raises(IndexError):
        layer.step({0: (3, layer.tokens(1))})


@needs_triton
def test_more_sequences_than_programs():
    layer = Layer(
        partial(gated_delta_net_triton, tiles=delta_net_tiles(2)._replace(mixed_seqs=1, scan_seqs=1)),
        HALF,
        SHAPE,
    )
    check_steps(layer, [{0: 9, 1: 1, 2: 70}, {2: 3, 0: 1, 1: 5}])
