"""`LLM`, the Python API that runs the engine in the caller's thread."""

from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, Literal

from paceline.control_api import Action, LLMControl
from paceline.frontend.arguments import (
    Prompt,
    as_prompt_list,
    copy_sampling_params,
    per_prompt,
    process_prompt,
    read_options,
    read_prompt,
    refuse_unsupported,
)
from paceline.frontend.beam_search import BeamSearchOutput, BeamSearchParams, beam_search
from paceline.frontend.chat.conversation import Conversation
from paceline.frontend.chat.events import as_message
from paceline.frontend.chat.turn import Turn, admit_conversation, find_dialect
from paceline.frontend.custom_processors import guard_processor
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import set_adapter
from paceline.frontend.no_tokenizer import needs_tokenizer
from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    GenerationError,
    PoolingRequestOutput,
    RequestOutput,
    RequestOutputBuilder,
    ScoringOutput,
    pooling_output,
)
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.pooling import Input, PoolingParams, ScoringPairs, admit_inputs, vector
from paceline.interrupts import DeferredSignals, map_between_signals
from paceline.ipc.launch import start_engine
from paceline.ipc.local_engine import LocalEngine, LoRARequestArg

Prompts = Prompt | Iterable[Prompt]
# One for all prompts, or one for each.
SamplingParamsArg = SamplingParams | list[SamplingParams] | None
PoolingParamsArg = PoolingParams | list[PoolingParams] | None


