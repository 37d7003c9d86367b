"""The scheduler keeps an MoE model's steps larger, by the share of its experts that a token uses."""

import pytest
from transformers import CONFIG_MAPPING

from paceline.weights.model_config import active_expert_share


@pytest.mark.parametrize(
    ("model_type", "fields", "share"),
    [
        ("llama", {}, 1),
        ("mixtral", dict(num_local_experts=8, num_experts_per_tok=2), 1 / 4),
        ("qwen3_moe", dict(num_experts=128, num_experts_per_tok=8), 1 / 16),
        ("gpt_oss", dict(num_local_experts=32, num_experts_per_tok=4), 1 / 8),
        ("deepseek_v3", dict(n_routed_experts=256, num_experts_per_tok=8), 1 / 32),
        ("qwen3_5_moe", dict(text_config=dict(num_experts=256, num_experts_per_tok=8)), 1 / 32),
        ("gemma4", dict(text_config=dict(num_experts=128, top_k_experts=8)), 1 / 16),
        ("gemma4", {}, 1),
        ("granitemoehybrid", dict(num_local_experts=0, num_experts_per_tok=0), 1),
    ],
)
def test_each_family_says_what_share_of_its_experts_a_token_uses(model_type, fields, share):
    assert active_expert_share(CONFIG_MAPPING[model_type].from_dict(fields)) == share
