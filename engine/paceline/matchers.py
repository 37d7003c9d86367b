"""Compiles grammars into llguidance matchers, which compute the token masks of structured output."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from paceline.messages import Grammar

# llguidance recurses once for each level of a grammar, and a stack overflow ends the whole process.
# This is address space: only the pages that a grammar reaches take memory.
STACK_BYTES = 256 * 2**20
_stack_size_lock = threading.Lock()
_vocabulary_lock = threading.Lock()

# Ten or more times llguidance's defaults, which fail on an object of 500 optional keys (four items each).
# A mask that passes one of these fails its request.
_PARSER_LIMITS = LLParserLimits(
    max_items_in_row=32_768,
    step_max_items=500_000,
    initial_lexer_fuel=10_000_000,
    step_lexer_fuel=2_000_000,
    verbose_errors=False,  # a verbose error quotes the grammar and the output
)
_LARGE_GRAMMAR_BYTES = 32 * 1024  # the matcher of a larger one can take hundreds of megabytes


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


def compile_matcher(grammar: Grammar) -> LLMatcher:
    """Return the grammar's matcher, which is cached and shared: advance only a `deep_copy` of it.

    Call this on one of `grammar_threads`. It releases the GIL.
    """
    is_large = len(grammar.source) > _LARGE_GRAMMAR_BYTES
    return (_cached_large if is_large else _cached_small)(grammar)


def compile_uncached(grammar: Grammar) -> LLMatcher:
    with _vocabulary_lock:  # indexing holds the GIL, so grammars that arrive together must not each do it
        vocabulary = _vocabulary(grammar.tokenizer_file, grammar.vocab_size, grammar.eos_ids)
    matcher = new_matcher(vocabulary, grammar.source)
    matcher.compute_bitmask()  # every request's copy then starts with the lexer's first states built
    return matcher


_cached_small = lru_cache(maxsize=128)(compile_uncached)
_cached_large = lru_cache(maxsize=8)(compile_uncached)


def new_matcher(vocabulary: LLTokenizer, source: str) -> LLMatcher:
    return LLMatcher(vocabulary, source, log_level=0, limits=_PARSER_LIMITS)


@lru_cache(maxsize=4)
def _vocabulary(tokenizer_file: str, vocab_size: int, eos_ids: tuple[int, ...]) -> LLTokenizer:
    try:
        return LLTokenizer(tokenizer_file, n_vocab=vocab_size, eos_token=list(eos_ids))
    except ValueError as error:
        raise ValueError(f"structured output does not support this model's tokenizer ({error})") from None
