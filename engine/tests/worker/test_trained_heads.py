"""Real acceptance. A head that is wired one layer off still gives the right output, only slowly."""

from copy import deepcopy
from functools import cache

import pytest
from msgspec.structs import replace
from tiny_adapters import write_adapter
from tiny_engines import start
from tiny_hybrids import STEPS, counted, counting_prompt
from tiny_models import greedy, run
from trained_heads import NUM_DRAFTS, save_head, train_dflash, train_eagle, train_model_with_mtp

from paceline.models.llama import Llama

pytestmark = pytest.mark.slow
METHODS = ["mtp", "eagle3", "dflash"]
PROMPTS = [counting_prompt(key, 5 + seed, seed) for key in STEPS for seed in range(3)]
LENGTH = 13


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_model_with_mtp(tmp_path_factory.mktemp("trained"))


@pytest.fixture(scope="module")
def start_with(trained, tmp_path_factory):
    folder, model = trained
    weights = cache(lambda method: {"eagle3": train_eagle, "dflash": train_dflash}[method](model))

    def start_engine(method, shift=0, **settings):
        drafts = dict(method=method, num_speculative_tokens=NUM_DRAFTS, adaptive=False)
        if method != "mtp":
            drafts["model"] = save_head(tmp_path_factory.mktemp(method), method, weights(method), shift)
        return start(folder, speculative_config=drafts, **dict(queue_depth=2) | settings)

    return start_engine


def acceptance(engine, prompts=PROMPTS, length=LENGTH, **changes):
    replies = run(engine, [replace(request, **changes) for request in greedy(prompts, length)])
    assert [reply["tokens"] for reply in replies] == [counted(prompt, length) for prompt in prompts]
    stats = engine.stats()
    return sum(stats.accepted_drafts) / stats.draft_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("method", METHODS)
def test_a_trained_head_is_accepted(start_with, method):
    """In 16 bits, so with a quantised LM head."""
    assert acceptance(start_with(method, dtype="bfloat16")) > 0.8


@pytest.mark.parametrize("method", ["eagle3", "dflash"])
@pytest.mark.parametrize("shift", [-1, 1])
def test_a_head_that_reads_the_neighbouring_layers_is_not(start_with, method, shift):
    assert acceptance(start_with(method, shift)) < 0.8


def test_an_mtp_head_that_reads_the_layer_before_the_last_is_not(start_with, monkeypatch):
    record = Llama.record_aux_hidden_states
    monkeypatch.setattr(
        Llama, "record_aux_hidden_states", lambda self, layers, out: record(self, [layers[0] - 1], out)
    )
    assert acceptance(start_with("mtp")) < 0.8


@pytest.mark.parametrize("method", METHODS)
def test_it_is_accepted_after_a_prefix_hit(start_with, method):
    engine, prompts = start_with(method, block_size=4), [counting_prompt(key, 10) for key in STEPS]
    run(engine, greedy(prompts, 1))
    assert acceptance(engine, prompts, 9) > 0.8 and engine.stats().prefix_hit_tokens == 8 * len(prompts)


def test_mtp_is_accepted_under_an_adapter(trained, start_with, tmp_path):
    write_adapter(tmp_path, deepcopy(trained[1]), 4, ["q_proj", "down_proj"], std=0.01)
    engine = start_with("mtp", enable_lora=True, lora_modules=[f"one={tmp_path}"])
    assert acceptance(engine, adapter=engine.info.adapters["one"][0]) > 0.8


@pytest.mark.nightly
@pytest.mark.parametrize("method", METHODS)
def test_it_is_accepted_under_tensor_parallelism(start_with, method):
    engine = start_with(method, tensor_parallel_size=2, distributed_backend="gloo", enforce_eager=True)
    assert acceptance(engine) > 0.8
    engine._executor.close()
