"""With batch_invariant, a request gets the same bits in any company. With a GPU, this runs on it."""

import random
from functools import partial
from itertools import count

import pytest
import torch
from tiny_models import run

from paceline.config import EngineConfig
from paceline.engine import start_engine
from paceline.messages import Request, Sampling

PROMPT = random.Random(0).choices(range(512), k=75)
SAMPLING = Sampling(temperature=0.8, top_p=0.95, seed=7, logprobs=3)
ids = count()


def mix(seed):
    """The probe among others. Some share a part of its prompt, and most mixes start on a cold cache."""
    rng, salt = random.Random(seed), str(seed // 2)
    requests = []
    for _ in range(rng.randint(1, 11)):
        prompt = PROMPT[: rng.choice([0, 0, 20, 50])] + rng.choices(range(512), k=rng.randint(1, 90))
        sampling = Sampling(temperature=rng.choice([0.0, 1.0]), logprobs=rng.choice([None, 0, 5]))
        requests.append(Request(next(ids), prompt, rng.randint(1, 24), sampling, cache_salt=salt))
    place = rng.randint(0, len(requests))
    requests.insert(place, Request(next(ids), PROMPT, 24, SAMPLING, cache_salt=salt))
    return requests, place


def watch_probe(loop, events):
    """Note what the scheduler does to the probe itself."""
    forward, seen = loop._executor.forward, set()

    def watched(step):
        for new in step.new_requests:
            if new.request.prompt is PROMPT:
                advance = step.query_lens[step.slots == new.slot][0]
                happened = {
                    "preempted": new.request.id in seen,
                    "prefix hit": new.num_computed_tokens > 0,
                    "chunked": new.num_computed_tokens + advance < len(new.tokens),
                }
                events.update(name for name, did in happened.items() if did)
                seen.add(new.request.id)
        return forward(step)

    loop._executor.forward = watched


# A GPU's tiles depend on the shape, so there it also runs layers of Llama 8B's size.
LARGE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
SECOND = (
    {"load_format": "dummy", "hf_overrides": LARGE} if torch.cuda.is_available() else {"quantization": "int8"}
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "variant", "few_blocks"),
    [
        ("qwen2-window", {}, 48),
        pytest.param("qwen2-window", SECOND, 48, marks=pytest.mark.gpu),
        pytest.param("qwen3-moe", {"quantization": "int4"}, 24, marks=pytest.mark.slow),
    ],
    ids=["tiny", "large or int8", "4-bit experts"],
)
def test_one_result_among_100_mixes(tiny_model, family, variant, few_blocks, request):
    model = tiny_model(family, **{"moe_intermediate_size": 96} if "moe" in family else {})

    def start(**settings):
        fixed = {"batch_invariant": True, "block_size": 16, "max_num_seqs": 12} | variant
        return start_engine(EngineConfig(model=model, **fixed, **settings))

    roomy = start(num_gpu_blocks_override=1024, max_num_batched_tokens=512)
    cramped = start(num_gpu_blocks_override=few_blocks, max_num_batched_tokens=40, queue_depth=2)
    (alone,) = run(roomy, [Request(next(ids), PROMPT, 24, SAMPLING)])
    assert len(alone["logprobs"]) == 24 and len(set(alone["tokens"])) > 12

    events = set()
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for loop, seeds in ((roomy, range(50)), (cramped, range(50, 100))):
        watch_probe(loop, events)
        for seed in seeds:
            torch.set_num_threads(3 if seed % 25 == 0 else 1)  # nor may the thread count matter
            requests, place = mix(seed)
            reply = run(loop, requests)[place]
            assert (reply["tokens"], reply["logprobs"]) == (alone["tokens"], alone["logprobs"]), f"mix {seed}"
    assert events == {"chunked", "prefix hit", "preempted"}
