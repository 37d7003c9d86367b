"""Legal but unusual values in a config: each matches transformers, or is refused by name."""

import json

import pytest
from tiny_checkpoints import logprob_error, rewritten, start_small
from tiny_engines import TOLERANCE
from tiny_hybrids import write_hybrid
from tiny_models import YARN
from transformers import LlamaConfig

from paceline.config import ConfigError
from paceline.weights.model_config import context_lengths

MIXED = ["sliding_attention", "full_attention", "sliding_attention"]
PLAIN_ROPE = dict(rope_type="default", rope_theta=1e4)


def edited(original, folder, **changes):
    path = rewritten(original, folder, dict) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", dict(hidden_activation="gelu_pytorch_tanh")),
        ("gemma2", dict(hidden_act="silu")),
        ("llama", dict(sliding_window=256)),  # as long as the context
        ("mistral", dict(layer_types=MIXED)),
        ("llama4", dict(rope_parameters=YARN)),
        ("llama4", dict(rope_parameters=YARN, use_qk_norm=False)),
        ("deepseek-v3", dict(rope_parameters=PLAIN_ROPE | dict(factor=2.0, mscale_all_dim=1.0))),
        ("deepseek-v3", dict(rope_interleave=False)),
    ],
)
def test_matches_transformers(tiny_model, tmp_path, family, changes):
    assert logprob_error(edited(tiny_model(family), tmp_path, **changes)) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "name", "remedy"),
    [
        ("llama", dict(sliding_window=8), "sliding_window", None),
        ("glm4-moe", dict(sliding_window=8, layer_types=MIXED), "sliding_window", None),
        ("mistral", dict(use_sliding_window=False), "use_sliding_window", True),
        ("mixtral", dict(sliding_window=8, layer_types=MIXED), "layer_types", None),
    ],
)
def test_a_window_setting_of_another_family(tiny_model, tmp_path, family, changes, name, remedy):
    folder = edited(tiny_model(family), tmp_path, **changes)
    with pytest.raises(ConfigError, match=f"no setting {name}, .* set it to {json.dumps(remedy)}"):
        start_small(folder)
    assert logprob_error(folder, hf_overrides={name: remedy}) < TOLERANCE


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek-v2", dict(rope_interleave=False), "rope_interleave False"),
        ("deepseek-v2-lite", dict(attention_bias=True), "attention_bias"),
        ("deepseek-v3", dict(n_group=5), "n_group is 5, which does not divide"),
        ("deepseek-v2", dict(topk_group=5), "topk_group is 5"),
        ("glm4-moe", dict(n_shared_experts=0), "n_shared_experts 0"),
        ("glm4-moe", dict(partial_rotary_factor=0.3), "partial_rotary_factor is 9"),
    ],
)
def test_is_refused(tiny_model, family, changes, message):
    with pytest.raises(ConfigError, match=message):
        start_small(tiny_model(family), hf_overrides=changes)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("granite4-moe", "shared_intermediate_size"),
        ("qwen3-next", "shared_expert_intermediate_size"),
        ("nemotron3", "moe_shared_expert_intermediate_size"),
    ],
)
def test_an_empty_shared_expert_is_refused(tmp_path, family, name):
    with pytest.raises(ConfigError, match=f"{name} 0"):
        start_small(write_hybrid(tmp_path, family), hf_overrides={name: 0})


def test_a_context_of_millions_is_not_the_default():
    config = LlamaConfig(max_position_embeddings=10 * 2**20)
    assert context_lengths(config) == (10 * 2**20, 2**20)
