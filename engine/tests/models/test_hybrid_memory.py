"""A Qwen3.5 that was trained to need its recurrent state must give its answers through every feature."""

import pytest
from fake_worker import pair_settings
from msgspec.structs import replace
from tiny_adapters import write_adapter
from tiny_checkpoints import case
from tiny_engines import start
from tiny_hybrids import STEPS, counted, counting_prompt, swap_restored_states, write_counter
from tiny_models import greedy, run
from transformers import AutoModelForCausalLM

from paceline.messages import LogitsProcessors

pytestmark = pytest.mark.slow

NGRAM = dict(method="ngram", num_speculative_tokens=3, adaptive=False)
GLOO = dict(distributed_backend="gloo", enforce_eager=True)
PROMPTS = [counting_prompt(key, 19 + 3 * index) for index, key in enumerate(STEPS)]
LENGTH = 18


@pytest.fixture(scope="module")
def counter(tmp_path_factory):
    return write_counter(tmp_path_factory.mktemp("counter"))


def wrong_answers(engine, adapter=""):
    """Ask two choices of each prompt, and then for more of each reply."""
    first = [prompt for prompt in PROMPTS for _ in range(2)]
    second = [[*prompt, *counted(prompt, LENGTH), 2] for prompt in reversed(PROMPTS)]
    wrong = 0
    for sent, length in (first, LENGTH), (second, 6):
        replies = run(engine, [replace(request, adapter=adapter) for request in greedy(sent, length)])
        wrong += sum(
            reply["tokens"] != counted(prompt, length) for prompt, reply in zip(sent, replies, strict=True)
        )
    return wrong


def state_blocks(counter):
    return start(counter)._scheduler.kv_cache.recurrent.group.span


@pytest.mark.parametrize(
    "settings",
    [
        case(dict(max_num_batched_tokens=23, queue_depth=2, dtype="bfloat16"), on_gpu=True, id="chunks"),
        case(dict(speculative_config=NGRAM, queue_depth=2, dtype="bfloat16"), on_gpu=True, id="ngram"),
        pytest.param(dict(quantization="int8"), id="int8"),
        pytest.param(dict(kv_cache_dtype="fp8"), id="fp8 cache"),
        pytest.param(dict(batch_invariant=True), id="invariant"),
        pytest.param(GLOO | dict(tensor_parallel_size=2), id="tensor", marks=pytest.mark.nightly),
        pytest.param(GLOO | dict(pipeline_parallel_size=2), id="pipeline", marks=pytest.mark.nightly),
    ],
)
def test_it_remembers(counter, settings):
    engine = start(counter, **settings)
    assert wrong_answers(engine) == 0
    assert engine.stats().prefix_hit_tokens == 4 * 16 + 4 * 32


def test_it_answers_wrongly_from_another_requests_snapshot(counter, monkeypatch):
    swap_restored_states(monkeypatch)
    assert wrong_answers(start(counter)) >= 4


def test_it_remembers_through_preemption_and_the_host(counter):
    blocks = 4 * state_blocks(counter) + 6
    engine = start(counter, num_gpu_blocks_override=blocks, kv_offloading_size=0.01, queue_depth=2)
    assert wrong_answers(engine) == 0
    assert engine.stats().preemptions and engine.stats().external_hit_tokens


def test_it_remembers_with_a_draft_model(counter, tiny_model):
    draft = tiny_model("qwen2", vocab_size=16)
    engine = start(counter, speculative_config=dict(model=draft, num_speculative_tokens=2, adaptive=False))
    assert wrong_answers(engine) == 0
    assert sum(engine.stats().accepted_drafts) < engine.stats().draft_tokens


def test_it_remembers_as_a_draft_model_after_its_drafts_are_rejected(counter):
    """The served model is barred from one digit. After that, the drafter must go on from the served token."""
    drafts = dict(model=counter, num_speculative_tokens=4, adaptive=False)
    engine, prompt = start(counter, speculative_config=drafts), [*PROMPTS[0], 0]
    (request,) = greedy([prompt], 40)
    (reply,) = run(engine, [replace(request, logits_processors=LogitsProcessors(logit_bias={4: -100}))])
    tokens, stats = reply["tokens"], engine.stats()
    position, accepted = 1, 0
    while position < len(tokens) - 1:
        wanted = counted(prompt + tokens[:position], min(4, len(tokens) - 1 - position))
        agreeing = next((at for at, each in enumerate(wanted) if each != tokens[position + at]), len(wanted))
        position, accepted = position + agreeing + 1, accepted + agreeing
    assert 10 < accepted == sum(stats.accepted_drafts) < stats.draft_tokens


def test_it_remembers_under_a_slight_adapter(counter, tmp_path):
    write_adapter(tmp_path, AutoModelForCausalLM.from_pretrained(counter), 4, ["in_proj_qkv"], std=0.01)
    engine = start(counter, enable_lora=True, lora_modules=[f"one={tmp_path}"])
    assert wrong_answers(engine, adapter=engine.info.adapters["one"][0]) == 0


def test_it_remembers_what_another_instance_prefilled(counter):
    producer, consumer = (
        start(counter, kv_transfer_config=each, kv_offloading_size=0.01) for each in pair_settings()
    )
    step = consumer.step
    consumer.step = lambda: (producer.step(), step())[1]
    assert wrong_answers(consumer) == 0
    assert consumer.stats().external_hit_tokens == 4 * 16
    producer.close()
    consumer.close()
