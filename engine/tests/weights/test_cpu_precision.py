"""The CPU's weight formats against float32, and the settings that it refuses."""

import json
import math
import os
import random
from pathlib import Path

import pytest
import torch
from tiny_models import SMOLLM, greedy, reference_logprobs, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.config import ConfigError, EngineConfig
from paceline.engine import start_engine
from paceline_kernels.cpu import library

PROMPT = random.Random(0).choices(range(512), k=120)


def score(model, prompt=PROMPT, **settings):
    """The log-probability of each token but the first, and the likeliest token in its place."""
    loop = start_engine(EngineConfig(model=str(model), device="cpu", num_gpu_blocks_override=64, **settings))
    scores = run(loop, greedy([prompt], 1, prompt_logprobs=1))[0]["started"].prompt_logprobs
    return torch.tensor([s.logprob for s in scores]), torch.tensor([s.top_ids[0] for s in scores])


def mean_error(model, **settings):
    expected = reference_logprobs(AutoModelForCausalLM.from_pretrained(model), PROMPT)
    return (score(model, **settings)[0] - expected[range(len(PROMPT) - 1), PROMPT[1:]]).abs().mean()


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_each_format_errs_as_its_width_implies(tiny_model, family):
    folder = tiny_model(family)
    assert mean_error(folder, dtype="float32") < 1e-5
    assert 1e-5 < mean_error(folder) < 2e-3
    assert 2e-3 < mean_error(folder, quantization="int8") < 4e-2


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16], ids=str)
def test_the_default_loses_nothing_of_a_16_bit_checkpoint(tiny_model, tmp_path, stored):
    AutoModelForCausalLM.from_pretrained(tiny_model("qwen2"), dtype=stored).save_pretrained(tmp_path)
    assert torch.equal(score(tmp_path)[0], score(tmp_path, dtype="float32")[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_arithmetic_works_but_is_not_batch_invariant(tiny_model, dtype):
    assert mean_error(tiny_model(), dtype=dtype) < 0.1
    with pytest.raises(ConfigError, match=f"batch_invariant.* not {dtype}"):
        score(tiny_model(), dtype=dtype, batch_invariant=True)


def test_without_a_compiler_the_reference_kernels_run(tiny_model, monkeypatch, caplog, request):
    monkeypatch.setenv("CC", "absent-compiler")
    library._attempt.cache_clear()
    request.addfinalizer(library._attempt.cache_clear)
    assert mean_error(tiny_model()) < 1e-5
    with pytest.raises(ConfigError, match=r"batch_invariant.* C compiler"):
        score(tiny_model(), batch_invariant=True)
    assert sum("absent-compiler" in message for message in caplog.messages) == 1


@pytest.mark.slow
@pytest.mark.skipif("PACELINE_TEST_DATA" not in os.environ, reason="needs gsm8k/test.jsonl in that folder")
@pytest.mark.nightly
def test_perplexity_and_agreement_on_gsm8k():
    lines = Path(os.environ["PACELINE_TEST_DATA"], "gsm8k/test.jsonl").read_text().splitlines()
    text = "\n\n".join(
        "Question: {question}\nAnswer: {answer}".format(**json.loads(line)) for line in lines[:9]
    )
    prompt = AutoTokenizer.from_pretrained(SMOLLM).encode(text)[:512]
    assert len(prompt) == 512
    expected = reference_logprobs(AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32), prompt)[
        :-1
    ]
    exact = math.exp(-expected[range(511), prompt[1:]].mean())
    print(f"\ntransformers: perplexity {exact:.4f}")

    for settings, slack, least in (
        ({"dtype": "float32"}, 1e-4, 1),
        ({}, 1e-4, 1),
        ({"quantization": "int8"}, 0.04, 0.93),
    ):
        logprobs, tops = score(SMOLLM, prompt, **settings)
        perplexity, agreement = math.exp(-logprobs.mean()), (tops == expected.argmax(1)).float().mean()
        print(f"{settings or 'default'}: perplexity {perplexity:.4f}, top-1 agreement {agreement:.1%}")
        assert perplexity == pytest.approx(exact, rel=slack)
        assert agreement >= least
