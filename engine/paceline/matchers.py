"""Compiles a grammar in whichever process needs it."""

from functools import lru_cache

import msgspec
from llguidance import LLMatcher, LLTokenizer

from paceline.messages import Grammar, Request

TOKENIZERS: dict[str, str] = {}  # the contents of another machine's files, by path


def with_matcher(request: Request) -> Request:
    """The request with its grammar compiled. This releases the GIL."""
    if not (request.logits_processors and request.logits_processors.grammar):
        return request
    logits_processors = msgspec.structs.replace(
        request.logits_processors, matcher=compile_matcher(request.logits_processors.grammar)
    )
    return msgspec.structs.replace(request, logits_processors=logits_processors)


@lru_cache(maxsize=128)
def compile_matcher(grammar: Grammar) -> LLMatcher:
    vocabulary = _vocabulary(grammar.tokenizer_file, grammar.vocab_size, grammar.eos_ids)
    matcher = LLMatcher(vocabulary, grammar.source, log_level=0)
    matcher.compute_bitmask()  # every row's copy then starts with the first states built
    return matcher


@lru_cache(maxsize=4)
def _vocabulary(tokenizer_file: str, vocab_size: int, eos_ids: tuple[int, ...]) -> LLTokenizer:
    return LLTokenizer(
        TOKENIZERS.get(tokenizer_file, tokenizer_file), n_vocab=vocab_size, eos_token=list(eos_ids)
    )
