import numpy as np
import pytest
from kernel_cases import int32, needs_triton

from paceline_kernels import slots
from paceline_kernels.slots import slot_state

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("kind", ["reference", pytest.param("triton", marks=needs_triton)])
def test_opening_and_closing_a_step(kind):
    state = int32([slot_state(length, computed) for length, computed in [(5, 4), (9, 2), (3, 0), (1, 0)]])
    tokens, positions, ids = int32(np.arange(64).reshape(4, 16)), int32([0, 1, 2, 0, 0, 1, 0]), int32([0] * 7)
    getattr(slots, f"gather_inputs_{kind}")(state, tokens, int32([2, 2, 2, 0, 1, 1, 3]), positions, ids)
    assert (positions.tolist(), ids.tolist()) == ([0, 1, 2, 4, 2, 3, 0], [32, 33, 34, 4, 18, 19, 48])

    expected = tokens.clone()
    expected[2, 3], expected[0, 5] = 100, 101
    sampled = int32([100, 101, 102, 103, 104])
    getattr(slots, f"advance_slots_{kind}")(
        state, tokens, int32([2, 0, 1, 3, 3]), int32([0, 3, 4, 6, 6, 6]), sampled
    )
    assert state[:, :2].tolist() == [[6, 5], [9, 4], [4, 3], [1, 0]]
    assert tokens.tolist() == expected.tolist()


def test_an_ordinary_launch_follows_the_kernel_that_writes_positions(monkeypatch):
    """Later kernels read positions before their `pdl_wait`, so only a full barrier makes that safe."""
    launches = []
    monkeypatch.setattr(slots, "launch", lambda kernel, grid, pdl=True, **_: launches.append((kernel, pdl)))
    slots.gather_inputs_triton(int32([slot_state(1)]), int32([[0]]), int32([0]), int32([0]), int32([0]))
    assert launches == [(slots._compute_positions, True), (slots._gather_token_ids, False)]
