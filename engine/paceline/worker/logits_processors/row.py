"""The host's record of a row that has edits."""

import logging
from typing import Any

import numpy as np

from paceline.messages import LogitsProcessors
from paceline.step import Admission

log = logging.getLogger("paceline")


class EditedRow:
    def __init__(self, admission: Admission, logits_processors: LogitsProcessors) -> None:
        self.request = admission.request
        self.logits_processors = logits_processors
        self.bias_ids = np.fromiter(logits_processors.logit_bias, np.int64)
        self.bias_values = np.fromiter(logits_processors.logit_bias.values(), np.float32)
        self.matcher = logits_processors.matcher.deep_copy() if logits_processors.grammar else None
        self.allowed: np.ndarray | None = None  # `allowed_token_ids` as a mask, once it has been needed
        self._confirmed: tuple[int, Any] | None = None  # the output's length and the matcher, before drafts
        self.output: list[int] = []  # kept only while the row is followed
        self._always_followed = bool(
            logits_processors.grammar
            or logits_processors.bad_words
            or logits_processors.allowed_token_ids
            or logits_processors.processors
        )
        for token in admission.tokens[len(self.request.prompt) :].tolist():  # it was preempted
            self.append(token)

    @property
    def is_followed(self) -> bool:
        """Whether the host must know the row's last token before it samples the next."""
        return self._always_followed or len(self.output) < max(
            self.logits_processors.min_tokens, bool(self.logits_processors.banned_first)
        )

    def append(self, token: int) -> None:
        self.output.append(token)
        if self.matcher and not self.matcher.is_stopped() and not self.matcher.consume_token(token):
            cause = self.matcher.get_error().partition("\n")[0]  # the rest quotes the output
            log.warning("A grammar failed, so its output ends early: %.200s", cause)

    def try_draft(self, token: int) -> bool:
        """Append it until `forget_drafts`, unless the grammar forbids it."""
        if not self._confirmed:
            # Drafts go to a copy: after a rollback, llguidance can give the abandoned branch's mask.
            self._confirmed = len(self.output), self.matcher
            self.matcher = self.matcher and self.matcher.deep_copy()
        if self.matcher and not self.matcher.is_stopped() and not self.matcher.validate_tokens([token]):
            return False
        self.append(token)
        return True

    def forget_drafts(self) -> None:
        if self._confirmed:
            (length, self.matcher), self._confirmed = self._confirmed, None
            del self.output[length:]

    def banned_ids(self) -> list[int]:
        output = self.output
        banned = list(self.request.stop_token_ids) if len(output) < self.logits_processors.min_tokens else []
        if not output:
            banned += self.logits_processors.banned_first
        return banned + [
            last
            for *head, last in self.logits_processors.bad_words
            if not head or output[-len(head) :] == head
        ]


Entries = list[tuple[int, EditedRow]]  # with each row's place in the plan
