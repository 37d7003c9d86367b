import numpy as np
import pytest
import torch
from kernel_cases import int32, needs_triton

from paceline_kernels.sampling import drafts
from paceline_kernels.sampling.drafts import REJECTED
from paceline_kernels.slots import NUM_COMPUTED, NUM_TOKENS, slot_state

pytestmark = pytest.mark.gpu


def both(name):
    kernel = pytest.param(getattr(drafts, f"{name}_triton"), marks=needs_triton)
    return pytest.mark.parametrize(name, [getattr(drafts, f"{name}_reference"), kernel])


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
