"""`--speculative-config`, under vLLM's names."""

from itertools import pairwise
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from paceline.config import EngineConfig, convert_settings
from paceline_kernels.sampling.drafts import MAX_DRAFTS

Method = Literal["mtp", "eagle3", "dflash", "draft_model", "suffix", "ngram"]
METHODS_WITH_A_MODEL = ("eagle3", "dflash", "draft_model")
METHOD_ALIASES = {
    "ngram_gpu": "ngram",
    **dict.fromkeys(("qwen3_5_mtp", "qwen3_next_mtp", "deepseek_mtp", "glm4_moe_mtp"), "mtp"),
}
DEFAULT_NUM_DRAFTS = {"mtp": 3, "eagle3": 3, "dflash": 15, "suffix": 15}
# None changes an output. They bound a draft's length, which we choose from its record, or place a drafter.
IGNORED = {
    "prompt_lookup_min",
    "disable_by_batch_size",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
    "draft_tensor_parallel_size",
    "max_model_len",
}


class Speculation(Struct, frozen=True, forbid_unknown_fields=True):
    method: Method
    num_speculative_tokens: Annotated[int, Meta(ge=1, le=MAX_DRAFTS)]
    model: str | None = None
    revision: str | None = None
    quantization: str | None = None
    lm_head_quantization: Literal["int4", "int8", "none"] = "int8"
    prompt_lookup_max: Annotated[int, Meta(ge=1, le=16)] = 4
    suffix_decoding_max_cached_requests: Annotated[int, Meta(ge=0)] | None = None  # 0 keeps no replies
    adaptive: bool = True
    rejection_sample_method: Literal["standard", "synthetic"] = "standard"
    synthetic_acceptance_length: float | None = None
    synthetic_acceptance_rates: list[Annotated[float, Meta(ge=0, le=1)]] | None = None

    def __post_init__(self) -> None:
        if (self.method in METHODS_WITH_A_MODEL) != (self.model is not None):
            raise ValueError(f"the method {self.method} takes {'no' if self.model else 'a'} model")
        length, rates = self.synthetic_acceptance_length, self.synthetic_acceptance_rates
        count = self.num_speculative_tokens
        if (length is not None) + (rates is not None) != (self.rejection_sample_method == "synthetic"):
            raise ValueError(
                "rejection_sample_method synthetic goes with exactly one of synthetic_acceptance_length "
                "and synthetic_acceptance_rates"
            )
        if length is not None and not 1 <= length <= count + 1:
            raise ValueError(f"synthetic_acceptance_length must be from 1 to {count + 1}, not {length}")
        if rates is not None and (len(rates) != count or any(a < b for a, b in pairwise(rates))):
            raise ValueError(f"synthetic_acceptance_rates must be {count} numbers that never rise")

    @property
    def synthetic_rates(self) -> list[float] | None:
        """For each draft, the chance that it and all before it are accepted. None if drafts are verified.

        As in vLLM, a mean length is met with the least variance: 3.39 gives the rates 1, 1 and 0.39.
        """
        if (length := self.synthetic_acceptance_length) is None:
            return self.synthetic_acceptance_rates
        return [min(max(length - 1 - index, 0.0), 1.0) for index in range(self.num_speculative_tokens)]


def read_speculation(config: EngineConfig) -> Speculation:
    """Read `speculative_config`. If it is empty, return the settings for a checkpoint's own MTP head."""
    options: dict[str, Any] = {
        name: value
        for name, value in config.speculative_config.items()
        if name not in IGNORED and value is not None
    }
    method = str(options.get("method") or _method_of(str(options.get("model", ""))))
    options["method"] = method = METHOD_ALIASES.get(method, method)
    if options.get("model") in {"ngram": ("ngram", "[ngram]"), "mtp": (config.model,)}.get(method, ()):
        del options["model"]
    if method in DEFAULT_NUM_DRAFTS:
        options.setdefault("num_speculative_tokens", DEFAULT_NUM_DRAFTS[method])
    return convert_settings(options, Speculation, "speculative_config", strict=False)


def _method_of(model: str) -> Method:
    if not model:
        return "mtp"
    if model in ("ngram", "[ngram]"):
        return "ngram"
    return "eagle3" if "eagle3" in model.lower() else "dflash" if "dflash" in model.lower() else "draft_model"
