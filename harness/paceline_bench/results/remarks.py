"""Problems and notes: what the harness has to say about a measurement, besides its figures.

Both are a `Remark`. A problem makes its row invalid, and a note does not. Programs read a remark's
`code` and `details`. Its `text` is for people, and may be reworded at any time.
"""

from collections.abc import Iterable
from typing import Any, Self

from pydantic import BaseModel

# The codes that another module acts on. Any other code is written only where its remark is made.
CLIENT_LIMITED = "client_limited"
MACHINE_BUSY = "machine_busy"
KERNEL_COMPILED = "kernel_compiled"
OWN_WEIGHTS = "own_weights"
ANOTHER_PRECISION = "another_precision"
NOT_SCORED = "not_scored"
EMPTY_REPLIES = "empty_replies"
FRESH_PROMPTS_CACHED = "fresh_prompts_were_cached"
LOAD_NOT_REACHED = "load_not_reached"
SYNTHETIC_ACCEPTANCE = "synthetic_acceptance"
UNCLASSIFIED = "unclassified"

_VERSION_1_OPENINGS = {
    "The load was limited by the client": CLIENT_LIMITED,
    "The machine was busy": MACHINE_BUSY,
    "The server compiled a kernel": KERNEL_COMPILED,
    "It loaded weights of its own": OWN_WEIGHTS,
    "The reference has not scored this": NOT_SCORED,
    "The prompts were meant to be new": FRESH_PROMPTS_CACHED,
}


class Remark(BaseModel):
    code: str
    """A few words in snake case. Reports show it, with spaces, as the short form of the remark."""
    text: str
    details: dict[str, Any] = {}

    @classmethod
    def of(cls, code: str, text: str, /, **details: Any) -> Self:
        """Make a remark. The details must be plain JSON values."""
        return cls(code=code, text=text, details=details)

    @classmethod
    def from_version_1(cls, sentence: str) -> Self:
        """Migrate a problem or note that release 0.1.0 stored as a bare sentence."""
        codes = (code for opening, code in _VERSION_1_OPENINGS.items() if sentence.startswith(opening))
        return cls(code=next(codes, UNCLASSIFIED), text=sentence)

    @property
    def as_sentence(self) -> str:
        """For a text that was written as a clause, such as the reason why two rows do not compare."""
        return f"{self.text[0].upper()}{self.text[1:]}."

    @property
    def short_text(self) -> str:
        if self.code == UNCLASSIFIED:
            return self.text.rstrip(".")
        return self.code.replace("_", " ").capitalize()


def has_code(remarks: Iterable[Remark], *codes: str) -> bool:
    return any(remark.code in codes for remark in remarks)


def distinct(remarks: Iterable[Remark]) -> list[Remark]:
    """Drop the remarks that repeat an earlier one's text."""
    by_text: dict[str, Remark] = {}
    for remark in remarks:
        by_text.setdefault(remark.text, remark)
    return list(by_text.values())
