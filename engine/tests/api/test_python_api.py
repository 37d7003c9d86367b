"""The Python API and logits processors, on the real engine with a tiny random model."""

import asyncio
import json
from collections import Counter
from functools import partial

import jsonschema
import numpy as np
import pytest
import torch
import transformers
from schema_cases import SCHEMAS
from scipy.stats import chisquare
from scripted import EOS
from tiny_models import reference_logprobs

from paceline import (
    LLM,
    AsyncLLM,
    BeamSearchParams,
    GenerationError,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
    TokensPrompt,
)
from paceline.config import ConfigError

pytestmark = pytest.mark.slow

PROMPT = list(range(20, 60))
# Depth 2 is how a GPU runs: a step is queued before the host has seen the last one's token.
ENGINE = {"dtype": "float32", "block_size": 16, "queue_depth": 2, "kv_cache_memory_bytes": 2**26}


@pytest.fixture(scope="module")
def llm(folder):
    return LLM(folder, **ENGINE)


def generate(llm, prompts, params):
    return [output.outputs[0] for output in llm.generate(prompts, params, use_tqdm=False)]


def greedy(max_tokens=24, **fields):
    return SamplingParams(**{"temperature": 0, "ignore_eos": True, "max_tokens": max_tokens} | fields)


def reference_tokens(reference, edit, count=24):
    """Greedy decoding, with `edit(output, logits)` before each choice."""
    output = []
    with torch.inference_mode():
        for _ in range(count):
            output.append(
                int(edit(output, reference(torch.tensor([PROMPT + output])).logits[0, -1]).argmax())
            )
    return output


def test_generate_matches_transformers(llm, reference, capsys):
    (result,) = llm.generate({"prompt_token_ids": PROMPT}, greedy(logprobs=2, prompt_logprobs=0))
    output = result.outputs[0]
    assert output.token_ids == reference_tokens(reference, lambda _, logits: logits)
    assert output.text == llm.get_tokenizer().decode(output.token_ids, skip_special_tokens=True)
    tokens = PROMPT + output.token_ids
    expected = reference_logprobs(reference, tokens)[range(len(tokens) - 1), tokens[1:]].tolist()
    tables = result.prompt_logprobs[1:] + output.logprobs
    assert [table[id].logprob for id, table in zip(tokens[1:], tables, strict=True)] == pytest.approx(
        expected, abs=1e-4
    )
    assert output.cumulative_logprob == pytest.approx(sum(expected[-24:]), abs=1e-3)
    assert "1/1" in capsys.readouterr().err


def test_prompts_in_every_form_and_chat(llm):
    ids = llm.get_tokenizer().encode("u:hi;a:")
    outputs = generate(
        llm, ["u:hi;a:", {"prompt": "u:hi;a:"}, ids, TokensPrompt(prompt_token_ids=ids)], greedy(4)
    )
    outputs += generate(llm, np.array(ids), greedy(4))
    outputs += llm.chat([{"role": "user", "content": "hi"}], greedy(4), False, lora_request=None)[0].outputs
    assert outputs == outputs[:1] * 6
    with pytest.raises(ValueError, match="512"):
        llm.generate([ids, [512]])
    with pytest.raises(ConfigError, match="--no-such-setting"):
        LLM("unused", kv_cache_dtype=None, no_such_setting=4)
    with pytest.raises(ConfigError, match="--dtype cannot be 'int32'"):
        LLM("unused", dtype=torch.int32)


def test_chat_gives_the_template_its_content_in_the_format_asked_for(llm):
    messages, template = [{"role": "user", "content": "hi"}], "{{ messages[0].content is string }}"
    for content_format, prompt in [("string", "True"), ("openai", "False")]:
        options = {"chat_template": template, "chat_template_content_format": content_format}
        assert llm.chat(messages, greedy(1), False, **options)[0].prompt == prompt


def test_outputs_end_with_the_context(llm):
    (output,) = generate(llm, [9] * 509, greedy(4096))
    assert (len(output.token_ids), output.finish_reason) == (3, "length")
    (found,) = llm.beam_search([9] * 510, BeamSearchParams(2, 4096, ignore_eos=True))
    assert [len(beam.tokens) for beam in found.sequences] == [512, 512]
    assert (llm.max_model_len, llm.labels) == (512, [])
    assert len(llm.beam_search([9], BeamSearchParams(10, 1))[0].sequences) == 10
    with pytest.raises(ValueError, match=r"beam_width must be .* to 10"):
        llm.beam_search([9], BeamSearchParams(11, 1))
    with pytest.raises(ValueError, match="512 in the prompt"):
        llm.generate([9] * 512)


