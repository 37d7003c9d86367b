"""The front end's settings, and what becomes of vLLM's other options."""

# ruff: noqa: RUF009 (`option` makes a field)

import json
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import msgspec

from paceline.config import ConfigError

log = logging.getLogger("paceline")

_MAX_IMAGES = 32
_SIZE = re.compile(r"(\d+(?:\.\d+)?)([kmgKMG])")


def option(default: Any, help: str) -> Any:
    """A dataclass field with its line for `--help`."""
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata={"help": help})
    return field(default=default, metadata={"help": help})


@dataclass(frozen=True, kw_only=True)
class FrontendConfig:
    tokenizer: str | None = option(None, "name or folder of the tokenizer, if not the model's")
    tokenizer_revision: str | None = option(None, "branch, tag or commit of the tokenizer")
    chat_template: str | None = option(None, "a Jinja chat template, or the path of one")
    chat_template_content_format: Literal["auto", "string", "openai"] = option(
        "auto", "how the chat template is given a message's content: as a string, or as OpenAI's parts"
    )
    default_chat_template_kwargs: dict[str, Any] = option({}, "variables for the chat template, as JSON")
    generation_config: str = option("auto", "sampling defaults: auto (the model's), vllm (none) or a folder")
    override_generation_config: dict[str, Any] = option({}, "sampling defaults of your own, as JSON")
    max_logprobs: int = option(20, "the most log-probabilities that a request may ask for at one position")
    allowed_media_domains: list[str] = option([], "hosts that images may be fetched from (default: none)")
    allowed_local_media_path: str | None = option(None, "a folder that file:// URLs may read images from")
    limit_mm_per_prompt: dict[str, int] = option({"image": _MAX_IMAGES}, "the most images in a prompt")
    max_image_bytes: int = option(16 * 2**20, "the largest image file")
    max_image_pixels: int = option(2**26, "the most pixels in an image")
    image_fetch_timeout: float = option(10.0, "seconds that fetching an image may take")
    media_url_allow_redirects: bool = option(True, "let an image's URL redirect to another allowed URL")
    mm_processor_kwargs: dict[str, Any] = option({}, "changes to the image processor's sizes, as JSON")

    def __post_init__(self) -> None:
        for name in ("max_logprobs", "max_images", "max_image_bytes", "max_image_pixels"):
            if getattr(self, name) < 0:
                raise ConfigError(f"{name} must be at least 0, not {getattr(self, name)}")
        if unknown := self.limit_mm_per_prompt.keys() - {"image", "video", "audio"}:
            raise ConfigError(f"limit_mm_per_prompt knows image, video and audio, not {min(unknown)}")
        if self.allowed_local_media_path and not Path(self.allowed_local_media_path).is_dir():
            raise ConfigError(f"allowed_local_media_path {self.allowed_local_media_path} is not a folder")

    @property
    def max_images(self) -> int:
        return self.limit_mm_per_prompt.get("image", _MAX_IMAGES)


# These tune vLLM's insides, or ask for what paceline always does. No value changes a result.
IGNORED = frozenset(
    """
    aggregate_engine_logging all2all_backend async_scheduling attention_backend attention_config
    compilation_config cudagraph_capture_sizes cudagraph_metrics
    disable_access_log_for_endpoints disable_cascade_attn disable_custom_all_reduce disable_fastapi_docs
    disable_frontend_multiprocessing disable_hybrid_kv_cache_manager disable_log_requests
    disable_uvicorn_access_log enable_auto_tool_choice
    enable_dbo enable_flashinfer_autotune enable_prompt_tokens_details enable_request_id_headers
    fully_sharded_loras guided_decoding_backend ir_op_priority kernel_config language_model_only
    linear_backend log_error_stack max_cudagraph_capture_size max_log_len
    max_long_partial_prefills max_num_partial_prefills max_parallel_loading_workers max_seq_len_to_capture
    mm_processor_cache_gb moe_backend num_scheduler_steps optimization_level performance_mode
    prefix_caching_hash_algo renderer_num_workers root_path safetensors_load_strategy
    scheduler_reserve_full_isl skip_mm_profiling specialize_active_lora stream_interval
    swap_space use_tqdm_on_load uvicorn_log_level watermark
    """.split()  # noqa: SIM905
)

