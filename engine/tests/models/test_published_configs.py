"""The configs of published models build, on the meta device, with as many parameters as in transformers."""

import os
from pathlib import Path

import pytest
from meta_models import our_count, transformers_count

from paceline.config import ConfigError

DATA = os.environ.get("PACELINE_TEST_DATA")
FOLDERS = (
    {path.parent.name: path.parent for path in sorted(Path(DATA).glob("model-configs*/*/config.json"))}
    if DATA
    else {}
)
THREE_BIT_GPTQ = "Genz-70b-GPTQ"

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not DATA, reason="needs model-configs*/NAME/config.json in PACELINE_TEST_DATA"),
]


@pytest.mark.parametrize("name", [name for name in FOLDERS if name != THREE_BIT_GPTQ])
def test_the_parameter_count_is_transformers(name):
    assert our_count(FOLDERS[name]) == transformers_count(FOLDERS[name])


def test_three_bit_gptq_is_refused():
    with pytest.raises(ConfigError, match="bits"):
        our_count(FOLDERS[THREE_BIT_GPTQ])