def test_token_ids_may_be_numpy_integers(llm):
    nine, ten = np.array([9, 10])
    params = SamplingParams(allowed_token_ids=[nine, ten], logit_bias={ten: 100}, stop_token_ids=[ten])
    (output,) = llm.generate("a", params)[0].outputs
    assert (output.token_ids, output.stop_reason) == ([10], 10)


def test_mistaken_arguments_are_named(llm):
    for mistake, cause in [
        (lambda: SamplingParams(bad_words="word"), "bad_words must be a list"),
        (lambda: SamplingParams(stop=5), "stop must be"),
        (lambda: SamplingParams(structured_outputs={"regex": "a"}), "structured_outputs must be"),
        (lambda: StructuredOutputsParams(choice="yes"), "choice must be a list"),
        (lambda: StructuredOutputsParams(json=Counter), "json must be a dict"),
        (lambda: llm.generate("a", {"temperature": 0}), "sampling_params must be"),
        (lambda: llm.generate("a", lora_request="mine"), "lora_request must be a LoRARequest"),
        (lambda: llm.generate({"prompt": "a", "cache_salt": b"b"}), "cache_salt must be"),
        (lambda: llm.generate(None), "A prompt must be"),
        (lambda: llm.generate(b"hi"), "A prompt must be"),
        (lambda: llm.beam_search("a", SamplingParams()), "params must be a BeamSearchParams"),
        (lambda: llm.generate("\ud800"), "surrogate"),
        (lambda: llm.chat({"role": "user", "content": "a"}), "messages must be a list"),
    ]:
        with pytest.raises(ValueError, match=cause):
            mistake()


def test_logits_processors_match_transformers_and_leave_other_requests_alone(llm, reference):
    plain = reference_tokens(reference, lambda _, logits: logits)
    tokenizer = llm.get_tokenizer()
    letters = tokenizer.encode("abc", add_special_tokens=False)

    def theirs(processor, with_prompt=True):
        return lambda output, logits: processor(torch.tensor([PROMPT * with_prompt + output]), logits[None])[
            0
        ]

    def openai_penalties(output, logits):
        counts = torch.bincount(torch.tensor(output, dtype=torch.long), minlength=512)
        return logits + 0.8 * counts - 0.3 * (counts > 0)

    def only_letters(_, logits):
        return logits.masked_fill(~torch.isin(torch.arange(512), torch.tensor(letters)), -torch.inf)

    in_letters = reference_tokens(reference, only_letters)
    word = in_letters[:2]
    no_word = theirs(transformers.NoBadWordsLogitsProcessor([word]))
    bias = transformers.SequenceBiasLogitsProcessor([[[plain[0]], -5.0], [[300], 1.5]])
    cases = [
        ({}, lambda _, logits: logits),
        ({"repetition_penalty": 0.6}, theirs(transformers.RepetitionPenaltyLogitsProcessor(0.6))),
        ({"frequency_penalty": -0.8, "presence_penalty": 0.3}, openai_penalties),
        ({"logit_bias": {plain[0]: -5, 300: 1.5}}, theirs(bias)),
        ({"allowed_token_ids": letters}, only_letters),
        (
            {"allowed_token_ids": letters, "bad_words": [tokenizer.decode(word)]},
            lambda output, logits: no_word(output, only_letters(output, logits)),
        ),
        (
            {"logits_processors": [lambda output, logits: logits.roll(len(output))]},
            lambda o, x: x.roll(len(o)),
        ),
    ]
    outputs = generate(llm, [PROMPT] * len(cases), [greedy(logprobs=0, **fields) for fields, _ in cases])
    assert len({tuple(output.token_ids) for output in outputs}) == len(cases)
    first = reference_logprobs(reference, PROMPT)[-1]
    for output, (fields, edit) in zip(outputs, cases, strict=True):
        assert output.token_ids == reference_tokens(reference, edit), fields
        token = output.token_ids[0]
        assert output.logprobs[0][token].logprob == pytest.approx(float(first[token]), abs=1e-4)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_logits_processors_in_16_bits_with_a_tokenizer_larger_than_the_model(tiny_model, folder, dtype):
    llm = LLM(tiny_model(vocab_size=250), tokenizer=folder, **ENGINE | {"dtype": dtype})
    params = [
        greedy(8, repetition_penalty=1e-6, allowed_token_ids=[20, 249]),
        greedy(8, logit_bias={249: 100}),
        greedy(8, structured_outputs=StructuredOutputsParams(choice=["ab"]), frequency_penalty=1),
    ]
    penalised, biased, constrained = generate(llm, [PROMPT] * 3, params)
    assert set(penalised.token_ids) <= {20, 249}
    assert (biased.token_ids, constrained.text) == ([249] * 8, "ab")