# These would change results, except at the values given.
ONLY_AT = {
    "config_format": ("auto", "hf"),
    "cpu_offload_gb": (0,),
    "kv_offloading_backend": ("native",),
    "logprobs_mode": ("raw_logprobs",),
    "lora_dtype": ("auto",),
    "response_role": ("assistant",),
    "skip_tokenizer_init": (False,),
    "structured_outputs_config": ({"backend": "auto"}, {"backend": "guidance"}, {"backend": "xgrammar"}),
    "tokenizer_mode": ("auto", "hf"),
}


def split_options(options: Mapping[str, Any], *kinds: type) -> list[Any]:
    """Build one settings object of each kind from vLLM-style options. The rest are ignored or refused."""
    options = {name: value for name, value in options.items() if value is not None}
    names = [get_type_hints(kind) for kind in kinds]
    others = {
        name: as_json(value) for name, value in options.items() if not any(name in own for own in names)
    }
    for name, value in others.items():
        if name in ONLY_AT and value not in ONLY_AT[name]:
            supported = " or ".join(map(str, ONLY_AT[name]))
            raise ConfigError(f"{_spell(name)} {value} is not supported, only {supported}")
        if name not in ONLY_AT and name not in IGNORED:
            raise ConfigError(f"{_spell(name)} is not supported")
    if ignored := sorted(IGNORED.intersection(others)):
        log.info("Ignoring options that only vLLM needs: %s", ", ".join(map(_spell, ignored)))
    return [
        kind(**{name: convert(name, options[name], own[name]) for name in own if name in options})
        for kind, own in zip(kinds, names, strict=True)
    ]


def read_text(path: Path) -> str:
    """A file that the user wrote."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeError as error:
        raise ConfigError(f"{path} must be saved as UTF-8: {error}") from None
    if "\0" in text:  # as in UTF-16 with no byte-order mark
        raise ConfigError(f"{path} must be saved as UTF-8: it holds a NUL")
    return text


def as_json(value: Any) -> Any:
    try:
        return json.loads(value)
    except (TypeError, ValueError):
        return value


def convert(name: str, value: Any, kind: Any) -> Any:
    """A word from the command line, or a Python value, as a setting of this type."""
    base = without_none(kind)
    if name == "max_model_len" and value in ("auto", "-1", -1):
        return None
    if name == "dtype":
        value = str(value).removeprefix("torch.")
        value = {"half": "float16", "float": "float32"}.get(value, value)
    elif name == "model_impl" and value == "vllm":
        value = "paceline"
    elif isinstance(value, PathLike):
        value = fspath(value)
    if get_origin(base) is list and not isinstance(value, list):
        value = as_json(value) if isinstance(as_json(value), list) else [str(value)]
    elif dict in (base, get_origin(base)):
        value = as_json(value)
    elif base is int and (size := _SIZE.fullmatch(str(value))):  # 8k is 8000 and 8K is 8192
        value = int(
            float(size[1]) * (1024 if size[2].isupper() else 1000) ** (1 + "kmg".index(size[2].lower()))
        )
    try:
        return float(value) if base is float else msgspec.convert(value, kind, strict=False)
    except (TypeError, ValueError) as error:
        cause = f"it must be one of {', '.join(get_args(base))}" if get_origin(base) is Literal else error
        raise ConfigError(f"{_spell(name)} cannot be {value!r}: {cause}") from None


def without_none(kind: Any) -> Any:
    return get_args(kind)[0] if get_origin(kind) in (Union, UnionType) else kind


def _spell(name: str) -> str:
    return "--" + name.replace("_", "-")
