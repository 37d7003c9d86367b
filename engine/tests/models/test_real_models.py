"""Published checkpoints, whose names and keys no tiny model can vouch for."""

import pytest
import torch
from tiny_models import greedy, reference_logprobs, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.config import EngineConfig
from paceline.engine import start_engine


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        pytest.param("ibm-granite/granite-3.1-1b-a400m-instruct", marks=pytest.mark.nightly),
    ],
)
def test_a_real_checkpoint_matches_transformers(name):
    prompt = AutoTokenizer.from_pretrained(name).encode("The three largest cities of France are Paris,")
    loop = start_engine(EngineConfig(model=name, dtype="float32", max_model_len=64))
    (reply,) = run(loop, greedy([prompt], 12, logprobs=0))
    del loop
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    best = reference_logprobs(model, prompt + reply["tokens"])[len(prompt) - 1 : -1].max(1)
    assert reply["tokens"] == best.indices.tolist()
    assert [entry.logprob for entry in reply["logprobs"]] == pytest.approx(best.values.tolist(), abs=2e-4)
