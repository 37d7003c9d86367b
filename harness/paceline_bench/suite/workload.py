"""The schema of a test's `workload`, which says what its requests hold."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, model_validator

from paceline_bench.checkpoints.shapes import random_adapter_names
from paceline_bench.errors import BadInput
from paceline_bench.suite.fields import (
    MAX_REQUESTS,
    MAX_TOKENS,
    AdapterCount,
    Count,
    Name,
    Positive,
    Several,
    Strict,
    Tokens,
)


class LengthDistribution(Strict):
    """Lengths from `min` to `max`: uniform, or lognormal and clipped."""

    lognormal: tuple[float, NonNegativeFloat] | None = None
    """Mean and standard deviation of the length's logarithm."""
    min: Tokens = 1
    """The shortest."""
    max: Tokens
    """The longest."""

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min {self.min} exceeds max {self.max}")
        return self


Length = Tokens | LengthDistribution
PrefixLength = Annotated[int, Field(ge=0, le=MAX_TOKENS)]
REQUIRED: Any = object()
_SYNTHETIC = {"num_prompts": 100, "input_len": 1024, "output_len": 128, "range_ratio": 0, "counting": None}
_PROMPT_FILE = {"path": REQUIRED, "num_prompts": None, "output_len": None, "prompt_column": "prompt"}
_TRACE = {"path": REQUIRED, "num_prompts": None, "output_len": None, "speedup": 1, "counting": None}
_RECORDED = {"path": REQUIRED, "num_prompts": None, "max_output_len": None, "max_context_len": None}
# The keys that each data set reads, with their defaults.
DATASETS: dict[str, dict[str, Any]] = {
    "random": _SYNTHETIC | {"prefix_len": 0},
    "shared_prefix": _SYNTHETIC | {"input_len": 256, "prefix_len": 256, "num_prefixes": 10},
    "long_documents": _SYNTHETIC | {"input_len": 32, "prefix_len": 8192, "num_prefixes": 8},
    "multi_turn": _SYNTHETIC | {"input_len": 64, "prefix_len": 0, "turns": 4, "think_s": 0},
    "sharegpt": {"path": REQUIRED, "num_prompts": 100, "output_len": None},
    "sonnet": {"path": REQUIRED, "num_prompts": 100, "input_len": 550, "output_len": 150, "prefix_len": 200},
    "file": _PROMPT_FILE,
    "huggingface": _PROMPT_FILE
    | {"num_prompts": 100, "name": REQUIRED, "path": None, "subset": None, "split": "train"},
    "azure": _TRACE,
    "burstgpt": _TRACE,
    "mooncake": _TRACE | {"block_len": 512},
    "agent_trace": _RECORDED | {"max_think_s": None, "counting": None},
    "conversations": _RECORDED | {"think_s": 0, "prompt_column": None},
    "audio": {"path": None, "num_prompts": 100, "audio_s": 10},
}
TRACES = ("azure", "burstgpt", "mooncake")
RECORDED_SESSIONS = ("agent_trace", "conversations")
SESSIONS = ("multi_turn", *RECORDED_SESSIONS)
SWEPT_LENGTHS = ("input_len", "output_len", "prefix_len")
MAX_PASS_PIXELS = 20_000_000_000


