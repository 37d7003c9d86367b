"""Reading an EAGLE-3 head's config. worker/test_speculation.py checks its drafts."""

import pytest
from transformers import LlamaConfig

from paceline.models.eagle3 import aux_hidden_state_layers

KEY = "eagle_aux_hidden_state_layer_ids"


@pytest.mark.parametrize(
    "fields",
    [{}, {KEY: [2, 47, 91]}, {"eagle_config": {KEY: [1, 46, 90]}}],
    ids=["default", "speculators", "sglang"],
)
def test_each_layout_names_the_same_hidden_states(fields):
    """Qwen3-235B-A22B has 94 layers, and its published head lists 1, 46 and 90 under `eagle_config`."""
    assert aux_hidden_state_layers(LlamaConfig(**fields), 94) == [2, 47, 91]