class LLM(LLMControl):
    """A loaded model. `options` are the flags of `paceline serve`, such as `dtype="float32"`.

    Calls from several threads take turns. `AsyncLLM` batches them together.
    """

    def __init__(self, model: str, **options: Any) -> None:
        # Nobody watches a stream here, and steps that follow no clock round alike in every run.
        config, assets = read_options(model, {"target_step_ms": 0} | options)
        self._engine_core = start_engine(config)
        self._input_processor = InputProcessor(assets, self._engine_core.info, config.seed)
        self._local = LocalEngine(self._engine_core, self._input_processor)

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self._input_processor.info.max_model_len

    @property
    def labels(self) -> list[str]:
        """A classifier's labels, in the order of its probabilities."""
        return list(self._input_processor.info.labels)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: SamplingParamsArg = None,
        *,
        use_tqdm: bool = True,
        lora_request: LoRARequestArg = None,
        priority: list[int] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Complete every prompt, and return the outputs in the prompts' order."""
        refuse_unsupported(others)
        admit = partial(process_prompt, self._input_processor)
        return self._generate(
            as_prompt_list(prompts), admit, sampling_params, use_tqdm, lora_request, priority
        )

    def chat(
        self,
        messages: list[dict[str, Any]] | list[list[dict[str, Any]]],
        sampling_params: SamplingParamsArg = None,
        use_tqdm: bool = True,
        lora_request: LoRARequestArg = None,
        *,
        tools: list[dict[str, Any]] | None = None,
        tool_choice: Literal["none", "auto", "required"] | dict[str, Any] | None = None,
        parallel_tool_calls: bool | None = None,
        reasoning_effort: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        chat_template_content_format: Literal["auto", "string", "openai"] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them. Each choice's `message` is its text, parsed."""
        refuse_unsupported(others)
        self._input_processor.require("generate")
        self._require_tokenizer("chat")
        settings = Conversation(
            messages=[],
            tools=tools,
            tool_choice=tool_choice,
            parallel_tool_calls=parallel_tool_calls,
            reasoning_effort=reasoning_effort,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            content_format=chat_template_content_format,
            mm_processor_kwargs=mm_processor_kwargs,
        )
        dialect = find_dialect(self._input_processor, settings)
        if tool_choice is None and dialect.shows_tools and not dialect.format.tools:
            settings.tool_choice = "none"  # the model sees the tools, and the caller has its text to parse
        turns: list[Turn] = []

        def admit(messages: Any, params: SamplingParams, priority: int) -> tuple[str | None, list[Sequence]]:
            conversation = replace(settings, messages=messages)
            turns.append(admit_conversation(self._input_processor, conversation, params, clip_output=True))
            return turns[-1].prompt, turns[-1].sequences

        several = isinstance(messages, list) and messages and isinstance(messages[0], list)
        conversations: list[Any] = messages if several else [messages]
        outputs = self._generate(conversations, admit, sampling_params, use_tqdm, lora_request, None)
        self._add_messages(outputs, turns)
        return outputs

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        lora_request: LoRARequestArg = None,
        **others: Any,
    ) -> list[BeamSearchOutput]:
        """Return for each prompt, as `sequences`, the `beam_width` best continuations that it finds."""
        refuse_unsupported(others)
        if self._input_processor.assets.engine.logprobs_mode.endswith("logits"):
            raise RequestError("beam_search needs log-probabilities, but logprobs_mode gives logits.")
        process = partial(process_prompt, self._input_processor, params=SamplingParams())
        processed = map_between_signals(process, as_prompt_list(prompts))
        requests = [choices[0].request for _, choices in processed]

        def run(sequences: list[Sequence]) -> None:
            self._local.run(sequences, use_tqdm)
            signals.deliver()
            _raise_if_failed(sequences)

        with self._local.exclusive():
            keys = self._local.load_adapters(lora_request, len(requests))
            with DeferredSignals() as signals:
                return beam_search(self._input_processor, requests, keys, params, run)

    def embed(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParamsArg = None,
        use_tqdm: bool = True,
        **changes: Any,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Return an embedding for each prompt. `changes` are fields of `PoolingParams`."""
        self._input_processor.require("embed")
        sequences = self._pool(_pooled_prompts(prompts), pooling_params, use_tqdm, changes)
        return [pooling_output(each, EmbeddingOutput(vector(each))) for each in sequences]

    def classify(
        self,
        prompts: Prompts,
        *,
        pooling_params: PoolingParamsArg = None,
        use_tqdm: bool = True,
        **changes: Any,
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """Return the probability of each of `labels`, for each prompt."""
        self._input_processor.require("classify")
        sequences = self._pool(_pooled_prompts(prompts), pooling_params, use_tqdm, changes)
        return [pooling_output(each, ClassificationOutput(vector(each))) for each in sequences]

    def score(
        self,
        queries: str | list[str],
        documents: str | list[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        use_tqdm: bool = True,
        **changes: Any,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Score each document against the single query, or against the query at the same index."""
        self._input_processor.require("score")
        pairs = ScoringPairs(self._input_processor, queries, documents)
        sequences = self._pool([(each, None) for each in pairs.inputs], pooling_params, use_tqdm, changes)
        scores = pairs.scores(sequences)
        of_documents = sequences[len(sequences) - len(scores) :]  # they come after any of the queries
        scored = zip(of_documents, scores, strict=True)
        return [pooling_output(sequence, ScoringOutput(score)) for sequence, score in scored]

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the model's own defaults, which apply when `sampling_params` is None."""
        return SamplingParams(**self._input_processor.assets.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """Return the model's tokenizer, as transformers loads it."""
        self._require_tokenizer("get_tokenizer")
        return self._transformers_tokenizer

    def reset_prefix_cache(self) -> bool:
        """Forget the cached prefixes."""
        with self._local.exclusive(), DeferredSignals():
            self._engine_core.reset_prefix_cache()
        return True  # as vLLM does on success

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder = self._input_processor.tokenizer.path.parent
        trusted = self._input_processor.assets.engine.trust_remote_code
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)

    def _pool(
        self,
        inputs: list[tuple[Input, str | None]],  # each with its cache salt
        pooling_params: PoolingParamsArg,
        use_tqdm: bool,
        options: dict[str, Any],
    ) -> list[Sequence]:
        changes = {
            entry.name: options.pop(entry.name) for entry in fields(PoolingParams) if entry.name in options
        }
        refuse_unsupported(options)
        each_params = per_prompt("pooling_params", pooling_params or PoolingParams(), len(inputs))
        if not all(isinstance(params, PoolingParams) for params in each_params):
            raise RequestError("pooling_params must be a PoolingParams, or a list of them.", "pooling_params")

        def process(given: tuple[Input, str | None], params: PoolingParams) -> Sequence:
            prompt, salt = given
            params = replace(params, **changes)
            return admit_inputs(self._input_processor, [prompt], params, cache_salt=salt)[0]

        sequences = map_between_signals(process, inputs, each_params)
        with self._local.exclusive():
            self._local.run(sequences, use_tqdm)
        _raise_if_failed(sequences)
        return sequences

    def _generate(
        self,
        prompts: list[Any],
        admit: Callable[[Any, SamplingParams, int], tuple[str | None, list[Sequence]]],
        params: SamplingParamsArg,
        show_progress: bool,
        adapters: LoRARequestArg,
        priorities: list[int] | None,
    ) -> list[RequestOutput]:
        each_params = per_prompt(
            "sampling_params", params or self.get_default_sampling_params(), len(prompts)
        )
        each_priority = per_prompt("priority", priorities or 0, len(prompts))
        processor_errors: list[BaseException] = []

        def process(prompt: Any, given: Any, priority: int) -> tuple[str | None, list[Sequence]]:
            guarded = self._guard_logits_processors(copy_sampling_params(given), processor_errors)
            return admit(prompt, guarded, priority)

        # Every prompt is checked before any starts, so a bad one leaves nothing running.
        processed = map_between_signals(process, prompts, each_params, each_priority)
        sequences = [sequence for _, choices in processed for sequence in choices]
        with self._local.exclusive():
            keys = self._local.load_adapters(adapters, len(prompts))
            for (_, choices), key in zip(processed, keys, strict=True):
                set_adapter(choices, key)
            self._local.run(sequences, show_progress, processor_errors)
        tokenizer = self._input_processor.tokenizer
        outputs = [
            RequestOutputBuilder(tokenizer, str(choices[0].request.id), text, choices).cumulative()
            for text, choices in processed
        ]
        _raise_if_failed(sequences, outputs)
        return outputs

    def _add_messages(self, outputs: list[RequestOutput], turns: list[Turn]) -> None:
        tokenizer = self._input_processor.tokenizer
        turn_of = {str(turn.sequences[0].request.id): turn for turn in turns}
        for output in outputs:
            turn = turn_of[output.request_id]
            for choice, sequence, parser in zip(output.outputs, turn.sequences, turn.parsers, strict=True):
                choice.message = as_message(parser.feed(sequence.text, last=True))
                if sequence.params.skip_special_tokens:  # the format's own were kept, for the parser
                    special_ids = tokenizer.special_ids.intersection(choice.token_ids)
                    for token in map(tokenizer.spelling, special_ids):
                        if any(token in markup for markup in turn.markup):
                            choice.text = choice.text.replace(token, "")

    def _require_tokenizer(self, method: str) -> None:
        if self._input_processor.assets.config.skip_tokenizer_init:
            raise needs_tokenizer(method, None)

    def _control(self, action: Action) -> Any:
        return self._local.control(action)

    def _guard_logits_processors(self, params: SamplingParams, errors: list[BaseException]) -> SamplingParams:
        if not params.logits_processors:
            return params
        if self._input_processor.assets.engine.has_workers:
            raise RequestError(
                "logits_processors cannot reach workers in other processes.", "logits_processors"
            )
        return replace(
            params, logits_processors=[guard_processor(each, errors) for each in params.logits_processors]
        )


def _raise_if_failed(sequences: list[Sequence], outputs: Iterable[RequestOutput] = ()) -> None:
    if failed := [sequence for sequence in sequences if sequence.finish_reason == "error"]:
        count = f"{len(failed)} of {len(sequences)} outputs failed. The first: " if len(sequences) > 1 else ""
        raise GenerationError(f"{count}{failed[0].error}", outputs)


def _pooled_prompts(prompts: Prompts) -> list[tuple[Input, str | None]]:
    """Return each prompt's text or token ids, with its cache salt."""
    read = list(map(read_prompt, as_prompt_list(prompts)))
    if any(images for *_, images in read):
        raise RequestError("embed and classify take no images.", "prompt")
    return [(given, salt) for given, salt, _ in read]
