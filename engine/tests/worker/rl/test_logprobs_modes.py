"""Each `logprobs_mode` against transformers, and sampling against scoring. With a GPU, this runs on it."""

import pytest
import torch
import transformers
from tiny_engines import prompts, start
from tiny_hybrids import write_hybrid
from tiny_models import run

from paceline.messages import LogitsProcessors, Request, Sampling

PROMPT = prompts(30)[0]
NGRAM = dict(speculative_config=dict(method="ngram", num_speculative_tokens=3))


@pytest.mark.parametrize(
    ("mode", "settings"),
    [
        ("raw_logits", {}),
        ("processed_logprobs", NGRAM),
        pytest.param("processed_logits", {}, marks=pytest.mark.gpu),
    ],
)
def test_a_mode_reports_what_transformers_computes(mode, settings, tiny_model):
    sampling = Sampling(temperature=0.7, top_k=6, top_p=0.9, seed=3, logprobs=8, prompt_logprobs=1)
    request = Request(0, PROMPT, 24, sampling, logits_processors=LogitsProcessors(logit_bias={9: 4.0}))
    reply, _ = run(start(tiny_model(), logprobs_mode=mode, **settings), [request, Request(1, PROMPT, 24)])
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    with torch.no_grad():
        logits = model(torch.tensor([PROMPT + reply["tokens"]])).logits[0, :-1]
    scored, sampled = logits.split([len(PROMPT) - 1, 24])
    if mode.startswith("processed"):
        sampled[:, 9] += 4
        sampled = transformers.TopPLogitsWarper(0.9)(
            None, transformers.TopKLogitsWarper(6)(None, sampled / 0.7)
        )
    if mode.endswith("logprobs"):
        scored, sampled = scored.log_softmax(1), sampled.log_softmax(1)
    cases = (
        (reply["logprobs"], reply["tokens"], sampled),
        (reply["started"].prompt_logprobs, PROMPT[1:], scored),
    )
    for entries, tokens, table in cases:
        for entry, token, row in zip(entries, tokens, table, strict=True):
            expected = torch.cat([row[token, None], row.topk(len(entry.top_ids)).values])
            torch.testing.assert_close(
                torch.tensor([entry.logprob, *entry.top_logprobs]), expected, atol=1e-3, rtol=0
            )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", {}, marks=pytest.mark.gpu),
        pytest.param("llama", dict(logprobs_mode="processed_logprobs") | NGRAM, marks=pytest.mark.gpu),
        ("qwen3-moe", dict(quantization="int8")),
        ("qwen3.5", {}),
    ],
)
def test_batch_invariant_scoring_repeats_the_bits_of_sampling(family, settings, tiny_model, tmp_path):
    folder = write_hybrid(tmp_path, family) if family == "qwen3.5" else tiny_model(family)
    engine = start(folder, dtype="auto", batch_invariant=True, max_num_batched_tokens=48, **settings)
    sent = prompts(5, 30, 70)
    sampled = run(
        engine, [Request(id, each, 40, Sampling(1.0, seed=id, logprobs=2)) for id, each in enumerate(sent)]
    )
    for id, (prompt, reply) in enumerate(zip(sent, sampled, strict=True), len(sent)):
        (scored,) = run(engine, [Request(id, prompt + reply["tokens"], 1, Sampling(prompt_logprobs=2))])
        assert scored["started"].prompt_logprobs[len(prompt) - 1 :] == reply["logprobs"]
