"""In float32, a real model's greedy tokens are transformers', however its steps are scheduled."""

import pytest
import torch
from tiny_models import SMOLLM, greedy, run
from transformers import AutoModelForCausalLM, AutoTokenizer

from paceline.config import EngineConfig
from paceline.engine import start_engine

pytestmark = pytest.mark.slow
TEXT = (
    "The harbour froze in the second week of January, and the ferry stayed tied to its posts. People who "
    "had never walked across the bay now did so every morning, pulling their shopping behind them on "
    "sledges. The baker counted 312 loaves on Monday, 340 on Tuesday and 365 on Wednesday, and wrote to her"
    " sister that she would need more flour. Her sister, who taught chemistry in the capital, replied with "
    "a long explanation of why salt water freezes later than fresh water, three recipes, and no flour at "
    "all. By March the ice had thinned"
)
LENGTHS = [1, 2, 3, 5, 8, 13, 15, 16, 17, 24, 31, 32, 33, 47, 60, 77]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def prompts():
    tokens = AutoTokenizer.from_pretrained(SMOLLM).encode(TEXT)
    return [tokens[2 * index : 2 * index + length] for index, length in enumerate(LENGTHS)]


@pytest.fixture(scope="module")
def expected(prompts):
    model = AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
    padded = torch.tensor([[-1] * (max(LENGTHS) - len(prompt)) + prompt for prompt in prompts])
    model.generation_config.eos_token_id = None
    out = model.generate(
        padded.clamp(min=0), attention_mask=padded >= 0, max_new_tokens=NEW_TOKENS, do_sample=False
    )
    return out[:, -NEW_TOKENS:].tolist()


def start(**settings):
    return start_engine(
        EngineConfig(model=SMOLLM, dtype="float32", block_size=16, max_model_len=96, **settings)
    )


def tokens_of(replies):
    return [reply["tokens"] for reply in replies]


def test_alone_then_batched_then_on_a_prefix_hit(prompts, expected):
    loop, requests = start(), greedy(prompts, NEW_TOKENS)
    assert tokens_of(run(loop, [request])[0] for request in requests) == expected
    loop.reset_prefix_cache()
    for hits in ([0] * 16, [(length - 1) // 16 * 16 for length in LENGTHS]):
        replies = run(loop, requests)
        assert tokens_of(replies) == expected
        assert [reply["started"].cached_tokens for reply in replies] == hits


@pytest.mark.parametrize(
    "settings",
    [dict(max_num_batched_tokens=16), dict(queue_depth=2), dict(num_gpu_blocks_override=10)],
    ids=str,
)
def test_chunked_overlapped_and_preempted(prompts, expected, settings):
    loop = start(**settings)
    assert tokens_of(run(loop, greedy(prompts, NEW_TOKENS))) == expected
    assert (loop.stats().preemptions > 0) == ("num_gpu_blocks_override" in settings)
