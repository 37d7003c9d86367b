"""The kernels around sampling: penalties, token masks and log-probabilities."""

import numpy as np
import pytest
import torch
from kernel_cases import DEVICE, ON_GPU, both_types, int32, needs_triton, normal

from paceline_kernels.sampling.bitmask import NO_MASK, apply_bitmasks_reference, apply_bitmasks_triton
from paceline_kernels.sampling.logprobs import LOGPROB, RANK, TOP, logprobs_reference, logprobs_triton
from paceline_kernels.sampling.penalties import (
    apply_penalties_reference,
    apply_penalties_triton,
    penalty_scratch,
)
from paceline_kernels.slots import slot_state

pytestmark = pytest.mark.gpu
VOCAB = 50_257 if ON_GPU else 8300


@needs_triton
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # one penalty overflows on purpose
def test_penalties_match_the_reference_and_leave_the_scratch_zero():
    settings = [
        dict(),
        dict(repetition_penalty=1.3),
        dict(frequency_penalty=0.25, presence_penalty=-0.5),
        dict(num_biases=1024, repetition_penalty=0.7, frequency_penalty=2.0),
        dict(num_biases=3),
        dict(repetition_penalty=1e-44),
    ] * (50 if ON_GPU else 1)
    count, rng = len(settings), np.random.default_rng(0)
    lengths = rng.integers(2, 2500, count)
    state = int32(
        [
            slot_state(length, prompt_len=length // 3 + 1, **own)
            for length, own in zip(lengths, settings, strict=True)
        ]
    )
    slots, tokens = int32(rng.permutation(count)), int32(rng.integers(0, 700, (count, 2500)))
    ids = int32([rng.permutation(VOCAB)[:1024] for _ in settings])
    biases = torch.stack([ids, normal(count, 1024).view(torch.int32)], 1)
    logits = normal(count, VOCAB)
    logits[:, 5] = -torch.inf
    actual, expected, scratch = (
        logits.clone(),
        logits.clone(),
        penalty_scratch(count - 2, VOCAB, logits.device),
    )
    apply_penalties_triton(actual, state, slots, tokens, biases, scratch)
    apply_penalties_reference(expected, state, slots, tokens, biases, scratch)
    torch.testing.assert_close(actual, expected)
    assert (actual != logits).any(1).tolist() == list(map(bool, settings))
    assert actual[:, 5].isneginf().all() and not scratch.any()


@pytest.mark.parametrize(
    "apply", [apply_bitmasks_reference, pytest.param(apply_bitmasks_triton, marks=needs_triton)]
)
def test_a_bitmask_forbids_exactly_its_zero_bits(apply):
    allowed = np.random.default_rng(0).random((2, -(-VOCAB // 32) * 32)) < 0.5
    bitmasks = int32(np.packbits(allowed, 1, bitorder="little").view(np.int32))
    logits = normal(4, VOCAB)
    expected = logits.clone()
    expected[[2, 0]] = logits[[2, 0]].where(torch.tensor(allowed[:, :VOCAB], device=DEVICE), -torch.inf)
    apply(logits, bitmasks, int32([1, NO_MASK, 0, NO_MASK]))
    assert torch.equal(logits, expected)


both_logprobs = pytest.mark.parametrize(
    "logprobs", [logprobs_reference, pytest.param(logprobs_triton, marks=needs_triton)]
)


@both_logprobs
@both_types
def test_logprobs_match_a_float64_softmax(logprobs, dtype):
    logits = normal(5, VOCAB, dtype=dtype, std=3)
    logits[1, :4200] = -torch.inf
    tokens, num_top = [7, VOCAB - 1, 4096, 9, -1], [6, 3, 0, -1, 2]
    results = logprobs(logits, int32(tokens), int32(num_top), 6).cpu()
    floats, expected = results.view(torch.float32), logits.double().log_softmax(-1).cpu()
    for row, token, count in zip(range(3), tokens, num_top, strict=False):
        ranked = expected[row].sort(descending=True, stable=True)
        assert floats[row, LOGPROB] == pytest.approx(expected[row, token].item(), abs=1e-5)
        assert results[row, RANK] == 1 + (expected[row] > expected[row, token]).sum()
        assert results[row, TOP : TOP + count].tolist() == ranked.indices[:count].tolist()
        assert floats[row, TOP + 6 : TOP + 6 + count].tolist() == pytest.approx(
            ranked.values[:count].tolist(), abs=1e-5
        )


@both_logprobs
def test_tied_tokens_are_listed_by_id_however_many_are_asked_for(logprobs):
    logits = torch.tensor([[1.0, 3, 0, 3, 3, -torch.inf, 3, 3]], device=DEVICE).repeat(3, 2)
    results = logprobs(logits, int32([0] * 3), int32([1, 7, 16]), 16)
    order = [1, 3, 4, 6, 7, 9, 11, 12, 14, 15, 0, 8, 2, 10, 5, 13]
    for row, count in enumerate([1, 7, 16]):
        assert results[row, TOP : TOP + count].tolist() == order[:count]
