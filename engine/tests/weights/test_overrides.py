"""An override takes effect and changes nothing else, or is refused. None is dropped in silence."""

import json

import pytest

from paceline.config import ConfigError, EngineConfig
from paceline.weights.model_config import read_model_config

LINEAR = dict(rope_type="linear", factor=2.0)
FULL, SLIDING = "full_attention", "sliding_attention"
STORED_FULL = dict(rope_type="linear", factor=8.0, rope_theta=5e5)
STORED_SLIDING = dict(rope_type="default", rope_theta=7e3)
NEW_GEMMA = dict(model_type="gemma3_text", rope_parameters={FULL: STORED_FULL, SLIDING: STORED_SLIDING})
OLD_GEMMA = dict(
    model_type="gemma3_text", rope_theta=5e5, rope_local_base_freq=7e3, rope_scaling=LINEAR | dict(factor=8.0)
)
MROPE = dict(rope_type="default", rope_theta=5e5, mrope_section=[32, 16, 16])
FLAT_QWEN = dict(model_type="qwen2_5_vl", hidden_size=8192, rope_scaling=MROPE)
NESTED_QWEN = dict(model_type="qwen3_vl", text_config=dict(rope_parameters=MROPE))
NESTED_GEMMA = dict(model_type="gemma3", text_config=OLD_GEMMA)


@pytest.fixture
def decoder(tmp_path):
    def read(stored, **overrides):
        (tmp_path / "config.json").write_text(json.dumps(stored))
        return read_model_config(EngineConfig(model=str(tmp_path), hf_overrides=overrides)).get_text_config()

    return read


@pytest.mark.parametrize("stored", [OLD_GEMMA, NEW_GEMMA], ids=["old", "new"])
@pytest.mark.parametrize("layer_type", [FULL, SLIDING])
def test_one_layer_types_scaling_keeps_its_theta_and_the_other_type(decoder, stored, layer_type):
    expected = {FULL: STORED_FULL, SLIDING: STORED_SLIDING}
    expected[layer_type] = expected[layer_type] | LINEAR
    assert decoder(stored, rope_parameters={layer_type: LINEAR}).rope_parameters == expected


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_both_keys_scale_an_old_gemmas_full_attention(decoder, key):
    expected = {FULL: STORED_FULL | LINEAR, SLIDING: STORED_SLIDING}
    assert decoder(OLD_GEMMA, **{key: LINEAR}).rope_parameters == expected


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_a_scaling_keeps_the_mrope_sections_and_theta(decoder, key):
    assert decoder(FLAT_QWEN, **{key: LINEAR}).rope_parameters == MROPE | LINEAR
    assert decoder(NESTED_QWEN, text_config={key: LINEAR}).rope_parameters == MROPE | LINEAR
    both_keys = FLAT_QWEN | dict(rope_parameters=MROPE, rope_scaling=LINEAR | dict(factor=8.0))
    assert decoder(both_keys, **{key: LINEAR}).rope_parameters == MROPE | LINEAR


@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize("name", ["rope_theta", "partial_rotary_factor"])
def test_a_top_level_rope_key_replaces_the_stored_parameter(decoder, key, name):
    rope = LINEAR | dict(rope_theta=5e5, partial_rotary_factor=0.5)
    assert decoder({"model_type": "glm4_moe", key: rope}, **{name: 0.25}).rope_parameters == rope | {
        name: 0.25
    }


@pytest.mark.parametrize(
    ("stored", "overrides", "message"),
    [
        (NEW_GEMMA, dict(rope_parameters=LINEAR), "override rope_parameters.full_attention"),
        (NEW_GEMMA, dict(rope_scaling=LINEAR), "override rope_parameters.full_attention"),
        (NEW_GEMMA, dict(rope_local_base_freq=3.0), "override rope_parameters.full_attention"),
        (NESTED_GEMMA, dict(sliding_window=8), "override text_config.sliding_window"),
        (NESTED_GEMMA, dict(rope_theta=3.0), "override text_config.rope_theta"),
        (NESTED_QWEN, dict(rope_scaling=LINEAR), "override text_config.rope_scaling"),
        (NESTED_QWEN, dict(max_position_embeddings=99), "override text_config.max_position_embeddings"),
        (FLAT_QWEN, dict(text_config=dict(max_position_embeddings=99)), "has no text_config"),
        (FLAT_QWEN, dict(rope_scaling="yarn"), "must be JSON objects"),
    ],
)
def test_an_override_that_would_be_lost_is_refused(decoder, stored, overrides, message):
    with pytest.raises(ConfigError, match=message):
        decoder(stored, **overrides)


def test_settings_that_are_read_beside_a_text_config_are_allowed(decoder):
    outer = dict(architectures=["Other"], dtype="float32", eos_token_id=1, tie_word_embeddings=True)
    both = dict(max_position_embeddings=99)
    assert decoder(NESTED_QWEN, **outer, **both, text_config=both).max_position_embeddings == 99
