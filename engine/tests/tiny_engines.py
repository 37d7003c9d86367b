"""Engines on tiny models, and how far their log-probabilities are from transformers'."""

import random

import torch
from tiny_models import reference_logprobs
from transformers import AutoModelForCausalLM

from paceline.config import EngineConfig
from paceline.engine import start_engine

TOLERANCE = 2e-4
CRAMPED = dict(max_num_batched_tokens=16, queue_depth=2)


class Rerun:
    """Stands in for CUDA graphs: a replay runs the same fixed-shape work again."""

    replays = 0
    replaying = False

    def capture(self, work):
        def replay():
            self.replays += 1
            self.replaying = True
            result = work()
            self.replaying = False
            return result

        return replay


def start(folder, **settings):
    defaults = dict(dtype="float32", block_size=16, max_num_seqs=8, max_num_batched_tokens=128)
    return start_engine(EngineConfig(model=folder, **defaults | dict(num_gpu_blocks_override=256) | settings))


@torch.inference_mode()
def zero_weights(engine):
    """Zero all that a whole update replaces."""
    for tensor in engine._executor.control._updater._plan.replaceable_tensors():
        tensor.zero_()


def prompts(*lengths):
    return [random.Random(length).choices(range(512), k=length) for length in lengths]


def worst_error(folder, prompts, replies):
    model, errors = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager"), []
    for prompt, reply in zip(prompts, replies, strict=True):
        expected = reference_logprobs(model, prompt + reply["tokens"])[len(prompt) - 1 : -1]
        actual = torch.tensor([entry.logprob for entry in reply["logprobs"]])
        errors.append((expected[range(len(actual)), reply["tokens"]] - actual).abs().max())
        errors.append((expected.max(1).values - actual).abs().max())  # and they were the greedy tokens
    return max(errors)
