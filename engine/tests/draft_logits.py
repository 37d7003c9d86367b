"""Compares the logits that an engine drafts from with a reference's, step by step."""

import torch

from paceline.messages import Request, Sampling
from paceline.worker.speculation.lm_head import DraftLMHead


@torch.inference_mode()
def worst_draft_error(engine, monkeypatch, prompt, length, reference):
    """`reference(tokens, count)` gives the logits of `count` drafts. The engine has one step in flight."""
    seen, compute, tokens, errors = [], DraftLMHead.__call__, list(prompt), []

    def recording(lm_head, hidden):
        logits = compute(lm_head, hidden)
        # A block is drafted in one pass, whose first row is that of the newest token.
        seen.extend(logits[len(logits) > 1 :].float().cpu().clone())
        return logits

    monkeypatch.setattr(DraftLMHead, "__call__", recording)
    engine.add(Request(0, list(prompt), length, Sampling(temperature=0.0)))
    while engine.busy:
        seen.clear()
        before, gained = engine.stats().draft_tokens, engine.step().tokens
        del seen[engine.stats().draft_tokens - before :]  # padding
        for ours, expected in zip(seen, reference(tokens, len(seen)) if seen else (), strict=False):
            errors.append(torch.where(ours == expected, 0, ours - expected).abs().max())
        tokens += gained
    assert len(errors) == engine.stats().draft_tokens > length / 2
    return max(errors)
