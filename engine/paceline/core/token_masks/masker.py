"""One request's rules on which token may come next, as a bitmask over the vocabulary."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from llguidance import LLMatcher

from paceline.messages import LogitsProcessors, Request


class MaskError(Exception):
    """The output cannot go on under its rules. The message is for the request's sender."""


def needs_mask(rules: LogitsProcessors, num_output_tokens: int) -> bool:
    """Return whether the token after so many needs a mask. Once that is false, it stays false."""
    if rules.grammar or rules.bad_words or rules.allowed_token_ids or rules.no_repeat_ngram_size:
        return True
    return bool(rules.forced_last) or num_output_tokens < max(rules.min_tokens, bool(rules.banned_first))


def ngram_repeaters(tokens: list[int], size: int) -> list[int]:
    """Return the next tokens that would repeat a run of `size` tokens."""
    head = tokens[len(tokens) - size + 1 :]
    return [tokens[last] for last in range(size - 1, len(tokens)) if tokens[last - size + 1 : last] == head]


def mask_bytes(vocab_size: int) -> int:
    return -(-vocab_size // 32) * 4  # whole 32-bit words


class TokenMasker:
    """Follows a request's output. Only one thread at a time may use it."""

    def __init__(self, request: Request, rules: LogitsProcessors, vocab_size: int) -> None:
        self.rules = rules
        self.output: list[int] = []
        self.matcher: LLMatcher | None = None  # the request's own copy, once its grammar is compiled
        self._next_mask: np.ndarray | None = None  # for the token after `output`, once it is computed
        self._stop_token_ids, self._vocab_size = request.stop_token_ids, vocab_size
        self._prompt, self._max_tokens = request.prompt, request.max_tokens

    @property
    def is_batchable(self) -> bool:
        """Whether every mask after the first is what llguidance gives, less any stop tokens."""
        rules = self.rules
        if rules.bad_words or rules.allowed_token_ids or rules.no_repeat_ngram_size:
            return False
        return rules.grammar is not None and rules.grammar.vocab_size == self._vocab_size

    def append(self, tokens: Sequence[int]) -> None:
        if tokens:
            self.output += tokens
            _consume(self.matcher, tokens)
            self._next_mask = None

    def set_grammar_mask(self, mask: np.ndarray) -> None:
        """Take the next mask from a caller that computed it with `matcher`, under `is_batchable`."""
        _check_grammar(self.matcher, self.output)
        is_too_early = len(self.output) < self.rules.min_tokens
        self._next_mask = self._without_banned(mask, self.output) if is_too_early else mask

    def masks(self, drafts: Sequence[int] = ()) -> list[np.ndarray] | None:
        """Return the mask for the next token, and one for after each draft.

        The list ends at a draft that its mask forbids, since that draft will be rejected. The result is None
        if the rules would fail after a draft: that is no error yet, so the caller retries without drafts.
        """
        if self._next_mask is None:
            self._next_mask = self._mask(self.matcher, self.output)
        masks = [self._next_mask]
        if drafts:
            # Drafts go to a copy: after a rollback, llguidance can give the abandoned branch's mask.
            matcher, output = self.matcher and self.matcher.deep_copy(), list(self.output)
            for draft in drafts:
                if draft in self._stop_token_ids or not masks[-1][draft // 8] >> draft % 8 & 1:
                    break
                output.append(draft)
                _consume(matcher, [draft])
                try:
                    masks.append(self._mask(matcher, output))
                except MaskError:
                    return None
        return masks

    def _mask(self, matcher: LLMatcher | None, output: list[int]) -> np.ndarray:
        if self.rules.forced_last and len(output) + 1 == self._max_tokens:
            return self._only(self.rules.forced_last)
        if matcher:
            grammar_mask = np.frombuffer(matcher.compute_bitmask(), np.uint8, mask_bytes(self._vocab_size))
            _check_grammar(matcher, output)
            if output and self.is_batchable and len(output) >= self.rules.min_tokens:
                return grammar_mask
        mask = self._allowed & grammar_mask if matcher else self._allowed.copy()
        return self._without_banned(mask, output)

    def _without_banned(self, mask: np.ndarray, output: list[int]) -> np.ndarray:
        """Clear the bits of the banned tokens, in place."""
        for token in self._banned(output):
            mask[token // 8] &= 0xFF ^ 1 << token % 8
        if not mask.any():
            rules = " and ".join(self._rules_in_force(output))
            raise MaskError(f"After {len(output)} tokens, no token satisfies {rules}.")
        return mask

    @cached_property
    def _allowed(self) -> np.ndarray:
        return self._only(self.rules.allowed_token_ids or slice(self._vocab_size))

    def _only(self, token_ids: list[int] | slice) -> np.ndarray:
        allowed = np.zeros(8 * mask_bytes(self._vocab_size), bool)
        allowed[token_ids] = True
        return np.packbits(allowed, bitorder="little")

    def _banned(self, output: list[int]) -> Iterable[int]:
        if len(output) < self.rules.min_tokens:
            yield from self._stop_token_ids
        if not output:
            yield from self.rules.banned_first
        for *head, last in self.rules.bad_words:
            if not head or output[-len(head) :] == head:
                yield last
        if size := self.rules.no_repeat_ngram_size:
            yield from ngram_repeaters(self._prompt + output, size)

    def _rules_in_force(self, output: list[int]) -> list[str]:
        in_force = {
            "the structured output": self.rules.grammar,
            "allowed_token_ids": self.rules.allowed_token_ids,
            "bad_words": self.rules.bad_words,
            "no_repeat_ngram_size": self.rules.no_repeat_ngram_size,
            "min_tokens": len(output) < self.rules.min_tokens,
        }
        return [name for name, applies in in_force.items() if applies]


def _consume(matcher: LLMatcher | None, tokens: Sequence[int]) -> None:
    """Advance a grammar. If it fails, `_check_grammar` says so."""
    for token in tokens:
        if matcher and not matcher.is_stopped():  # under `ignore_eos`, tokens follow a finished grammar
            matcher.consume_token(token)


def _check_grammar(matcher: LLMatcher | None, output: list[int]) -> None:
    if matcher and matcher.is_error():
        cause = matcher.get_error().partition("\n")[0]
        raise MaskError(f"The grammar failed after {len(output)} tokens: {cause:.200}")
