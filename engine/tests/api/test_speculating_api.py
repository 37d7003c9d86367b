"""Stop strings, grammars and the context's edge, when a step yields several tokens."""

import pytest
from schema_cases import SCHEMAS

from paceline import LLM, SamplingParams, StructuredOutputsParams

pytestmark = pytest.mark.slow

ENGINE = dict(dtype="float32", block_size=16, queue_depth=2, kv_cache_memory_bytes=2**26, max_model_len=128)
PROMPT = {"prompt_token_ids": list(range(20, 60))}


@pytest.fixture(scope="module")
def llms(folder):
    """The model drafts for itself, so a draft is wrong only where a logits processor changes the choice."""
    how = dict(model=folder, num_speculative_tokens=4, adaptive=False)
    return LLM(folder, **ENGINE), LLM(folder, speculative_config=how, **ENGINE)


def same_outputs(llms, params, prompt=PROMPT):
    plain, drafted = (
        [result.outputs[0] for result in llm.generate([prompt] * len(params), params, use_tqdm=False)]
        for llm in llms
    )
    for ours, expected in zip(drafted, plain, strict=True):
        assert (ours.text, ours.token_ids, ours.finish_reason) == (
            expected.text,
            expected.token_ids,
            expected.finish_reason,
        )
        assert ours.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=1e-3)
    return drafted


def test_output_ends_inside_a_run_of_accepted_drafts(llms):
    common = dict(temperature=1.0, seed=1, logprobs=1, ignore_eos=True)
    whole, short, longer = same_outputs(
        llms, [SamplingParams(max_tokens=count, **common) for count in (40, 5, 3)]
    )
    assert [len(each.token_ids) for each in (whole, short, longer)] == [40, 5, 3]
    stops = [dict(stop_token_ids=[token]) for token in whole.token_ids[1:6]]
    stops += [dict(stop=[whole.text[start : start + 2]]) for start in range(1, 5)]
    stopped = same_outputs(llms, [SamplingParams(max_tokens=40, **common, **stop) for stop in stops])
    assert all(each.finish_reason == "stop" and len(each.token_ids) < 40 for each in stopped)


@pytest.mark.parametrize(("length", "tokens"), [(120, 8), (127, 1)])
def test_output_reaches_the_edge_of_the_context(llms, length, tokens):
    params = SamplingParams(temperature=0, ignore_eos=True, max_tokens=tokens)
    (output,) = same_outputs(llms, [params], {"prompt_token_ids": [25] * length})
    assert (len(output.token_ids), output.finish_reason) == (tokens, "length")


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_grammars_see_the_drafts(llms, ignore_eos):
    rules = [dict(json=schema) for schema in SCHEMAS[:6]]
    # These let many drafts through.
    rules += [
        dict(regex="[^a-m]{20}"),
        dict(regex="(?s:.){9}"),
        dict(grammar='start: a "!"\na[max_tokens=9]: /[^a-m]*/'),
    ]
    params = [
        SamplingParams(
            seed=seed,
            max_tokens=40,
            ignore_eos=ignore_eos,
            structured_outputs=StructuredOutputsParams(**rule),
        )
        for seed, rule in enumerate(rules)
    ]
    assert all(output.token_ids for output in same_outputs(llms, params))
