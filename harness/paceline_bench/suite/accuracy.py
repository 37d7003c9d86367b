"""The `accuracy`, `tool_calls` and `fidelity` tests of a suite."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from paceline_bench.results.records import Record
from paceline_bench.suite.base import BaseTest, PassRunner
from paceline_bench.suite.fields import MAX_TOKENS, Positive, Seconds, Strict
from paceline_bench.suite.sampling import Sampling
from paceline_bench.suite.tool_call_cases import MAX_CASES, read_cases


def _unambiguous(limit: Any) -> Any:
    if isinstance(limit, float) and limit == 1:
        raise ValueError("1.0 could be one question or all: write 1, or null for all")
    return limit


def _in_pairs(settings: str) -> str:
    """Refuse text that is not key=value pairs: lm-eval would read `temperature=0,7` as 0."""
    pairs = [pair.partition("=") for pair in settings.strip().split(",") if pair]
    names = [name for name, equals, _ in pairs if equals and name.isidentifier()]
    if len(set(names)) < len(pairs):
        raise ValueError("write key=value,key=value with no spaces and each key once, or else an object")
    return settings


GenKwargs = dict[str, Any] | Annotated[str, AfterValidator(_in_pairs)] | None
Share = Annotated[float, Field(gt=0, lt=1)]
Limit = Annotated[PositiveInt | Share | None, BeforeValidator(_unambiguous)]
AtOnce = Annotated[int, Field(ge=1, le=1024)]
Length = Annotated[int, Field(ge=1, le=131_072)]


class AccuracyTest(BaseTest):
    """One lm-eval task or group, asked of every engine."""

    type: Literal["accuracy"]
    task: str = "paceline_recall"
    """Any lm-eval task, group or tag. A tag is scored over all its questions."""
    metric: str | None = None
    """The score to show, as `metric,filter`. By default, the task's first. The row's `scores` holds them
    all."""
    limit: Limit = None
    """Questions per task, or a share below 1. `1.0` could be either, and is refused. By default, all."""
    num_fewshot: NonNegativeInt | None = None
    """Examples per prompt. By default, the task's."""
    endpoint: Literal["completions", "chat"] = "completions"
    """With `chat`, the server applies the template. Tasks with images always use `chat`."""
    apply_chat_template: bool = False
    """Applies the model's template in the harness, and sends the result to `completions`."""
    fewshot_as_multiturn: bool = False
    """Gives each example as a turn of its own, as in lm-eval."""
    system_instruction: str | None = None
    """A system prompt, as in lm-eval."""
    add_bos_token: bool = True
    """Whether prompts start with BOS, if the tokenizer adds one."""
    gen_kwargs: GenKwargs = None
    """Changes to the task's settings for generating, as in lm-eval."""
    max_length: Annotated[int, Field(ge=8)] = 2048
    """The context for perplexity tasks. Windows are two tokens shorter, as in lm-eval's `vllm` model."""
    include_path: Path | None = None
    """A folder of custom tasks."""
    data_files: dict[str, Path] | None = None
    """A local file for each split, as `{"test": "test.jsonl"}`: JSON, JSONL, Parquet, or text with a row on
    each line."""
    concurrency: AtOnce = 32
    """Requests at once, up to 1,024."""
    timeout_s: Seconds = 600
    """The time limit for one request."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 1234
    """Fixes the examples, and the built-in tasks' questions."""

    def row_endpoint(self) -> str:
        return self.endpoint

    def input_files(self) -> list[Path]:
        return [path for path in (self.include_path, *(self.data_files or {}).values()) if path]

    def run(self, runner: PassRunner) -> Record:
        return runner.collect_answers(self)


DEFAULT_MAX_TOKENS = 2048
ToolCallMetric = Literal[
    "accuracy",
    "call_accuracy",
    "tool_accuracy",
    "argument_accuracy",
    "schema_accuracy",
    "format_accuracy",
    "stream_match",
]