def test_a_grammar_that_fails_midway_ends_only_its_own_output(llm):
    def broken(output, logits):  # the sampler must then pick a token that the grammar forbids
        return logits.fill_(-torch.inf) if len(output) == 2 else logits

    form = StructuredOutputsParams(regex="a{20}")
    params = [SamplingParams(temperature=0, structured_outputs=form, logits_processors=[broken]), greedy()]
    with pytest.raises(GenerationError, match=r"1 of 2 outputs failed.*grammar failed") as raised:
        generate(llm, [PROMPT] * 2, params)
    failed, other = (each.outputs[0] for each in raised.value.outputs)
    assert (failed.text, failed.finish_reason) == ("aa", "error")
    assert other == generate(llm, PROMPT, greedy())[0]


def test_unseeded_requests_differ_between_starts_unless_the_engine_has_a_seed(folder):
    def sample(**options):
        return generate(LLM(folder, **ENGINE, **options), PROMPT, SamplingParams(ignore_eos=True))[
            0
        ].token_ids

    assert sample() != sample()
    assert sample(seed=0) == sample(seed=0)


def test_min_tokens(llm):
    eager = {"temperature": 0, "logit_bias": {EOS: 100}}
    outputs = generate(llm, [PROMPT] * 3, [SamplingParams(min_tokens=count, **eager) for count in (0, 1, 5)])
    assert [(len(output.token_ids), output.token_ids[-1]) for output in outputs] == [
        (1, EOS),
        (2, EOS),
        (6, EOS),
    ]
    (output,) = generate(llm, PROMPT, greedy(allowed_token_ids=[72], stop="aa", min_tokens=4))
    assert (output.text, len(output.token_ids)) == ("aaa", 5)
    with pytest.raises(ValueError, match="min_tokens cannot be reached"):
        generate(llm, PROMPT, SamplingParams(allowed_token_ids=[EOS], min_tokens=4))


def test_a_processor_may_have_settings_of_its_own(llm):
    def only(output, logits, token=9):
        return logits.index_fill(0, torch.tensor([token]), 1e4)

    for processor, token in [
        (only, 9),
        (partial(only, token=10), 10),
        (lambda prompt, output, logits, at=0: only(output, logits, prompt[at]), 11),
    ]:
        (result,) = llm.generate([11, 12], greedy(2, logits_processors=[processor]), use_tqdm=False)
        assert result.outputs[0].token_ids == [token] * 2


def test_a_failing_processor_raises_and_leaves_the_engine_usable(llm):
    before = generate(llm, PROMPT, greedy(4))
    with pytest.raises(ZeroDivisionError):
        llm.generate([PROMPT] * 2, greedy(logits_processors=[lambda prompt, output, logits: 1 / 0]))
    assert generate(llm, PROMPT, greedy(4)) == before


@pytest.mark.parametrize(
    ("fields", "processor"),
    [
        ({"temperature": 0.3}, transformers.TemperatureLogitsWarper(0.3)),
        ({"top_k": 5}, transformers.TopKLogitsWarper(5)),
        ({"top_p": 0.2}, transformers.TopPLogitsWarper(0.2)),
        ({"min_p": 0.3}, transformers.MinPLogitsWarper(0.3)),
        ({"logit_bias": {9: 5.0}}, transformers.SequenceBiasLogitsProcessor([[[9], 5.0]])),
        ({"repetition_penalty": 0.2}, transformers.RepetitionPenaltyLogitsProcessor(0.2)),
        (
            {"allowed_token_ids": [9, 10, 11]},
            transformers.SuppressTokensLogitsProcessor([*range(9), *range(12, 512)]),
        ),
    ],
)
def test_sampled_frequencies_match_the_exact_distribution(llm, reference, fields, processor):
    prompt, draws = torch.tensor([PROMPT[:33]]), 1000
    with torch.inference_mode():
        expected = processor(prompt, reference(prompt).logits[:, -1])[0].double().softmax(0) * draws
    (result,) = llm.generate(
        PROMPT[:33], SamplingParams(n=draws, max_tokens=1, seed=0, **fields), use_tqdm=False
    )
    counts = Counter(output.token_ids[0] for output in result.outputs)
    seen = torch.tensor([counts[id] for id in range(512)]).double()
    assert seen[expected == 0].sum() == 0
    rare = expected < 5
    cells = [torch.cat([each[~rare], each[rare].sum()[None]]) for each in (seen, expected)]
    assert chisquare(*(cell[cells[1] > 0] for cell in cells)).pvalue > 1e-3


