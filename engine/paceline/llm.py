"""The Python API: the step loop in the caller's process."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from paceline.frontend.arguments import (
    Prompt,
    admit_prompt,
    as_list,
    own_copy,
    read_options,
    read_prompt,
    refuse_others,
)
from paceline.frontend.beam_search import BeamSearchOutput, BeamSearchParams, beam_search
from paceline.frontend.chat.template import images_in
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import LoRARequest, RecentAdapters, give_adapter
from paceline.frontend.output_processor import OpenSequences, Sequence
from paceline.frontend.outputs import (
    ClassificationOutput,
    EmbeddingOutput,
    Outputs,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    pooling_output,
)
from paceline.frontend.params import RequestError, SamplingParams
from paceline.frontend.pooling import Input, Pairs, PoolingParams, admit_inputs, vector
from paceline.ipc.launch import start_engine
from paceline.matchers import with_matcher

Prompts = Prompt | Iterable[Prompt]
# One for all prompts, or one for each.
Samplings = SamplingParams | list[SamplingParams] | None
Poolings = PoolingParams | list[PoolingParams] | None
Adapters = LoRARequest | list[LoRARequest | None] | None


class LLM:
    """A model to run. `options` are the flags of `paceline serve`, such as `dtype="float32"`."""

    def __init__(self, model: str, **options: Any) -> None:
        engine, assets = read_options(model, options)
        self._loop = start_engine(engine)
        self._input_processor = InputProcessor(assets, self._loop.info, engine.seed)
        self._adapters = RecentAdapters(self._input_processor)
        self._failures: list[Exception] = []  # of logits processors

    @property
    def max_model_len(self) -> int:
        """The most tokens in a prompt and its output together."""
        return self._input_processor.info.max_model_len

    @property
    def labels(self) -> list[str]:
        """A classifier's, in the order of its probabilities."""
        return list(self._input_processor.info.labels)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Samplings = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        priority: list[int] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Complete every prompt, and return the outputs in the prompts' order."""
        refuse_others(others)
        return self._generate(
            as_list(prompts), sampling_params, use_tqdm, lora_request, priority, add_special_tokens=True
        )

    def chat(
        self,
        messages: list[dict[str, Any]] | list[list[dict[str, Any]]],
        sampling_params: Samplings = None,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        *,
        tools: list[dict[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        **others: Any,
    ) -> list[RequestOutput]:
        """Answer one conversation, or a list of them."""
        refuse_others(others)
        self._input_processor.require("generate")
        render = partial(
            self._input_processor.assets.template.render,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
        )
        several = isinstance(messages, list) and messages and isinstance(messages[0], list)
        conversations: list[Any] = messages if several else [messages]
        prompts = [
            {"prompt": render(each), "multi_modal_data": {"image": images_in(each)}} for each in conversations
        ]
        return self._generate(
            prompts, sampling_params, use_tqdm, lora_request, None, add_special_tokens=False
        )

    def beam_search(
        self,
        prompts: Prompts,
        params: BeamSearchParams,
        *,
        use_tqdm: bool = False,
        lora_request: Adapters = None,
        **others: Any,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations that the search finds for each prompt."""
        refuse_others(others)
        admitted = [
            admit_prompt(self._input_processor, prompt, SamplingParams()) for prompt in as_list(prompts)
        ]
        if any(choices[0].request.media for _, choices in admitted):
            raise RequestError("beam_search takes no images.", "prompt")
        token_ids = [choices[0].request.prompt for _, choices in admitted]
        keys = self._load_adapters(lora_request, len(token_ids))
        return beam_search(
            self._input_processor, token_ids, keys, params, lambda steps: self._run(steps, use_tqdm)
        )

    def embed(
        self, prompts: Prompts, *, pooling_params: Poolings = None, use_tqdm: bool = True, **changes: Any
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """An embedding for each prompt. `changes` are fields of `PoolingParams`."""
        self._input_processor.require("embed")
        sequences = self._pool(_pooled_prompts(prompts), pooling_params, use_tqdm, changes)
        return [pooling_output(each, EmbeddingOutput(vector(each))) for each in sequences]

    def classify(
        self, prompts: Prompts, *, pooling_params: Poolings = None, use_tqdm: bool = True, **changes: Any
    ) -> list[PoolingRequestOutput[ClassificationOutput]]:
        """The probability of each of `labels`, for each prompt."""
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
        """How well each document fits the one query, or its own."""
        self._input_processor.require("score")
        pairs = Pairs(self._input_processor, queries, documents)
        sequences = self._pool([(each, None) for each in pairs.inputs], pooling_params, use_tqdm, changes)
        scores = pairs.scores(sequences)
        own = sequences[len(sequences) - len(scores) :]
        return [pooling_output(each, ScoringOutput(score)) for each, score in zip(own, scores, strict=True)]

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self._input_processor.assets.sampling_defaults)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer, as transformers loads it."""
        return self._transformers_tokenizer

    def reset_prefix_cache(self) -> bool:
        self._loop.reset_prefix_cache()
        return True  # vLLM's word for success

    @cached_property
    def _transformers_tokenizer(self) -> Any:
        from transformers import AutoTokenizer

        folder, trusted = (
            self._input_processor.tokenizer.path.parent,
            self._input_processor.assets.engine.trust_remote_code,
        )
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trusted)

    def _pool(
        self,
        inputs: list[tuple[Input, str | None]],  # each with its cache salt
        pooling_params: Poolings,
        use_tqdm: bool,
        options: dict[str, Any],
    ) -> list[Sequence]:
        changes = {
            entry.name: options.pop(entry.name) for entry in fields(PoolingParams) if entry.name in options
        }
        refuse_others(options)
        each_params = _one_each("pooling_params", pooling_params or PoolingParams(), len(inputs))
        if not all(isinstance(params, PoolingParams) for params in each_params):
            raise RequestError("pooling_params must be a PoolingParams, or a list of them.", "pooling_params")
        sequences = [
            admit_inputs(self._input_processor, [given], replace(params, **changes), cache_salt=salt)[0]
            for (given, salt), params in zip(inputs, each_params, strict=True)
        ]
        self._run(sequences, use_tqdm)
        return sequences

    def _generate(
        self,
        prompts: list[Any],
        params: Samplings,
        show_progress: bool,
        adapters: Adapters,
        priorities: list[int] | None,
        add_special_tokens: bool,
    ) -> list[RequestOutput]:
        each_params = _one_each("sampling_params", params or self.get_default_sampling_params(), len(prompts))
        each_priority = _one_each("priority", priorities or 0, len(prompts))
        # Every prompt is checked before any starts, so a bad one leaves nothing running.
        admitted = [
            admit_prompt(
                self._input_processor, prompt, self._guarded(own_copy(own)), priority, add_special_tokens
            )
            for prompt, own, priority in zip(prompts, each_params, each_priority, strict=True)
        ]
        for (_, choices), key in zip(admitted, self._load_adapters(adapters, len(prompts)), strict=True):
            give_adapter(choices, key)
        self._run([sequence for _, choices in admitted for sequence in choices], show_progress)
        tokenizer = self._input_processor.tokenizer
        return [Outputs(tokenizer, str(own[0].request.id), text, own).make() for text, own in admitted]

    def _load_adapters(self, requests: Adapters, prompts: int) -> list[str]:
        """Each prompt's key."""
        recent, each = self._adapters, _one_each("lora_request", requests, prompts)
        keys: dict[LoRARequest | None, str] = {None: ""}
        for request in dict.fromkeys(recent.check(request) for request in each if request is not None):
            if adapter := recent.read_if_absent(request):
                self._loop.load_adapter(adapter, *recent.keys.values(), *keys.values())
            keys[request] = recent.use(request, adapter)
        return [keys[request] for request in each]

    def _run(self, sequences: list[Sequence], show_progress: bool) -> None:
        running = OpenSequences(self._loop.abort)
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), disable=not show_progress) as progress:
            bar = progress.add_task("Generating", total=len(sequences))
            try:
                for sequence in sequences:
                    sequence.on_finish = lambda _: progress.advance(bar)
                    running.add(sequence)
                    self._loop.add(with_matcher(sequence.request))
                while running:
                    running.deliver(self._loop.step())
                    if self._failures:
                        raise self._failures[0]
            finally:
                self._failures.clear()
                for id in running:  # after an error or Ctrl-C
                    self._loop.abort(id)

    def _guarded(self, params: SamplingParams) -> SamplingParams:
        """Nothing may raise inside a step, so a logits processor's error is kept until the step is over."""

        def guard(processor: Callable[..., Any]) -> Callable[..., Any]:
            parameters = inspect.signature(processor).parameters.values()
            takes_prompt = sum(each.default is each.empty for each in parameters) == 3

            def guarded(prompt: list[int], output: list[int], logits: Any) -> Any:
                try:
                    ids = (tuple(prompt), tuple(output)) if takes_prompt else (tuple(output),)
                    logits[:] = processor(*ids, logits)
                except Exception as error:
                    self._failures.append(error)
                return logits

            return guarded

        processors = params.logits_processors
        if processors and self._input_processor.assets.engine.has_workers:
            raise RequestError(
                "logits_processors cannot reach workers in other processes.", "logits_processors"
            )
        return replace(params, logits_processors=list(map(guard, processors))) if processors else params


def _pooled_prompts(prompts: Prompts) -> list[tuple[Input, str | None]]:
    read = list(map(read_prompt, as_list(prompts)))
    if any(images for *_, images in read):
        raise RequestError("A prompt to pool takes no images.", "prompt")
    return [(given, salt) for given, salt, _ in read]


def _one_each(name: str, given: Any, count: int) -> list[Any]:
    if not isinstance(given, list | tuple):
        return [given] * count
    if len(given) != count:
        raise RequestError(f"{name} has {len(given)} entries for {count} prompts.", name)
    return list(given)
