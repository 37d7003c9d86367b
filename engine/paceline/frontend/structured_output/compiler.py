"""Turns a constraint into the grammar that the engine enforces.

Each grammar is first compiled in a helper process, so the engine only sees those that compile within limits.
"""

from concurrent.futures import Future
from dataclasses import dataclass
from functools import lru_cache

from paceline.frontend.isolation import IsolatedPool, LimitError, ResourceLimits
from paceline.frontend.params import RequestError
from paceline.frontend.structured_output.builder import ControlTokens
from paceline.frontend.structured_output.constraints import Constraint
from paceline.frontend.structured_output.grammars import Grammars, lark, named, serialize
from paceline.matchers import compile_uncached
from paceline.messages import Grammar

COMPILE_LIMITS = ResourceLimits(cpu_seconds=10, memory_bytes=2**31)
_helpers = IsolatedPool(4)


@dataclass(frozen=True)
class Vocabulary:
    """The tokens that a grammar is matched against."""

    tokenizer_file: str
    size: int
    eos_ids: tuple[int, ...]
    added_tokens: frozenset[str]
    control_tokens: frozenset[tuple[str, int]]


_in_progress: dict[tuple[Constraint, Vocabulary], Future[Grammar]] = {}


@lru_cache(maxsize=128)
def compile_grammar(constraint: Constraint, vocabulary: Vocabulary) -> Grammar:
    """Return the grammar of `constraint`, or raise a RequestError that says why it has none."""
    if not vocabulary.eos_ids:
        raise RequestError("Structured output needs a model with an end-of-sequence token.")
    try:
        return _compile_once(constraint, vocabulary)
    except LimitError as error:
        raise RequestError(f"The schema or grammar cannot be compiled: {error}.") from None


def _compile_once(constraint: Constraint, vocabulary: Vocabulary) -> Grammar:
    """Requests that bring one grammar together all miss the cache, and wait here for the first's result."""
    own: Future[Grammar] = Future()
    first = _in_progress.setdefault((constraint, vocabulary), own)
    if first is own:
        try:
            own.set_result(_helpers.call(COMPILE_LIMITS, _compile, constraint, vocabulary))
        except BaseException as error:
            own.set_exception(error)
        finally:
            del _in_progress[constraint, vocabulary]
    try:
        return first.result()
    finally:
        del own, first  # an error's traceback holds this frame, and the cycle would keep the whole request


def _compile(constraint: Constraint, vocabulary: Vocabulary) -> Grammar:
    tokens = ControlTokens(vocabulary.control_tokens, vocabulary.eos_ids)
    grammars = _allow_spelling(constraint.grammars(tokens), vocabulary.added_tokens)
    grammar = Grammar(serialize(grammars), vocabulary.tokenizer_file, vocabulary.size, vocabulary.eos_ids)
    try:
        problem = compile_uncached(grammar).get_error()
    except ValueError as error:
        problem = str(error)
    if problem:
        cause = problem.removesuffix("\n<non-verbose/>").replace("NoExtensionBias", "no text can match it")
        if len(cause) > 500:  # it may quote a long pattern, and give the reason after it
            cause = f"{cause[:300]} ... {cause[-200:]}"
        raise RequestError(f"The schema or grammar cannot be used: {cause}")
    return grammar


def _allow_spelling(grammars: Grammars, added_tokens: frozenset[str]) -> Grammars:
    """Let text that equals an added token, such as `<think>`, be written in ordinary tokens.

    Where only one text can follow, llguidance forces the tokenizer's own tokens for it. It then refuses an
    added token among them, which it does not count as text.
    """
    source = serialize(grammars).replace("\\", "")
    if not any(token in source for token in added_tokens):
        return grammars
    return [lark('%llguidance {"no_forcing": true}\nstart: @spelled'), *named("spelled", grammars)]
