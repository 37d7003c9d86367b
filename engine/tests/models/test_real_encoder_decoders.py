"""Published BART and T5 checkpoints give transformers' greedy output, from text to text."""

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from paceline import LLM, BeamSearchParams, SamplingParams

pytestmark = pytest.mark.slow

ARTICLE = (
    "The town council voted on Tuesday to reopen the old harbour bridge, which has been closed since a storm "
    "damaged its eastern pier three years ago. Repairs will begin in March and are expected to cost four "
    "million pounds.\n\nShop owners said that the closure had halved their trade,  and the ferry "
    "that replaced the bridge has often been cancelled in winter. Two councillors voted against the plan, "
    "arguing that a new bridge further upstream would be cheaper to maintain.\n"
)
T5_PROMPTS = [
    "translate English to German: How old are you?",
    f"summarize: {ARTICLE}",
    " The <extra_id_0> barks. ",
]


def check_greedy(name, prompts, max_tokens):
    llm = LLM(name, dtype="float32", max_model_len=256)
    outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=max_tokens), use_tqdm=False)
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    for prompt, output in zip(prompts, outputs, strict=True):
        inputs = tokenizer(prompt, return_tensors="pt")
        assert (output.encoder_prompt, output.encoder_prompt_token_ids) == (
            prompt,
            inputs.input_ids[0].tolist(),
        )
        (expected,) = model.generate(
            **inputs, num_beams=1, **{"max_new_tokens": max_tokens} if max_tokens else {}
        )
        assert output.prompt_token_ids + output.outputs[0].token_ids == expected.tolist()
        assert output.outputs[0].text == tokenizer.decode(
            expected, skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
    return llm, model, tokenizer


@pytest.mark.parametrize(
    "name", ["google/flan-t5-small", pytest.param("google-t5/t5-small", marks=pytest.mark.nightly)]
)
def test_t5(name):
    check_greedy(name, T5_PROMPTS, 12)


@pytest.mark.nightly
@pytest.mark.filterwarnings("ignore:Unfeasible length constraints")
def test_bart_with_its_generation_config():
    # The second is too short for the least length of a summary, so the model would repeat itself.
    llm, model, tokenizer = check_greedy(
        "facebook/bart-large-cnn", [ARTICLE, "The cat sat on the mat."], None
    )
    (cut,) = llm.generate(ARTICLE, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False)
    (expected,) = model.generate(**tokenizer(ARTICLE, return_tensors="pt"), num_beams=1, max_new_tokens=12)
    assert cut.prompt_token_ids + cut.outputs[0].token_ids == expected.tolist()
    (search,) = llm.beam_search([ARTICLE], BeamSearchParams(beam_width=2, max_tokens=70))
    (expected,) = model.generate(**tokenizer(ARTICLE, return_tensors="pt"), num_beams=2, length_penalty=1.0)
    assert search.sequences[0].tokens == expected.tolist()
