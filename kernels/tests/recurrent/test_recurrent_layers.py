"""The recurrent operations against transformers' own functions over each whole sequence."""

import inspect
import math
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cuda_emulator import emulate_cuda, needs_cuda_kernels
from kernel_cases import DEVICE, HALF, ON_GPU, int32, needs_triton, normal
from transformers.models.mamba import modeling_mamba as mamba
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.models.zamba2 import modeling_zamba2 as zamba

from paceline_kernels.cpu import library
from paceline_kernels.cpu.recurrent import (
    causal_conv_cpu,
    gated_delta_net_cpu,
    gated_group_norm_cpu,
    mamba1_scan_cpu,
    selective_scan_cpu,
)
from paceline_kernels.norm import Norm
from paceline_kernels.recurrent import conv, decode, decode_cuda, delta_net, gated_norm, mamba1, mamba2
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


def convolve(x, weight, bias=None):
    """`x` is [1, tokens, channels]."""
    return inspect.unwrap(qwen.causal_conv1d_fn)(
        x.double().mT, weight.double(), bias if bias is None else bias.double()
    ).mT.float()


class Layer:
    """A layer whose pages start in mid-block, among shuffled blocks that are full of NaN."""

    slack = 1

    def allocate(self, *parts, bytes_before=0):
        """Return the pages of each part, which is (count, page shape, type)."""
        page_bytes = [math.prod(shape) * dtype.itemsize for _, shape, dtype in parts]
        blocks_per_part, block_bytes = (4 + max(count for count, *_ in parts)) // 3, 3 * max(page_bytes)
        table = torch.randperm(NUM_SLOTS * (1 + NUM_SNAPSHOTS) * len(parts) * blocks_per_part)
        table += 1 + bytes_before // block_bytes
        self.block_table = int32(table).view(NUM_SLOTS, 1 + NUM_SNAPSHOTS, -1)
        self.snapshot_positions = int32(np.zeros((NUM_SLOTS, NUM_SNAPSHOTS)))
        self.pool = torch.full((int(table.max()) + 1, block_bytes), 255, dtype=torch.uint8, device=DEVICE)
        return [
            Paged(
                self.pool[:, : 3 * size].view(dtype).unflatten(1, (3, *shape)),
                3 * blocks_per_part * index + 2,
            )
            for index, (size, (_, shape, dtype)) in enumerate(zip(page_bytes, parts, strict=True))
        ]

    def state_parts(self, shape):
        return (
            (shape.num_value_heads, (shape.value_size, shape.key_size), torch.float32),
            (shape.num_value_heads, (shape.ring_bytes(self.dtype),), torch.uint8),
        )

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
        out = self.forward(*inputs.split(self.widths, dim=1), batch)
        *outputs, padded = out.split([*lengths, padding])
        assert not padded.any()
        assert (self.pool[self.block_table[-1]] == 255).all() and (self.pool[0] == 255).all()
        return outputs

    def resume(self, slot, source_slot, source_state):
        self.pool[self.block_table[slot, 0]] = self.pool[self.block_table[source_slot, source_state]]

    def error(self, out, tokens):
        """Return the largest relative error of the rows of `out`, which are the last of `tokens`."""
        expected = self.expected(tokens)[-len(out) :]
        # A first token's query may be all but orthogonal to its key, which leaves only rounding.
        sizes = expected.norm(dim=1).clamp(min=0.1 * out.shape[1] ** 0.5)
        return ((out - expected).norm(dim=1) / sizes).max() / (self.slack * TOLERANCE[self.dtype])


class DeltaNet(Layer):
    def __init__(self, operation, dtype, shape, invariant=False, bytes_before=0):
        self.operation, self.dtype, self.shape = partial(operation, invariant=invariant), dtype, shape
        heads, value_width = shape.num_value_heads, shape.num_value_heads * shape.value_size
        self.widths = [2 * shape.num_key_heads * shape.key_size + value_width, value_width, heads, heads]
        self.weights = DeltaNetWeights(
            conv_weight=normal(self.widths[0], shape.conv_width, dtype=dtype, std=0.5),
            a_log=torch.linspace(-5, -1, heads, device=DEVICE),  # long memories, so that a stale state shows
            dt_bias=normal(heads, dtype=dtype),
            norm=Norm(normal(shape.value_size, dtype=dtype), 1e-6),
        )
        self.pages = StatePages(*self.allocate(*self.state_parts(shape), bytes_before=bytes_before))

    def forward(self, qkv, z, b, a, batch):
        return self.operation(qkv, z, b, a, self.weights, self.shape, self.pages, batch)

    def expected(self, tokens):
        shape, (conv_weight, a_log, dt_bias, norm) = self.shape, self.weights
        qkv, z, b, a = tokens.float()[None].split(self.widths, dim=2)
        mixed, key_width = F.silu(convolve(qkv, conv_weight)), shape.num_key_heads * shape.key_size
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
        norm_module = qwen.Qwen3_5RMSNormGated(shape.value_size, eps=norm.eps).to(DEVICE)
        return (norm_module(out, z.view(out.shape)).detach() * norm.weight)[0].flatten(1)


