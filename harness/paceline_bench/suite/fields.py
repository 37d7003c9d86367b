"""The building blocks of the suite's schema."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_CELLS = 10_000
MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    @model_validator(mode="wrap")
    @classmethod
    def _numbers_are_plain(cls, given: Any, validate: Callable[[Any], Self]) -> Self:
        """Refuse `true` and "1.000" for a number, which pydantic would read as 1.

        Other text must still pass, since `${NAME}` and flags give their numbers as text.
        """
        model = validate(given)
        for key, value in given.items() if isinstance(given, dict) else ():
            for written, read in zip(as_list(value), as_list(vars(model).get(key)), strict=False):
                grouped = type(read) is int and isinstance(written, str) and re.search(r"\.000\s*$", written)
                if grouped or (isinstance(written, bool) and type(read) in (int, float)):
                    raise ValueError(f"{key} should be a number with no separators (found {written!r})")
        return model


def _spell_infinity(value: Any) -> Any:
    return "inf" if str(value).strip().lower() in ("inf", "infinity") else value


T = TypeVar("T")
Several = Annotated[list[T], Field(min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=MAX_REQUESTS)]
AdapterCount = Annotated[int, Field(ge=1, le=1000)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Positive = Annotated[float, Field(gt=0)]
Seconds = Annotated[float, Field(gt=0, le=1_000_000)]
Rate = Annotated[Positive | Literal["inf"], BeforeValidator(_spell_infinity)]
Environment = dict[str, str | int | float]


def as_list(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]
