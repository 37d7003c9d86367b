"""Prompts of random words."""

from typing import NamedTuple, cast

import numpy as np

from paceline_bench.errors import BadInput
from paceline_bench.workloads.factory import RequestFactory, check_total_tokens
from paceline_bench.workloads.request import Request
from paceline_bench.workloads.sessions import continue_session


class Lengths(NamedTuple):
    suffixes: list[int]
    """The words of each prompt, without its prefix and the tokenizer's special tokens."""
    outputs: list[int]
    prefix: int


def _sample_lengths(factory: RequestFactory, count: int) -> Lengths:
    workload, special = factory.workload, factory.vocabulary.num_special_tokens
    if isinstance(workload.input_len, int) and workload.input_len <= special:
        raise BadInput(f"input_len must exceed {special}, the number of tokens that this tokenizer adds")
    suffixes = [max(1, length - special) for length in factory.sample_lengths(workload.input_len, count)]
    prefix = cast(int, workload.prefix_len)
    check_total_tokens(sum(suffixes) + count * prefix)
    return Lengths(suffixes, factory.sample_lengths(workload.output_len, count), prefix)


def random_prompts(factory: RequestFactory) -> list[Request]:
    """Build prompts that each begin with one of the prefixes, used equally often and in random order."""
    count = cast(int, factory.count)
    lengths = _sample_lengths(factory, count)
    num_prefixes = min(count, factory.workload.num_prefixes or 1)
    prefixes = [factory.random_words(lengths.prefix) for _ in range(num_prefixes)]
    choices = factory.shape_rng.permutation(count) % num_prefixes
    return [
        factory.request(output_len, prefixes[choice], factory.random_suffix(suffix_len))
        for choice, suffix_len, output_len in zip(choices, lengths.suffixes, lengths.outputs, strict=True)
    ]


def multi_turn(factory: RequestFactory) -> list[Request]:
    """Build one request for each turn. Earlier replies are scripted, so all engines get the same prompts."""
    workload, decode = factory.workload, factory.vocabulary.decode
    turns = cast(int, workload.turns)
    lengths = _sample_lengths(factory, cast(int, factory.count) * turns)
    check_total_tokens((sum(lengths.suffixes) + sum(lengths.outputs)) * turns // 2)
    system = factory.random_words(lengths.prefix)
    requests: list[Request] = []
    for index, (question_len, output_len) in enumerate(zip(lengths.suffixes, lengths.outputs, strict=True)):
        if index % turns == 0:
            history: list[np.ndarray] = [system]
            messages = [{"role": "system", "content": decode(system)}] if lengths.prefix else []
        question, answer = factory.random_suffix(question_len), factory.random_words(output_len)
        request = factory.request(output_len, *history, question)
        request.messages = [*messages, {"role": "user", "content": decode(question)}]
        request.session_name = f"conversation {index // turns + 1}"
        continue_session(request, index % turns, workload.think_s or 0)
        history += [question, answer]
        messages = [*request.messages, {"role": "assistant", "content": decode(answer)}]
        requests.append(request)
    return requests
