"""The fidelity test's first half: has the server generate and score tokens, with log-probabilities."""

import random
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer

from paceline_bench.accuracy.completions import (
    Unsupported,
    complete,
    in_parallel,
    prompt_logprobs,
    require_finite,
    require_prompt_logprobs,
)
from paceline_bench.accuracy.stored import Generation
from paceline_bench.checkpoints.locate import load_vocabulary
from paceline_bench.engines.server import Server
from paceline_bench.errors import REFUSALS, BadInput, ServerError
from paceline_bench.results.remarks import Remark
from paceline_bench.suite.accuracy import FidelityTest
from paceline_bench.userfiles import read_objects, read_text

PASSAGE = Path(__file__).parent / "tasks" / "passage.txt"
MAX_WINDOW_TOKENS = 512
MAX_TEXT_CHARS = 500_000
NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
"""A model's generation config may ask for others."""


def generate_all(test: FidelityTest, server: Server, notes: list[Remark]) -> list[Generation]:
    """Generate one request at a time, then many at once, and then score the text. May add to `notes`."""
    if not server.capabilities.token_ids:
        raise Unsupported("the server takes no token ids, which the fidelity test needs")
    tokenizer = load_vocabulary(server.model).tokenizer
    text = [] if test.prompts == "random" else _text_ids(test, tokenizer)
    prompts = _prompts(test, text, tokenizer.get_vocab_size())

    def generate(group: Literal["alone", "batched"], prompt: list[int]) -> Generation:
        tokens, logprobs = _generate(test, server, prompt)
        return Generation(group=group, context=prompt, tokens=tokens, logprobs=logprobs)

    generations = [generate("alone", prompt) for prompt in prompts[: test.alone]]
    generations += in_parallel(lambda p: generate("batched", p), prompts[test.alone :], test.concurrency)
    if text := text[: test.perplexity_tokens]:
        try:
            generations += _score_text(test, server, text)
        except Unsupported as reason:
            notes.append(Remark.of("no_perplexity", f"No perplexity: {reason}."))
    return generations


def _text_ids(test: FidelityTest, tokenizer: Tokenizer) -> list[int]:
    path = test.text_file or PASSAGE
    if path.suffix.lower() == ".jsonl":
        text = "\n\n".join("\n".join(map(str, entry.values())) for _, entry in read_objects(path))
    else:
        text = read_text(path)
    ids = tokenizer.encode(text[:MAX_TEXT_CHARS], add_special_tokens=False).ids
    if len(ids) < test.max_input_len:
        raise BadInput(f"{path} has {len(ids)} tokens, fewer than max_input_len {test.max_input_len}")
    return ids


def _prompts(test: FidelityTest, text: list[int], vocab_size: int) -> list[list[int]]:
    """Return the prompts to send alone, and then those to send at once: slices of the text, or random ids.

    Each group starts with the longest prompt, so that even a group of one spans several cache blocks.
    """
    rng, spread = random.Random(test.seed), test.max_input_len - test.min_input_len
    lengths = [
        test.max_input_len - spread * index // max(count - 1, 1)
        for count in (test.alone, test.concurrency)
        for index in range(count)
    ]
    if not text:
        return [rng.choices(range(vocab_size), k=length) for length in lengths]
    starts = [rng.randint(0, len(text) - length) for length in lengths]
    return [text[start : start + length] for start, length in zip(starts, lengths, strict=True)]


def _generate(test: FidelityTest, server: Server, prompt: list[int]) -> tuple[list[int], list[float]]:
    """Generate greedily, and return the token ids with their log-probabilities."""
    body: dict[str, Any] = {"prompt": prompt, "max_tokens": test.output_len, "temperature": 0, "logprobs": 1}
    if server.capabilities.ignore_eos:
        body["ignore_eos"] = True
    if server.capabilities.returns_token_ids:
        body |= {"return_token_ids": True} | NO_PENALTIES
    try:
        choice = complete(server, body, test.timeout_s)[0]
    except ServerError as error:
        if error.status in REFUSALS and "logprobs" in str(error):
            raise Unsupported(f"the server returns no log-probabilities ({error})") from None
        raise
    match choice:
        case {"token_ids": [_, *_] as tokens, "logprobs": {"token_logprobs": list(logprobs)}}:
            pass
        case {"logprobs": {"content": [{"id": _}, *_] as entries}}:  # llama.cpp's form
            tokens, logprobs = [e["id"] for e in entries], [e["logprob"] for e in entries]
        case _:
            raise Unsupported("the server does not return token ids with their log-probabilities")
    require_finite(logprobs)
    if len(tokens) != len(logprobs) or (server.capabilities.ignore_eos and len(tokens) != test.output_len):
        raise ServerError(
            f"{len(tokens)} tokens of {test.output_len} came back, with {len(logprobs)} log-probabilities"
        )
    return tokens, logprobs


def _score_text(test: FidelityTest, server: Server, text: list[int]) -> list[Generation]:
    """Score the text in windows that are no longer than the test's other requests."""
    require_prompt_logprobs(server, text[0], test.timeout_s)
    generations = []
    window = min(MAX_WINDOW_TOKENS, test.max_input_len + test.output_len - 2)
    for start in range(0, len(text) - 1, window):
        context, tokens = text[start : start + 1], text[start + 1 : start + 1 + window]
        logprobs, top_texts, _ = prompt_logprobs(server, context, tokens, test.timeout_s)
        generations.append(
            Generation(group="text", context=context, tokens=tokens, logprobs=logprobs, top_texts=top_texts)
        )
    return generations
