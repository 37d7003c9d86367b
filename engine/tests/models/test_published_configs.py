"""The configs of published models build, on the meta device, with as many parameters as in transformers."""

import math
import os
from pathlib import Path

import pytest
import torch
import transformers

from paceline.config import ConfigError, EngineConfig
from paceline.models.registry import find_family
from paceline.weights.checkpoint import DummyCheckpoint
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import read_model_config
from paceline.weights.shards import full_size
from paceline.weights.source import Source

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


class CountingCheckpoint(DummyCheckpoint):
    """Records the size of every tensor that a model asks for."""

    def __init__(self):
        super().__init__(seed=0)
        self.sizes = {}

    def fill(self, target, name, shape):
        self.sizes[name] = math.prod(map(full_size, shape))


def our_count(folder):
    settings = EngineConfig(model=str(folder), load_format="dummy", model_impl="paceline")
    config, checkpoint = read_model_config(settings), CountingCheckpoint()
    stored = open_checkpoint(settings)
    assert bool(stored.online_quantizer) == hasattr(config, "quantization_config")
    stored.close()
    find_family(config, settings)(
        config, Source(checkpoint, settings, torch.device("meta"), torch.bfloat16), 64
    )
    return sum(checkpoint.sizes.values())


def transformers_count(folder):
    """Count what a checkpoint stores: parameters, tied ones once, and buffers such as routing biases."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    if config.model_type == "llama4":  # served as text
        model = model.language_model
    return sum(tensor.numel() for tensor in set(model.state_dict(keep_vars=True).values()))


@pytest.mark.parametrize("name", [name for name in FOLDERS if name != THREE_BIT_GPTQ])
def test_the_parameter_count_is_transformers(name):
    assert our_count(FOLDERS[name]) == transformers_count(FOLDERS[name])


def test_three_bit_gptq_is_refused():
    with pytest.raises(ConfigError, match="bits"):
        our_count(FOLDERS[THREE_BIT_GPTQ])
