from collections import Counter

import numpy as np
import pytest
import torch
from kernel_cases import int32, needs_triton

from paceline_kernels.sampling import draft_heads, drafts
from paceline_kernels.sampling.drafts import REJECTED
from paceline_kernels.slots import NUM_COMPUTED, NUM_TOKENS, slot_state

pytestmark = pytest.mark.gpu


def both(name, module=drafts):
    kernel = pytest.param(getattr(module, f"{name}_triton"), marks=needs_triton)
    return pytest.mark.parametrize(name, [getattr(module, f"{name}_reference"), kernel])


def device_slots(histories, lengths, computed, width):
    state = int32([slot_state(*pair, 0, 0, 1, 0, 0) for pair in zip(lengths, computed, strict=True)])
    return state, int32([np.pad(history, (0, width - len(history))) for history in histories])


@both("ngram_drafts")
def test_the_longest_and_latest_match_is_continued(ngram_drafts):
    cases = [
        ([1, 2, 3, 4, 5, 9, 3, 6, 2, 3], [4, 5, 9]),  # longer beats later
        ([1, 2, 7, 1, 2, 8, 6, 1, 2], [8, 6, 1]),
        ([4, 1, 2, 3, 7, 5, 1, 2, 3, 8, 4, 1, 2, 3], [8, 4, 1]),  # matches count only up to three tokens
        ([5, 6, 5], [6, 5, 6]),
        ([1, 2, 3], [3, 3, 3]),
        ([7], [7, 7, 7]),
        ([1, 2, 3, 4, *[9] * 1496, 1, 2], [3, 4]),  # the slot's buffer ends here
    ]
    histories = [history for history, _ in cases]
    lengths = list(map(len, histories))
    state, tokens = device_slots(histories, lengths, lengths, 1504)
    ngram_drafts(state, tokens, int32(range(len(cases))), 3, 3)
    for own, (history, expected) in zip(tokens.tolist(), cases, strict=True):
        assert own == [*history, *expected, *[0] * (1504 - len(history) - len(expected))]


@both("verify_drafts")
def test_a_sequence_gains_its_right_drafts_and_one_token_more(verify_drafts):
    histories = [[1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3, 4], [1, 2, 3], [0]]
    state, tokens = device_slots(histories, [1, 1, 1, 4, 3, 1], [0] * 6, 16)
    # All right; the second wrong and the third right by chance; the first wrong; a chunk; a prompt; padding.
    slots, query_lens, num_logits = [0, 1, 2, 3, 4, 5, 5], [4, 4, 2, 2, 3, 0, 0], [4, 4, 2, 1, 1, 0, 0]
    sampled = int32([2, 3, 4, 5, 2, 9, 4, 5, 8, 3, 7, 6, 0, 0])
    verify_drafts(
        state,
        tokens,
        int32(slots),
        *(int32(np.cumsum([0, *each])) for each in (query_lens, num_logits)),
        sampled,
    )
    assert sampled.tolist() == [2, 3, 4, 5, 2, 9, REJECTED, REJECTED, 8, REJECTED, REJECTED, 6, 0, 0]
    known = [own[:length].tolist() for own, length in zip(tokens, state[:, NUM_TOKENS], strict=True)]
    assert known == [[1, 2, 3, 4, 5], [1, 2, 9], [1, 8], [1, 2, 3, 4], [1, 2, 3, 6], [0]]
    assert torch.equal(state[:, NUM_COMPUTED], int32([4, 2, 1, 2, 3, 0]))


@pytest.mark.slow
@both("verify_drafts")
def test_synthetic_acceptance_ignores_what_was_sampled(verify_drafts):
    """The first draft differs from its draw and is always accepted. The last equals its draw and never is."""
    count = 64
    state, tokens = device_slots([[slot, 7, 8, 9] for slot in range(count)], [1] * count, [0] * count, 16)
    starts, sampled = int32(np.arange(count + 1) * 4), int32([1, 2, 9, 3] * count)
    rates = torch.tensor([1, 0.25, 0], device=state.device)
    verify_drafts(state, tokens, int32(range(count)), starts, starts, sampled, rates)
    outcomes = Counter(map(tuple, sampled.view(count, 4).tolist()))
    assert outcomes.keys() == {(7, 2, REJECTED, REJECTED), (7, 8, 9, REJECTED)}
    assert 8 <= outcomes[7, 8, 9, REJECTED] <= 24
    assert torch.equal(state[:, NUM_TOKENS], 1 + (sampled.view(count, 4) != REJECTED).sum(1).int())


@both("gather_head_inputs", draft_heads)
def test_a_head_gets_the_next_ids_and_keeps_the_last_accepted_features(gather_head_inputs):
    # One of two drafts was accepted; a chunk of a prompt; padding.
    state, tokens = device_slots([[1, 2, 3, 4, 5], [6, 7, 8, 9], [0]], [4, 4, 1], [3, 2, 0], 16)
    features = torch.arange(6.0, device=state.device)[:, None].repeat(1, 24)
    last_features = torch.full((3, 24), -1.0, device=state.device)
    slots, positions = int32([0, 0, 0, 1, 1, 2]), int32([1, 2, 3, 0, 1, 0])
    assert gather_head_inputs(state, tokens, slots, positions, features, last_features).tolist() == [
        3,
        4,
        5,
        7,
        8,
        0,
    ]
    assert last_features.tolist() == [[1] * 24, [4] * 24, [-1] * 24]