class ToolCallsTest(BaseTest):
    """Checks an engine's tool calls on the chat route, whole and streamed."""

    type: Literal["tool_calls"]
    path: Path | None = None
    """A file of cases, in JSON Lines or as a JSON array. By default, the built-in model-written ones."""
    metric: ToolCallMetric = "accuracy"
    """The score to show. `accuracy` is the share of cases that pass every check."""
    limit: Annotated[int, Field(ge=1, le=MAX_CASES)] | None = None
    """Asks only the first so many cases."""
    max_tokens: Length = DEFAULT_MAX_TOKENS
    """For each reply, reasoning included."""
    sampling: Sampling = {}
    """Fields for each request's body, such as `chat_template_kwargs`; null drops one."""
    concurrency: AtOnce = 1
    """Requests at once. With more, batching can change a greedy reply, and so make a stream differ."""
    timeout_s: Seconds = 600
    """The time limit for one request."""

    @model_validator(mode="after")
    def _sampling_leaves_the_cases_alone(self) -> Self:
        own = {
            "model",
            "messages",
            "tools",
            "tool_choice",
            "parallel_tool_calls",
            "stream",
            "max_tokens",
            "n",
        }
        if taken := own & set(self.sampling):
            raise ValueError(f"sampling cannot set {', '.join(sorted(taken))}")
        return self

    def row_endpoint(self) -> str:
        return "chat"

    def input_files(self) -> list[Path]:
        return [self.path] if self.path else []

    def check_files(self) -> None:
        if self.path:
            read_cases(self.path, self.limit)

    def run(self, runner: PassRunner) -> Record:
        return runner.collect_tool_calls(self)


class FidelityLimits(Strict):
    """The limits for an engine that is less exact on purpose, such as a quantised one."""

    mean_error: Positive
    """The largest mean absolute error in log-probability."""
    top1_agreement: Share | None = None
    """The least share of tokens that float32 would also choose."""
    perplexity_ratio: Annotated[float, Field(ge=1)] | None = None
    """The largest perplexity, over float32's."""


class FidelityTest(BaseTest):
    """Checks an engine's log-probabilities against transformers' in float32, for the same tokens."""

    type: Literal["fidelity"]
    prompts: Literal["text", "random"] = "text"
    """`random` sends random ids and scores no text: use it with random weights."""
    text_file: Path | None = None
    """Replaces the built-in passage: plain text, or JSONL whose values are joined."""
    min_input_len: Length = 24
    """The shortest prompt."""
    max_input_len: Length = 400
    """The longest prompt, up to 131,072. Lengths are spread between the two."""
    output_len: Annotated[Length, Field(ge=8)] = 64
    """Tokens in each reply."""
    alone: AtOnce = 4
    """How many requests are sent one at a time, up to 1,024."""
    concurrency: AtOnce = 32
    """How many are sent at once, up to 1,024. All the requests together may hold 10 million tokens."""
    perplexity_tokens: NonNegativeInt = 1024
    """Tokens of the text to score; 0 for none."""
    timed_samples: NonNegativeInt = 8
    """Replies of the timed tests to check; 0 for none."""
    limits: dict[str, FidelityLimits] = {}
    """Looser limits, by engine name."""
    timeout_s: Seconds = 600
    """The time limit for one request."""
    seed: NonNegativeInt = 0
    """Fixes the prompts."""

    scored_afterwards: ClassVar[bool] = True

    @model_validator(mode="after")
    def _lengths_fit(self) -> Self:
        if self.min_input_len > self.max_input_len:
            raise ValueError(f"min_input_len {self.min_input_len} exceeds max_input_len {self.max_input_len}")
        tokens = (self.alone + self.concurrency) * (self.max_input_len + self.output_len)
        if tokens > MAX_TOKENS:
            raise ValueError(f"its requests hold up to {tokens:,} tokens, and the limit is {MAX_TOKENS:,}")
        return self

    def engine_names(self) -> list[str]:
        return [*super().engine_names(), *(name.partition("[")[0] for name in self.limits)]

    def input_files(self) -> list[Path]:
        return [self.text_file] if self.text_file else []

    def run(self, runner: PassRunner) -> Record:
        return runner.collect_generations(self)
