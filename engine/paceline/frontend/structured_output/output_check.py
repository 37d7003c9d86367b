"""Checks a finished output against its constraint, so that one that ends with "stop" always fits.

A grammar can be looser than its schema (it reads oneOf as anyOf, and rounds large bounds), and a stop string
can end an output early. A schema can also be slow to evaluate, so the check runs in a helper process.
"""

from concurrent.futures import Future

from paceline.frontend.isolation import IsolatedPool, ResourceLimits
from paceline.frontend.structured_output.constraints import Constraint

CHECK_LIMITS = ResourceLimits(cpu_seconds=5, memory_bytes=2**30)
# Apart from the compiler's, so that no finished output waits for a slow grammar.
_helpers = IsolatedPool(4, preload=["paceline.frontend.structured_output.validator"])


def start_output_check(constraint: Constraint, text: str) -> Future[str | None]:
    return _helpers.submit(CHECK_LIMITS, constraint.find_violation, text)


def output_error(check: Future[str | None], *, was_cut: bool) -> str | None:
    """Wait for a check, and return the request's error message, or None if the output fits."""
    if failure := check.exception():
        return f"The output cannot be checked against its constraint: {failure!s:.300}."
    if not (violation := check.result()):
        return None
    output = "A stop string or stop token ended the output where it" if was_cut else "The output"
    return f"{output} does not fit its constraint: {violation}."
