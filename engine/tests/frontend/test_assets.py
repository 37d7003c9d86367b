"""What the front end reads from a model's configs."""

import json

import pytest
from scripted import EOS, write_tokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.frontend.assets import Assets
from paceline.frontend.settings import FrontendConfig

NESTED = {"text_config": {"eos_token_id": 5}}


@pytest.mark.parametrize(
    ("generation", "config", "overrides", "expected"),
    [
        (None, NESTED, {}, [5]),
        (None, NESTED, {"text_config": {"sliding_window": 8}}, [5]),
        (None, NESTED, {"text_config": {"eos_token_id": 0}}, [0]),
        (None, NESTED | {"eos_token_id": [6, 7]}, {}, [6, 7]),
        (4, NESTED | {"eos_token_id": 6}, {}, [4]),
    ],
)
def test_the_end_tokens_may_stand_in_the_text_config_alone(tmp_path, generation, config, overrides, expected):
    write_tokenizer(tmp_path, generation={"eos_token_id": generation})
    (tmp_path / "config.json").write_text(json.dumps(config))
    assets = Assets(EngineConfig(model=str(tmp_path), hf_overrides=overrides), FrontendConfig())
    assert assets.eos_ids == [EOS, *expected]


def test_a_part_that_is_no_object_is_refused(scripted_folder):
    with pytest.raises(ConfigError, match="text_config must be a JSON object"):
        Assets(EngineConfig(model=str(scripted_folder), hf_overrides={"text_config": "x"}), FrontendConfig())
