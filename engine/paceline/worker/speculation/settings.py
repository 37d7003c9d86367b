"""`--speculative-config`, under vLLM's names."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from paceline.config import ConfigError
from paceline_kernels.sampling.drafts import MOST_DRAFTS

Match = Annotated[int, Meta(ge=1, le=16)]


class Speculation(Struct, frozen=True, forbid_unknown_fields=True):
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MOST_DRAFTS)]
    method: Literal["ngram", "draft_model", "eagle3"]
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_max: Match = 4
    adaptive: bool = True


# A step's size is fixed before the lookup, so a short match beats none. The others tune vLLM's insides.
IGNORED = {"prompt_lookup_min", "disable_by_batch_size", "draft_tensor_parallel_size", "max_model_len"}


def read_speculation(options: dict[str, Any]) -> Speculation:
    options = {name: value for name, value in options.items() if name not in IGNORED and value is not None}
    model = str(options.get("model", ""))
    if options.get("method") == "ngram_gpu" or model in ("ngram", "[ngram]"):
        options |= {"method": "ngram", "model": None}
    elif model:
        options.setdefault("method", "eagle3" if "eagle3" in model.lower() else "draft_model")
    try:
        how = msgspec.convert(options, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"speculative_config is not valid: {error}") from None
    if (how.method == "ngram") != (how.model is None):
        raise ConfigError(
            f"speculative_config's method {how.method} takes {'no' if how.model else 'a'} model"
        )
    return how
