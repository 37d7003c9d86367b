"""Published checkpoints and configs, whose names and keys no tiny model can vouch for."""

import os
from pathlib import Path

import pytest
import torch
from tiny_models import greedy, reference_logprobs, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline.models.registry import find_family
from paceline.weights.checkpoint import DummyCheckpoint
from paceline.weights.loader import open_checkpoint
from paceline.weights.model_config import read_model_config
from paceline.weights.source import Source

DATA = os.environ.get("PACELINE_TEST_DATA")
CONFIGS = sorted(Path(DATA, "model-configs").iterdir()) if DATA else []
REFUSED = {"Genz-70b-GPTQ": "gptq with bits 3", "Llama-4-Scout-17B-16E-Instruct-FP8-dynamic": "Llama4"}


class CountingCheckpoint(DummyCheckpoint):
    parameters = 0

    def fill(self, target, name, shape):
        self.parameters += target.numel()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "ibm-granite/granite-3.1-1b-a400m-instruct"])
def test_a_real_checkpoint_matches_transformers(name):
    prompt = AutoTokenizer.from_pretrained(name).encode("The three largest cities of France are Paris,")
    loop = start_engine(EngineConfig(model=name, dtype="float32", max_model_len=64))
    (reply,) = run(loop, greedy([prompt], 12, logprobs=0))
    del loop
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    best = reference_logprobs(model, prompt + reply["tokens"])[len(prompt) - 1 : -1].max(1)
    assert reply["tokens"] == best.indices.tolist()
    assert [entry.logprob for entry in reply["logprobs"]] == pytest.approx(best.values.tolist(), abs=2e-4)


@pytest.mark.parametrize("folder", CONFIGS, ids=lambda folder: folder.name)
def test_a_real_config_builds_with_all_its_parameters_or_is_refused_by_name(folder):
    config = EngineConfig(model=str(folder), load_format="dummy")
    if folder.name in REFUSED:
        with pytest.raises(ConfigError, match=REFUSED[folder.name]):
            find_family(read_model_config(config), config)
        return
    model, checkpoint = (
        read_model_config(config),
        CountingCheckpoint(0, open_checkpoint(config).online_quantizer),
    )
    assert bool(checkpoint.online_quantizer) == hasattr(model, "quantization_config")
    find_family(model, config)(model, Source(checkpoint, config, torch.device("meta"), torch.bfloat16), 64)
    with torch.device("meta"):
        reference = AutoModelForCausalLM.from_config(model)
    stored = set(reference.state_dict(keep_vars=True).values())  # a tied head counts once
    assert checkpoint.parameters == sum(tensor.numel() for tensor in stored)