class Workload(Strict):
    dataset: Literal[tuple(DATASETS)] = "random"  # type: ignore[valid-type]
    """Where the requests come from. It decides which of the keys up to `audio_s` apply, and their
    defaults."""
    num_prompts: Count | None = None
    """Sessions in a pass, where a single request is one. Files and traces default to every row."""
    input_len: Length | Several[Length] | None = None
    """Tokens in a prompt."""
    output_len: Length | Several[Length] | None = None
    """Tokens in an output. For a file, by default its column `output_tokens`, or else 256."""
    prefix_len: PrefixLength | Several[PrefixLength] | None = None
    """Shared tokens, on top of `input_len` (within it for `sonnet`)."""
    range_ratio: Annotated[float, Field(ge=0, lt=1)] | None = None
    """Spreads a fixed length L evenly over L(1 - ratio) to L(1 + ratio)."""
    num_prefixes: Count | None = None
    """How many different prefixes or documents there are."""
    turns: Annotated[int, Field(ge=1, le=1000)] | None = None
    """Turns in a conversation."""
    think_s: NonNegativeFloat | None = None
    """The pause between a reply and the next turn."""
    max_think_s: Annotated[float, Field(ge=0, le=1_000_000)] | None = None
    """Shortens a trace's longer pauses to this. 0 leaves them out."""
    max_output_len: Tokens | None = None
    """Shortens a recorded session's longer replies to this. Later prompts keep their recorded length."""
    max_context_len: Tokens | None = None
    """Leaves out, for every engine, each session with a turn whose prompt and reply are longer than this. A
    note names them."""
    counting: bool | None = None
    """Ends prompts with a count. By default, when one of the test's engines cannot ignore EOS."""
    path: Path | None = None
    """The data's file or folder."""
    prompt_column: str | None = None
    """The column or key that holds the prompt, or a conversation's messages."""
    name: str | None = None
    """A Hugging Face data set."""
    subset: str | None = None
    """The data set's subset."""
    split: str | None = None
    """The data set's split."""
    speedup: Positive | None = None
    """Replays a trace this many times as fast."""
    block_len: Tokens | None = None
    """Tokens for each of a Mooncake trace's `hash_ids`."""
    audio_s: Annotated[float, Field(gt=0, le=3600)] | None = None
    """The length of each tone, if there is no `path`."""

    fresh: bool = True
    """False measures a warm cache: every pass sends the same prompts, verbatim, after sending them once
    untimed."""
    ignore_eos: bool | None = None
    """Forces each output's length. On by default, except for `file`, `huggingface` and `audio`, and with a
    schema."""
    priorities: Several[int] | None = None
    """Each request draws its `priority` evenly from these, and the lowest runs first. A launched server gets
    the flags that it needs for that."""
    adapters: AdapterCount | Several[Name | None] | None = None
    """LoRA adapters to spread the requests over: names (null is the base model), or how many random ones."""
    adapter_assignment: Literal["random", "round-robin"] | None = None
    """How requests get their adapters. By default round-robin."""
    json_schema: dict[str, Any] | None = None
    """Asks for output in this schema. A reply that breaks it makes the row invalid."""
    structured_ratio: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of requests that carry `json_schema`."""
    images: Annotated[int, Field(ge=0, le=64)] = 0
    """Generated pictures in each chat request."""
    image_size: tuple[Annotated[int, Field(ge=1, le=8192)], Annotated[int, Field(ge=1, le=8192)]] = (512, 512)
    """Their size in pixels."""
    documents: Annotated[int, Field(ge=1, le=10_000)] = 1
    """Texts in each embeddings or rerank request."""

    @model_validator(mode="after")
    def _fill_dataset_defaults(self) -> Self:
        defaults = DATASETS[self.dataset]
        for key in sorted({key for keys in DATASETS.values() for key in keys}):
            if getattr(self, key) is not None:
                if key not in defaults:
                    raise ValueError(f"dataset {self.dataset} takes no {key}; it takes {', '.join(defaults)}")
            elif defaults.get(key) is REQUIRED:
                raise ValueError(f"dataset {self.dataset} needs {key}")
            else:
                self.__dict__[key] = defaults.get(key)
        self.check_count(self.num_prompts or 1)
        return self

    def check_count(self, count: int) -> None:
        """Refuse a pass of `count` requests or conversations if it would be too large to build."""
        if (prompts := count * (self.turns or 1) * self.documents) > MAX_REQUESTS:
            raise BadInput(f"the workload has {prompts:,} prompts, and a pass may hold {MAX_REQUESTS:,}")
        if (pixels := prompts * self.images * self.image_size[0] * self.image_size[1]) > MAX_PASS_PIXELS:
            raise BadInput(f"the workload has {pixels:,} pixels, and a pass may hold {MAX_PASS_PIXELS:,}")

    @property
    def adapter_names(self) -> list[str | None]:
        if isinstance(self.adapters, int):
            return [*random_adapter_names(self.adapters)]
        return self.adapters or []

    @property
    def has_sessions(self) -> bool:
        """Whether its sessions may have more than one turn."""
        return self.dataset in SESSIONS

    @property
    def forces_length(self) -> bool:
        """Whether every output must reach its full length, with EOS ignored."""
        if self.ignore_eos is not None:
            return self.ignore_eos
        return self.dataset not in ("file", "huggingface", "audio") and self.json_schema is None
