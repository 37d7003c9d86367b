"""The sampler inside the engine: against transformers' logits processors, in float32, and under graphs."""

from collections import Counter

import pytest
import torch
from tiny_engines import TOLERANCE, Rerun, prompts, start
from tiny_models import run
from transformers import AutoModelForCausalLM, RepetitionPenaltyLogitsProcessor

from paceline.messages import LogitsProcessors, Request, Sampling
from paceline.models.llama import Llama
from paceline.worker.sampling.sampler import Sampler

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "processors",
    [
        LogitsProcessors(presence_penalty=0.05),
        LogitsProcessors(frequency_penalty=0.05),
        LogitsProcessors(repetition_penalty=1.002),
    ],
    ids=["presence", "frequency", "repetition"],
)
def test_a_penalty_too_small_for_bfloat16_still_breaks_a_tie(tiny_model, monkeypatch, processors):
    def two_tied_tokens(model, hidden):
        logits = hidden.new_zeros(len(hidden), 512)
        logits[:, 5:7] = 24
        return logits

    monkeypatch.setattr(Llama, "logits", two_tied_tokens)
    requests = [
        Request(0, [1], 2, logits_processors=processors),
        Request(1, [1], 2, logits_processors=LogitsProcessors(logit_bias={6: 0.05})),
    ]
    replies = run(start(tiny_model(), dtype="bfloat16"), requests)
    assert [reply["tokens"] for reply in replies] == [[5, 6], [6, 6]]


def common_requests():
    processors = [
        None,
        LogitsProcessors(repetition_penalty=1.3, frequency_penalty=0.4, presence_penalty=-0.6),
        LogitsProcessors(
            logit_bias={token: (token % 7) / 3 for token in range(0, 512, 2)}, presence_penalty=1.0
        ),
        LogitsProcessors(allowed_token_ids=list(range(100, 140)), frequency_penalty=0.3),
    ]
    return [
        Request(
            index,
            prompt,
            20,
            Sampling(logprobs=[None, 0, 5][index % 3]),
            logits_processors=processors[index % 4],
        )
        for index, prompt in enumerate(prompts(*range(3, 11)))
    ]


def processed(logits, prompt, output, rules):
    logits = logits.clone()
    logits[list(rules.logit_bias)] += torch.tensor(list(rules.logit_bias.values()))
    logits = RepetitionPenaltyLogitsProcessor(rules.repetition_penalty)(
        torch.tensor([prompt + output]), logits[None]
    )[0]
    for token, count in Counter(output).items():
        logits[token] -= rules.frequency_penalty * count + rules.presence_penalty
    if rules.allowed_token_ids:
        logits[rules.allowed_token_ids] += 1e3
    return logits


@pytest.mark.parametrize("drafts", [0, 3])
@torch.inference_mode()
def test_penalties_biases_masks_and_logprobs_all_replay_a_graph(tiny_model, monkeypatch, drafts):
    speculation = dict(method="ngram", num_speculative_tokens=drafts, adaptive=False) if drafts else {}
    engine, graphs = start(tiny_model(), queue_depth=2, speculative_config=speculation), Rerun()
    if not torch.cuda.is_available():
        engine._executor._output.capture_graphs(graphs)
    sampler, outside_graphs = engine._executor._output, []
    assert isinstance(sampler, Sampler)
    logits = sampler._model.logits
    monkeypatch.setattr(
        sampler._model,
        "logits",
        lambda hidden: (outside_graphs.append(not graphs.replaying), logits(hidden))[1],
    )

    model, requests = AutoModelForCausalLM.from_pretrained(tiny_model()), common_requests()
    for request, reply in zip(requests, run(engine, requests), strict=True):
        prompt, tokens, rules = (
            request.prompt,
            reply["tokens"],
            request.logits_processors or LogitsProcessors(),
        )
        rows = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        assert tokens == [processed(row, prompt, tokens[:at], rules).argmax() for at, row in enumerate(rows)]
        assert len(reply["logprobs"]) == (0 if request.sampling.logprobs is None else 20)
        for token, entry, row in zip(tokens, reply["logprobs"], rows.log_softmax(-1), strict=False):
            assert entry.logprob == pytest.approx(row[token].item(), abs=TOLERANCE)
            assert entry.top_ids == row.topk(request.sampling.logprobs).indices.tolist()
    assert not any(outside_graphs)

    # A step that asks for more than a graph holds still works, and shows that this test can tell.
    (reply,) = run(engine, [Request(0, [1], 1, Sampling(logprobs=512))])
    assert sorted(reply["logprobs"][0].top_ids) == list(range(512)) and any(outside_graphs)


def test_a_python_processor_sees_each_token_once_even_with_drafts(tiny_model):
    seen = []

    def record(prompt, output, logits):
        seen.append(list(output))
        return logits

    speculation = dict(method="ngram", num_speculative_tokens=3, adaptive=False)
    requests = [
        Request(0, [7] * 9, 12, logits_processors=LogitsProcessors(processors=(record,))),
        Request(1, [7] * 9, 12),
    ]
    engine = start(tiny_model(), queue_depth=2, speculative_config=speculation)
    watched, plain = run(engine, requests)
    assert seen == [plain["tokens"][:at] for at in range(12)] and watched["tokens"] == plain["tokens"]
    assert engine.stats().draft_tokens


def test_the_choices_of_a_prompt_compute_it_once(tiny_model, monkeypatch):
    (prompt,), engine, computed = prompts(97), start(tiny_model(), queue_depth=2), []
    requests = [Request(index, prompt, 8, Sampling(1.0, seed=index), index=index) for index in range(8)]
    expected = run(start(tiny_model(), enable_prefix_caching=False), requests)
    forward = engine._executor.forward
    monkeypatch.setattr(
        engine._executor,
        "forward",
        lambda step: (computed.append(step.query_lens.tolist()), forward(step))[1],
    )
    assert [reply["tokens"] for reply in run(engine, requests)] == [reply["tokens"] for reply in expected]
    assert computed[0] == [97] + [1] * 7