def test_preemption_changes_no_output(folder, llm):
    kinds = [
        {},
        {"temperature": 1, "seed": 3},
        {"frequency_penalty": 1.5, "repetition_penalty": 1.2},
        {"structured_outputs": StructuredOutputsParams(regex="(ab|cde|[0-9]x){60}"), "min_tokens": 9},
    ]
    prompts, params = [[30 + index] * 12 for index in range(8)], [greedy(64, **kind) for kind in kinds * 2]
    cramped = LLM(folder, **ENGINE, num_gpu_blocks_override=15, max_model_len=96, max_num_batched_tokens=32)
    assert generate(cramped, prompts, params) == generate(llm, prompts, params)
    assert cramped._engine_core.stats().preemptions > 0


def test_constraints_do_not_leak_within_a_batch(folder, llm):
    forms = [StructuredOutputsParams(json=SCHEMAS[index]) for index in (0, 1)]
    params = [SamplingParams(temperature=0, max_tokens=60, structured_outputs=form) for form in forms]
    params += [greedy(60), greedy(30)]
    prompts = [[40 + index] for index in range(4)]
    together = generate(LLM(folder, **ENGINE, max_num_seqs=3), prompts, params)
    assert together == [generate(llm, *pair)[0] for pair in zip(prompts, params, strict=True)]
    for schema, output in zip(SCHEMAS[:2], together, strict=False):
        jsonschema.validate(json.loads(output.text), schema)


def test_beam_search_finds_what_transformers_finds(llm, reference):
    (found,) = llm.beam_search([{"prompt_token_ids": PROMPT}], BeamSearchParams(3, 5, ignore_eos=True))
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 5, "eos_token_id": 511}
    expected = reference.generate(torch.tensor([PROMPT]), do_sample=False, **options)
    assert [beam.tokens for beam in found.sequences] == expected.tolist()


def test_beam_search_caches_a_prompt_only_under_its_salt(llm):
    unsalted = {"prompt_token_ids": list(range(100, 140))}
    salted = unsalted | {"cache_salt": "mine"}
    llm.beam_search([salted], BeamSearchParams(2, 2))
    outputs = llm.generate([unsalted, salted], greedy(1), use_tqdm=False)
    assert [output.num_cached_tokens for output in outputs] == [0, 32]


def test_async_llm(folder, llm):
    (expected,) = generate(llm, PROMPT, greedy(logprobs=1))
    engine = AsyncLLM(folder, **ENGINE)

    async def collect(kind):
        params = greedy(output_kind=kind, logprobs=1)
        return [result.outputs[0] async for result in engine.generate(PROMPT, params)]

    async def collect_every_kind():
        return await asyncio.gather(*map(collect, RequestOutputKind))

    async def fail():
        form = StructuredOutputsParams(regex="[ab]{3}c")
        cornered = SamplingParams(structured_outputs=form, bad_words=["ac", "bc"])
        return [output async for output in engine.generate(PROMPT, cornered)]

    async def abort():
        async for result in engine.generate(PROMPT, greedy(400, logprobs=True), "mine", priority=np.int8(1)):  # noqa: B007
            await engine.abort("mine")
        return result.outputs[0].finish_reason

    async def abort_at_once():
        first = asyncio.ensure_future(anext(engine.generate(PROMPT, greedy(400), "mine")))
        await asyncio.sleep(0)
        await engine.abort("mine")
        return (await first).outputs[0].finish_reason

    try:
        cumulative, deltas, final = asyncio.run(collect_every_kind())
        for outputs in (cumulative[-1:], final, deltas):
            assert [id for each in outputs for id in each.token_ids] == expected.token_ids
            assert [id for each in outputs for (id,) in each.logprobs] == expected.token_ids
            assert outputs[-1].cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
            assert "".join(each.text for each in outputs) == expected.text
        with pytest.raises(GenerationError, match="no token satisfies"):
            asyncio.run(fail())
        assert asyncio.run(abort()) == asyncio.run(abort_at_once()) == "abort"
    finally:
        engine.shutdown()