def cuda_delta_net(dtype, shape, invariant=False):
    """The CUDA kernel takes the published head size alone."""
    shape = shape if shape is ODD_SHAPE else shape._replace(key_size=128, value_size=128)
    return DeltaNet(emulate_cuda(gated_delta_net_triton), dtype, shape, invariant)


def triton_delta_net(dtype, shape, invariant=False):
    def operation(*args, **options):
        with patch.object(decode_cuda, "runs_cuda_kernels", lambda: False):
            return gated_delta_net_triton(*args, **options)

    return DeltaNet(operation, dtype, shape, invariant)


class Mamba2(Layer):
    slack = 3  # where the skip connection cancels the scan's result, the norm magnifies rounding

    def __init__(self, operations, dtype, shape, invariant=False):
        self.operations, self.dtype, self.invariant = operations, dtype, invariant
        self.shape, heads = mamba2.scan_shape(*shape[:4], shape.max_decode_len), shape.num_value_heads
        value_width = heads * shape.value_size
        channels = value_width + 2 * shape.num_key_heads * shape.key_size
        self.widths, self.norm = [value_width, channels, heads], Norm(normal(value_width, dtype=dtype), 1e-5)
        self.conv = (
            normal(channels, shape.conv_width, dtype=dtype, std=0.5),
            normal(channels, dtype=dtype, std=0.2),
        )
        a_log = torch.linspace(-5, -1, heads, device=DEVICE)
        self.weights = mamba2.ScanWeights(a_log, normal(heads) - 1, normal(heads, dtype=dtype), (0.1, 1.0))
        history = *conv.conv_pages(channels, shape.conv_width, shape.max_decode_len), dtype
        self.history, *self.pages = self.allocate(history, *self.state_parts(self.shape))

    def forward(self, z, xbc, dt, batch):
        causal_conv, scan, norm = self.operations
        xbc = causal_conv(xbc, *self.conv, self.history, batch, activate=True)
        y = scan(xbc, dt, self.weights, self.shape, StatePages(*self.pages), batch, self.invariant)
        return norm(y, z.nan_to_num(), self.norm, z.shape[1] // 2)

    def expected(self, tokens):
        shape, (a_log, dt_bias, d, dt_limits) = self.shape, self.weights
        z, xbc, dt = tokens.float()[None].split(self.widths, dim=2)
        mixed, width = F.silu(convolve(xbc, *self.conv)), z.shape[2]
        b, c = mixed[..., width:].unflatten(2, (2, -1, shape.key_size)).unbind(2)
        x = mixed[..., :width].unflatten(2, (-1, shape.value_size))
        y = inspect.unwrap(zamba.mamba2_chunk_scan)(
            x, dt, -a_log.exp(), b, c, 16, D=d.float(), dt_bias=dt_bias, dt_softplus=True, dt_limit=dt_limits
        )
        norm = zamba.Zamba2RMSNormGated(width, width // 2, self.norm.eps).to(DEVICE)
        return norm(y.reshape(z.shape), z).detach()[0] * self.norm.weight


class BareDeltaRule(Layer):
    """As in Olmo Hybrid, beta reaches 2."""

    def __init__(self, operation, dtype, shape, invariant=False):
        self.operation, self.dtype, self.invariant = operation, dtype, invariant
        self.shape, heads = mamba2.scan_shape(*shape[:4], shape.max_decode_len), shape.num_value_heads
        self.widths = [heads * shape.value_size + 2 * shape.num_key_heads * shape.key_size, heads, heads]
        self.pages = StatePages(*self.allocate(*self.state_parts(self.shape)))

    def gates(self, a, b):
        """In float64, where a token's result does not depend on its place in the tensor."""
        return (-0.03 * F.softplus(a.double())).float(), (2 * b.double().sigmoid()).float()

    def forward(self, vkq, a, b, batch):
        log_decays, beta = self.gates(a, b)
        rule = mamba2.DeltaRule(beta.contiguous())
        return self.operation(vkq, log_decays, rule, self.shape, self.pages, batch, self.invariant)

    def expected(self, tokens):
        shape, (vkq, a, b) = self.shape, tokens.float()[None].split(self.widths, dim=2)
        width, group = shape.num_value_heads * shape.value_size, shape.num_value_heads // shape.num_key_heads
        keys, queries = (
            vkq[..., width:].unflatten(2, (2, -1, shape.key_size)).repeat_interleave(group, 3).unbind(2)
        )
        out, _ = inspect.unwrap(qwen.torch_recurrent_gated_delta_rule)(
            queries,
            keys,
            vkq[..., :width].unflatten(2, (-1, shape.value_size)),
            *self.gates(a, b),
            initial_state=None,
            output_final_state=False,
            use_qk_l2norm_in_kernel=True,
        )
        return out[0].flatten(1)


class Mamba1(Layer):
    def __init__(self, operation, dtype, shape, invariant=False):
        self.operation, self.dtype, self.shape = operation, dtype, shape
        channels, state_size = 80, min(shape.key_size, 16)
        self.widths = [channels] * 3 + [state_size] * 2
        a_log = torch.linspace(-5, -1, state_size, device=DEVICE) + normal(channels, state_size, std=0.3)
        self.weights = mamba1.Mamba1Weights(
            a_log.T.contiguous(), normal(channels) - 1, normal(channels, dtype=dtype)
        )
        pages = mamba1.mamba1_pages(channels, state_size, shape.max_decode_len)
        [self.pages] = self.allocate((*pages, torch.float32))

    def forward(self, x, z, dt, b, c, batch):
        return self.operation(x, z, dt, b, c, self.weights, self.pages, batch)

    def expected(self, tokens):
        x, z, dt, b, c = tokens.float().T[None].split(self.widths, dim=1)
        a_log, dt_bias, d = self.weights
        scan = inspect.unwrap(mamba.mamba_selective_scan)
        return scan(x, dt, -a_log.T.exp(), b, c, d.float(), z, dt_bias, delta_softplus=True)[0].T


class ShortConv(Layer):
    def __init__(self, operation, dtype, shape, invariant=False):
        self.operation, self.dtype, self.shape, self.widths = operation, dtype, shape, [144] * 3
        self.weight = normal(144, 3, dtype=dtype)
        [self.history] = self.allocate((*conv.conv_pages(144, 3, shape.max_decode_len), dtype))

    def forward(self, b, c, x, batch):
        return self.operation(x, self.weight, None, self.history, batch, gates=(b, c))

    def expected(self, tokens):
        b, c, x = tokens.float()[None].chunk(3, dim=2)
        return (c * convolve(b * x, self.weight))[0]


MAMBA2_REFERENCE = (
    conv.causal_conv_reference,
    mamba2.selective_scan_reference,
    gated_norm.gated_group_norm_reference,
)
MAMBA2_C = causal_conv_cpu, selective_scan_cpu, gated_group_norm_cpu
MAMBA2_TRITON = conv.causal_conv_triton, mamba2.selective_scan_triton, gated_norm.gated_group_norm_triton


def each_layer(interpreted_in_ci=()):
    """The interpreter takes seconds for each test, so the layers that are not named wait for the night."""

    def triton(name, *layer, needs=()):
        nightly = [] if ON_GPU or name in interpreted_in_ci else [pytest.mark.nightly]
        return pytest.param(
            partial(*layer), HALF, marks=[needs_triton, *needs, *nightly], id=f"{name}-triton"
        )

    layers = [
        pytest.param(partial(DeltaNet, gated_delta_net_reference), torch.float32, id="delta-reference"),
        pytest.param(partial(DeltaNet, gated_delta_net_cpu), torch.float32, marks=needs_c, id="delta-c"),
        pytest.param(
            partial(BareDeltaRule, mamba2.selective_scan_reference), torch.float32, id="rule-reference"
        ),
        pytest.param(partial(Mamba1, mamba1.mamba1_scan_reference), torch.float32, id="mamba1-reference"),
        pytest.param(partial(Mamba2, MAMBA2_REFERENCE), torch.float32, id="mamba2-reference"),
        pytest.param(partial(ShortConv, conv.causal_conv_reference), torch.float32, id="conv-reference"),
        pytest.param(partial(BareDeltaRule, selective_scan_cpu), torch.float32, marks=needs_c, id="rule-c"),
        pytest.param(partial(Mamba1, mamba1_scan_cpu), torch.float32, marks=needs_c, id="mamba1-c"),
        pytest.param(partial(Mamba2, MAMBA2_C), torch.float32, marks=needs_c, id="mamba2-c"),
        pytest.param(partial(ShortConv, causal_conv_cpu), torch.float32, marks=needs_c, id="conv-c"),
        triton("delta", triton_delta_net),
        triton("rule", BareDeltaRule, mamba2.selective_scan_triton),
        triton("delta-cuda", cuda_delta_net, needs=[needs_cuda_kernels]),
        triton("mamba1", Mamba1, mamba1.mamba1_scan_triton),
        triton("mamba2", Mamba2, MAMBA2_TRITON),
        triton("conv", ShortConv, conv.causal_conv_triton),
    ]
    return pytest.mark.parametrize(("make_layer", "dtype"), layers)


def check_steps(layer, steps):
    """Run steps of {slot: length}, and check every output."""
    sequences = {}
    for step in steps:
        runs = {slot: (len(sequences.get(slot, ())), layer.tokens(count)) for slot, count in step.items()}
        for (slot, (_, tokens)), out in zip(runs.items(), layer.step(runs, padding=3), strict=True):
            sequences[slot] = torch.cat([sequences.get(slot, tokens[:0]), tokens])
            assert layer.error(out, sequences[slot]) < 1, (step, slot)


@pytest.mark.slow
@each_layer(["delta", "mamba2", "conv"])
def test_any_mix_of_prefill_and_decode(make_layer, dtype):
    long = 700 if ON_GPU else 70
    steps = [{0: 1, 2: long, 1: 2}, {1: 1, 0: 1, 2: 1}, {2: 61, 1: 1, 0: 9}, {0: 1, 2: 1}]
    check_steps(make_layer(dtype, SHAPE), steps)


@each_layer()
def test_sizes_that_are_no_powers_of_two(make_layer, dtype):
    check_steps(make_layer(torch.float32, ODD_SHAPE), [{1: 19}, {1: 1}, {1: 3}])


@pytest.mark.slow
@each_layer(["delta", "delta-cuda"])
@pytest.mark.parametrize("max_decode_len", [1, 4] if ON_GPU else [4])
def test_decode_past_a_full_ring_with_rejected_drafts(make_layer, dtype, max_decode_len):
    layer = make_layer(dtype, SHAPE._replace(max_decode_len=max_decode_len))
    accepted, random = layer.tokens(0), np.random.default_rng(0)
    while len(accepted) < (80 if ON_GPU else 24):
        run = layer.tokens(max_decode_len if len(accepted) else 6)
        [out] = layer.step({1: (len(accepted), run)})
        assert layer.error(out, torch.cat([accepted, run])) < 1, len(accepted)
        # Even a prefill's tail may be rejected whole.
        num_rejected = random.integers(max_decode_len) if len(accepted) else max_decode_len
        accepted = torch.cat([accepted, run[: len(run) - num_rejected]])


@pytest.mark.slow
@each_layer(["delta", "delta-cuda"])
@pytest.mark.parametrize("positions", [(37, 6), (71, 69)], ids=str)
def test_a_snapshot_resumes_at_its_position_and_at_no_other(make_layer, dtype, positions):
    layer = make_layer(dtype, SHAPE)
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


@each_layer()
def test_a_nan_stays_in_its_sequence(make_layer, dtype):
    layer = make_layer(dtype, SHAPE)
    before, broken, after = layer.tokens(5), layer.tokens(6) * torch.nan, layer.tokens(7)
    first, _, last = layer.step({0: (0, before), 1: (0, broken), 2: (0, after)})
    assert layer.error(first, before) < 1 and layer.error(last, after) < 1


@pytest.mark.slow
@needs_triton
def test_repeated_tokens_that_overwrite_the_state():
    """Equal keys and a beta near 1 are the worst case of the triangular solve."""
    layer = DeltaNet(gated_delta_net_triton, HALF, SHAPE)
    tokens = layer.tokens(1).repeat(66, 1)
    tokens[:, -2 * SHAPE.num_value_heads : -SHAPE.num_value_heads] = 6
    assert layer.error(*layer.step({0: (0, tokens)}), tokens) < 1


@each_layer()
def test_batch_invariance(make_layer, dtype):
    layer = make_layer(dtype, SHAPE._replace(max_decode_len=3), invariant=True)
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
        DeltaNet(gated_delta_net_triton, HALF, SHAPE, bytes_before=9 << 30), [{0: 9, 1: 1}, {0: 1, 1: 9}]
    )


@needs_c
@pytest.mark.parametrize(
    ("kind", "operation"), [(DeltaNet, gated_delta_net_cpu), (Mamba1, mamba1_scan_cpu), (Mamba2, MAMBA2_C)]
)
def test_the_c_kernels_refuse_a_state_of_another_position(kind, operation):
    layer = kind(operation, torch.float32, SHAPE)
    layer.step({0: (0, layer.tokens(9))})
    with pytest.raises(IndexError):
        layer.step({0: (3, layer.tokens(1))})


@each_layer()
def test_more_sequences_than_programs(make_layer, dtype, monkeypatch):
    for module in (conv, decode, decode_cuda, mamba1, mamba2):
        monkeypatch.setattr(module, "parallel_seqs", lambda *_: 1)
    monkeypatch.setattr(
        delta_net, "delta_net_tiles", lambda size: delta_net_tiles(size)._replace(scan_seqs=1)
    )
    layer = make_layer(dtype, SHAPE)
    check_steps(layer, [{0: 9, 1: 1, 2: 20}, {2: 3, 0: 1, 1: 5}])
