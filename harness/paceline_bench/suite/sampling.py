"""A test's `sampling`: the fields that it adds to each request's body."""

from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator, FiniteFloat, TypeAdapter, ValidationError

from paceline_bench.suite.overrides import VARIABLE

SAMPLING_FIELDS = (
    *("n", "temperature", "top_p", "top_k", "min_p", "seed", "logprobs"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)
_NUMBER: TypeAdapter[int | float] = TypeAdapter(int | FiniteFloat)


def _with_numbers(sampling: dict[str, Any]) -> dict[str, Any]:
    """Read the usual fields as numbers even if they are quoted, since the harness acts on their values."""
    return {
        key: _as_number(key, value) if key in SAMPLING_FIELDS and isinstance(value, str) else value
        for key, value in sampling.items()
    }


def _as_number(key: str, text: str) -> float:
    with suppress(ValidationError):
        return _NUMBER.validate_python(text)
    if unset := VARIABLE.search(text):
        raise ValueError(f"the environment variable {unset[1]} is not set")
    raise ValueError(f"{key} should be a number (found {text!r:.60})")


Sampling = Annotated[dict[str, Any], AfterValidator(_with_numbers)]
