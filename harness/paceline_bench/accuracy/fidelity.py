"""The fidelity test's second half: measures a server's error against the reference, and gives a verdict."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from paceline_bench.accuracy.reference import ReferenceLogprobs, TokenSequence
from paceline_bench.accuracy.stored import Generation, Generations
from paceline_bench.results.records import PassInfo, Sample
from paceline_bench.results.remarks import Remark

ERROR_FLOOR = 2e-4  # The lowest limit. float32 itself varies by about 1e-5 with the order of its sums.
MAX_TIMED_PROMPT = 4096
MAX_TIMED_OUTPUT = 256
MAX_WRONG_SHARE = 0.05
GROUPS = {"alone": "one at a time", "batched": "in a batch", "text": "reading a text"}
Reference = dict[TokenSequence, ReferenceLogprobs]


@dataclass
class FidelityCheck:
    """Judges one engine: `sequences` lists what the reference must score, and `judge` fills in `info`."""

    info: PassInfo
    stored: Generations
    tokenizer: Tokenizer
    dtype: str
    """The server's."""
    timed: list[Sample]
    """The engine's replies in the timed tests."""

    def __post_init__(self) -> None:
        usable = ((reply, sample) for sample in self.timed if (reply := self._timed_sequence(sample)))
        self._timed_replies = dict(islice(usable, self.stored.timed_samples))

    def sequences(self) -> Iterator[TokenSequence]:
        yield from self._timed_replies
        for generation in self.stored.generations:
            yield _sequence(generation)
            if self.stored.limits is None:
                yield _sequence(generation, self.dtype)

    def judge(self, reference: Reference) -> None:
        measured = self.info.measured
        limits = {group: self._judge_group(group, reference) for group in GROUPS if self._in_group(group)}
        generated = self._in_group("alone") + self._in_group("batched")
        errors = _errors(generated, reference)
        measured |= {
            "held_to": "stated limits" if self.stored.limits else self.dtype,
            "fidelity_tokens": len(errors),
            "mean_error": float(errors.mean()),
            "max_error": float(errors.max()),
            "error_limit": self._error_limit(generated, reference),
            "top1_agreement": _share_true(
                np.equal(g.tokens, reference[_sequence(g)].top_ids) for g in generated
            ),
        }
        if self._in_group("text"):
            self._measure_text(reference)
        self.info.cell.headline = ["mean_error", "top1_agreement", "perplexity"]
        self._judge_stated_limits()
        self._judge_timed(reference, tolerance=max(0.05, 10 * limits["batched"]))

    def _in_group(self, group: str) -> list[Generation]:
        return [generation for generation in self.stored.generations if generation.group == group]

    def _error_limit(self, generations: list[Generation], reference: Reference) -> float:
        """Return the suite's limit, or else twice the error of transformers in the server's dtype."""
        if self.stored.limits:
            return self.stored.limits.mean_error
        in_server_dtype = [
            g.model_copy(update={"logprobs": reference[_sequence(g, self.dtype)].logprobs})
            for g in generations
        ]
        return max(2 * float(_errors(in_server_dtype, reference).mean()), ERROR_FLOOR)

    def _judge_group(self, group: str, reference: Reference) -> float:
        """Judge one group and return its limit. Pooled, a fault at batch size 1 would be averaged away."""
        generations = self._in_group(group)
        error = float(_errors(generations, reference).mean())
        limit = self._error_limit(generations, reference)
        self.info.measured |= {f"{group}_mean_error": error, f"{group}_error_limit": limit}
        if not error <= limit:
            basis = "the stated limit" if self.stored.limits else f"the limit for {self.dtype}"
            text = f"The mean log-probability error {GROUPS[group]} is {error:.3g}; {basis} is {limit:.3g}."
            self.info.problems.append(Remark.of("logprob_error_too_high", text, group=group))
        return limit

    def _measure_text(self, reference: Reference) -> None:
        text = self._in_group("text")
        exact = [reference[_sequence(generation)] for generation in text]
        perplexity, exact_perplexity = (
            math.exp(min(700, -np.concatenate([part.logprobs for part in parts]).mean()))
            for parts in (text, exact)
        )
        # Servers name the likeliest token by its text, some without a leading space.
        agreed = (
            [
                top_text.strip() == self.tokenizer.decode([top_id], skip_special_tokens=False).strip()
                for top_text, top_id in zip(window.top_texts, scored.top_ids, strict=True)
            ]
            for window, scored in zip(text, exact, strict=True)
        )
        self.info.measured |= {
            "perplexity": perplexity,
            "reference_perplexity": exact_perplexity,
            "perplexity_ratio": perplexity / exact_perplexity,
            "text_top1_agreement": _share_true(agreed),
        }

    def _judge_stated_limits(self) -> None:
        limits, measured, problems = self.stored.limits, self.info.measured, self.info.problems
        if limits and limits.top1_agreement:
            agreement = min(measured["top1_agreement"], measured.get("text_top1_agreement", 1))
            if agreement < limits.top1_agreement:
                text = f"Top-1 agreement is {agreement:.1%}, below {limits.top1_agreement:.1%}."
                problems.append(Remark.of("top1_agreement_too_low", text))
        if limits and limits.perplexity_ratio:
            if (ratio := measured.get("perplexity_ratio")) is None:
                text = "A limit on perplexity is stated, but no perplexity was measured."
                problems.append(Remark.of("no_perplexity", text))
            elif ratio > limits.perplexity_ratio:
                text = f"Perplexity is {ratio:.3f} times float32's, above {limits.perplexity_ratio:g}."
                problems.append(Remark.of("perplexity_too_high", text))

    def _timed_sequence(self, sample: Sample) -> TokenSequence | None:
        """Return a timed reply as tokens to score, or None if it cannot be checked."""
        context = sample.prompt_token_ids or (sample.prompt and self.tokenizer.encode(sample.prompt).ids)
        # The bytes behind a replacement character are lost, and with them the tokens after it.
        text = sample.output_text.partition("\ufffd")[0]
        tokens = sample.output_token_ids or self.tokenizer.encode(text, add_special_tokens=False).ids
        if not (sample.greedy and context and tokens) or len(context) > MAX_TIMED_PROMPT:
            return None
        return TokenSequence(tuple(context), tuple(tokens[:MAX_TIMED_OUTPUT]))

    def _judge_timed(self, reference: Reference, tolerance: float) -> None:
        """Check that the tokens of timed replies were greedy choices: they carry no log-probabilities."""
        gaps = np.array([gap for reply in self._timed_replies for gap in self._gaps(reply, reference[reply])])
        if not len(gaps):
            if self.timed and self.stored.timed_samples:
                text = "No timed reply could be checked, since none was a greedy completion."
                self.info.notes.append(Remark.of("timed_replies_not_checked", text))
            return
        wrong = int((gaps > tolerance).sum())
        self.info.measured |= {
            "timed_tokens": len(gaps),
            "timed_top1_agreement": float((gaps == 0).mean()),
        }
        if wrong > max(MAX_WRONG_SHARE * len(gaps), len(self._timed_replies)):
            text = f"{wrong} of {len(gaps)} tokens sampled from the timed tests are not the model's choice."
            self.info.problems.append(Remark.of("wrong_tokens_when_timed", text, count=wrong))

    def _gaps(self, reply: TokenSequence, scored: ReferenceLogprobs) -> Iterator[float]:
        """Yield, for each token of a reply, how far its log-probability lies below the top token's.

        If the server sent only text, stop at the first place where the text could stand for other tokens.
        """
        for index, (token, top) in enumerate(zip(reply.tokens, scored.top_ids, strict=True)):
            if token != top:
                best = self.tokenizer.decode([top], skip_special_tokens=True)
                rest = self.tokenizer.decode(list(reply.tokens[index : index + 16]))
                if self._timed_replies[reply].output_token_ids:
                    if not best:
                        continue  # The top token is EOS, which some servers ban to force a length.
                elif rest.startswith(best) or ("\ufffd" in best and not rest[:2].isascii()):
                    return  # The server may have sent `top`: the text would read the same.
            yield scored.top_logprobs[index] - scored.logprobs[index]


def _sequence(generation: Generation, dtype: str = "float32") -> TokenSequence:
    return TokenSequence(tuple(generation.context), tuple(generation.tokens), dtype)


def _errors(generations: list[Generation], reference: Reference) -> np.ndarray:
    """Return each token's absolute log-probability error against float32."""
    return np.abs(
        np.concatenate([np.subtract(g.logprobs, reference[_sequence(g)].logprobs) for g in generations])
    )


def _share_true(flags: Iterator[Any]) -> float:
    return float(np.concatenate(list(flags)).mean())
