"""Compiles a grammar in whichever process needs it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import msgspec
from llguidance import LLMatcher, LLTokenizer

from paceline.messages import Grammar, Request

TOKENIZERS: dict[str, str] = {}  # the contents of another machine's files, by path

# llguidance recurses once for each level of a grammar, and a stack overflow ends the whole process.
# This is address space: only the pages that a grammar reaches take memory.
STACK_BYTES = 256 * 2**20
_stack_size_lock = threading.Lock()


def grammar_threads(count: int, name: str) -> ThreadPoolExecutor:
    """Return a pool of `count` threads whose stacks are deep enough for any admitted grammar."""
    pool = ThreadPoolExecutor(count, name)
    # The stack size is a setting of the whole process, so every thread starts now, while it is raised.
    all_started = threading.Barrier(count + 1)
    with _stack_size_lock:
        usual_size = threading.stack_size(STACK_BYTES)
        try:
            for _ in range(count):
                pool.submit(all_started.wait)
            all_started.wait()
        except BaseException:
            all_started.abort()
            raise
        finally:
            threading.stack_size(usual_size)
    return pool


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
