"""The building blocks of the suite's schema."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_REQUESTS = 1_000_000
MAX_TOKENS = 10_000_000


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)


def _spell_infinity(value: Any) -> Any:
    return "inf" if str(value).strip().lower() in ("inf", "infinity") else value


T = TypeVar("T")
Several = Annotated[list[T], Field(min_length=1)]
Name = Annotated[str, Field(min_length=1, max_length=200)]
Count = Annotated[int, Field(ge=1, le=MAX_REQUESTS)]
AdapterCount = Annotated[int, Field(ge=1, le=1000)]
Tokens = Annotated[int, Field(ge=1, le=MAX_TOKENS)]
Positive = Annotated[float, Field(gt=0)]
Rate = Annotated[Positive | Literal["inf"], BeforeValidator(_spell_infinity)]
Environment = dict[str, str | int | float]


def as_list(value: T | list[T]) -> list[T]:
    return value if isinstance(value, list) else [value]
