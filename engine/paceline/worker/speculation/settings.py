"""`--speculative-config`, under vLLM's names."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from paceline.config import ConfigError
from paceline_kernels.sampling.drafts import MAX_DRAFTS

NgramSize = Annotated[int, Meta(ge=1, le=16)]


class Speculation(Struct, frozen=True, forbid_unknown_fields=True):
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)]
    method: Literal["ngram", "draft_model", "eagle3"]
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_max: NgramSize = 4
    adaptive: bool = True


# None changes an output. A step is sized before the lookup, so even a short match is worth drafting.
IGNORED = {"prompt_lookup_min", "disable_by_batch_size", "draft_tensor_parallel_size", "max_model_len"}


def read_speculation(options: dict[str, Any]) -> Speculation:
    options = {name: value for name, value in options.items() if name not in IGNORED and value is not None}
    model = str(options.get("model", ""))
    if options.get("method") == "ngram_gpu" or model in ("ngram", "[ngram]"):
        options |= {"method": "ngram", "model": None}
    elif model:
        options.setdefault("method", "eagle3" if "eagle3" in model.lower() else "draft_model")
    try:
        speculation = msgspec.convert(options, Speculation, strict=False)
    except msgspec.ValidationError as error:
        raise ConfigError(f"speculative_config is not valid: {error}") from None
    if (speculation.method == "ngram") != (speculation.model is None):
        article = "no" if speculation.model else "a"
        raise ConfigError(f"speculative_config's method {speculation.method} takes {article} model")
    return speculation
