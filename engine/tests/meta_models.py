"""Models of full size on the meta device, and their numbers of parameters."""

import math

import torch
import transformers

from paceline.config import EngineConfig
from paceline.models.registry import find_family
from paceline.weights.checkpoint import DummyCheckpoint
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import read_model_config
from paceline.weights.shards import full_size
from paceline.weights.source import Source


class CountingCheckpoint(DummyCheckpoint):
    """Records the size of every tensor that a model asks for."""

    def __init__(self):
        super().__init__(seed=0)
        self.sizes = {}

    def fill(self, target, name, shape):
        self.sizes[name] = math.prod(map(full_size, shape))


def build(folder):
    """Return our model of a config, and the checkpoint that it read."""
    settings = EngineConfig(model=str(folder), load_format="dummy", model_impl="paceline")
    config, checkpoint = read_model_config(settings), CountingCheckpoint()
    stored = open_checkpoint(settings)
    assert bool(stored.online_quantizer) == hasattr(config, "quantization_config")
    stored.close()
    model = find_family(config, settings)(
        config, Source(checkpoint, settings, torch.device("meta"), torch.bfloat16), 64
    )
    return model, checkpoint


def our_count(folder):
    return sum(build(folder)[1].sizes.values())


def transformers_count(folder):
    """Count what a checkpoint stores: parameters, tied ones once, and buffers such as routing biases."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    if config.model_type == "llama4":  # served as text
        model = model.language_model
    return sum(tensor.numel() for tensor in set(model.state_dict(keep_vars=True).values()))
