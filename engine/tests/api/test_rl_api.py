"""Sleep and weight updates through `LLM` and `AsyncLLM`, and the example that trains with them."""

import asyncio
import runpy
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from tiny_engines import TOLERANCE
from tiny_models import reference_logprobs

from paceline import LLM, AsyncLLM, SamplingParams

PROMPT = list(range(10, 50))
SMALL = dict(dtype="float32", max_num_seqs=8, max_num_batched_tokens=128, num_gpu_blocks_override=128)
SAMPLED = SamplingParams(max_tokens=60, ignore_eos=True, logprobs=0, seed=1)


@pytest.fixture
def policy(reference):
    model = deepcopy(reference)
    for parameter in model.parameters():
        parameter.data *= 1.2
    return model


def errors(model, result):
    """How far each sampled token's log-probability is from the model's."""
    reply = result.outputs[0]
    table = reference_logprobs(model, [*PROMPT, *reply.token_ids])[len(PROMPT) - 1 :]
    found = [at[id].logprob for id, at in zip(reply.token_ids, reply.logprobs, strict=True)]
    return (table[range(len(found)), reply.token_ids] - torch.tensor(found)).abs()


def test_a_training_loop_sleeps_updates_and_generates(folder, policy, reference):
    llm = LLM(folder, enable_sleep_mode=True, **SMALL)
    llm.sleep(level=2)
    assert llm.is_sleeping()
    with pytest.raises(ValueError, match="asleep"):
        llm.generate(PROMPT)
    assert llm.wake_up() and not llm.is_sleeping()
    with pytest.raises(ValueError, match="weights are incomplete"):
        llm.generate(PROMPT)
    compiled = policy.named_parameters(prefix="module._orig_mod")  # as under DDP and torch.compile
    for source, model in ((compiled, policy), (Path(folder), reference)):
        llm.update_weights(source, weight_version=str(id(model)))
        assert llm.get_weight_version() == str(id(model))
        assert errors(model, llm.generate(PROMPT, SAMPLED, use_tqdm=False)[0]).max() < TOLERANCE
    for source, message in ((policy, "not a LlamaForCausalLM"), (policy.parameters(), "pairs of name and")):
        with pytest.raises(ValueError, match=message):
            llm.update_weights(source)

    def interrupted():
        yield next(policy.named_parameters())
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        llm.update_weights(interrupted())
    with pytest.raises(ValueError, match="weights are incomplete"):
        llm.generate(PROMPT)
    llm.collective_rpc("reload_weights")
    assert errors(reference, llm.generate(PROMPT, SAMPLED, use_tqdm=False)[0]).max() < TOLERANCE


@pytest.mark.slow
def test_an_async_reply_changes_version_only_if_a_pause_kept_it(folder, policy, reference):
    engine = AsyncLLM(folder, **SMALL)

    async def reply_during(change):
        stream = engine.generate(PROMPT, SamplingParams(max_tokens=400, ignore_eos=True, logprobs=0, seed=1))
        await anext(stream)
        await change()
        return [result async for result in stream][-1]

    async def update_while_kept():
        await engine.pause_generation(mode="keep")
        assert await engine.is_paused()
        await engine.update_weights(reference.named_parameters())
        await engine.resume_generation()

    async def main():
        whole = await reply_during(lambda: engine.update_weights(policy.named_parameters()))
        assert errors(reference, whole).max() < TOLERANCE
        kept = await reply_during(update_while_kept)
        is_old, is_new = (errors(model, kept) < TOLERANCE for model in (policy, reference))
        switch = int(is_old.cumprod(0).sum())
        assert switch > 0 and is_new[switch:].all()
        await engine.pause_generation()
        with pytest.raises(ValueError, match="paused"):
            await anext(engine.generate(PROMPT, SAMPLED))

    try:
        asyncio.run(main())
    finally:
        engine.shutdown()
    with pytest.raises(RuntimeError, match="has stopped"):
        asyncio.run(engine.is_paused())


@pytest.mark.nightly
def test_grpo_raises_the_reward_with_the_trainers_logprobs():
    pytest.importorskip("trl")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/grpo.py"))
    rewards, gaps = example["rewards"], example["gaps"]
    assert min(rewards[-3:]) > max(rewards[:2]) + 0.3
    assert len(gaps) == 10 and max(gaps) < 1e-3
