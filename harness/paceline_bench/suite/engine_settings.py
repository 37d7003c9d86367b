"""The settings of an engine that a test may override."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, TypeAdapter, ValidationError

from paceline_bench.errors import repeated
from paceline_bench.suite.fields import Environment, Name, Strict, as_list

_OPTIONAL_BOOL: TypeAdapter[bool | None] = TypeAdapter(bool | None)


def check_args(args: dict[str, Any]) -> dict[str, Any]:
    names = [key if re.match(r"-\w", key) else key.lstrip("-").replace("-", "_") for key in args]
    if twice := repeated(names):
        raise ValueError(f"{twice[0]} is given twice, in two spellings")
    args = dict(zip(names, args.values(), strict=True))
    for key, value in args.items():
        if key in ("host", "port", "model"):
            raise ValueError(f"{key} is not an argument: the harness sets it")
        if key.endswith("_parallel_size") and not all(str(size).isdecimal() for size in as_list(value)):
            raise ValueError(f"{key} must be a whole number")
        if key == "enable_prefix_caching":  # a kind looks its own words up by True and False
            args[key] = _as_bool(value)
    return args


def _as_bool(value: Any) -> Any:
    """Convert a value, or each one of a sweep."""
    if isinstance(value, list):
        return list(map(_as_bool, value))
    try:
        return _OPTIONAL_BOOL.validate_python(True if value == "" else value)
    except ValidationError:
        raise ValueError(f"enable_prefix_caching must be true or false, not {value!r}") from None


class EngineSettings(Strict):
    model: Name | None = None
    """What it loads in place of the suite's model, which still gives the tokenizer: a GGUF file, say."""
    args: Annotated[dict[str, Any], AfterValidator(check_args)] = {}
    """Flags: `"max_num_seqs": 8` gives `--max-num-seqs 8`, `true` or `""` a bare flag, `false` `--no-flag`, a
    list several words, an object JSON. No shell is involved."""
    env: Environment = {}
    """Added to the server's environment."""
    skip: str | None = None
    """A reason not to run this engine. Its rows are skipped, and give the reason."""
