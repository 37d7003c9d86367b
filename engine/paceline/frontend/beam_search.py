"""Beam search, as rounds of one-token requests. The prefix cache makes each round cheap."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from paceline.core.token_masks.masker import ngram_repeaters
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import set_adapter
from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import Logprob, logprob_table
from paceline.frontend.params import INT64, RequestError, SamplingParams, check_number
from paceline.messages import Request


@dataclass
class BeamSearchParams:
    """How to search."""

    beam_width: int
    """At most half of `max_logprobs`."""
    max_tokens: int
    """The longest continuation."""
    ignore_eos: bool = False
    """Keeps every beam going."""
    temperature: float = 0.0
    """Has no effect: as in vLLM, beams are ranked by raw log-probabilities."""
    length_penalty: float = 1.0
    """Beams are ranked by `cum_logprob` over their length to this power."""


@dataclass
class BeamSearchSequence:
    tokens: list[int]  # the prompt's, and then the output's
    logprobs: list[dict[int, Logprob]] = field(default_factory=list)
    cum_logprob: float = 0.0
    text: str = ""  # of all of `tokens`
    finish_reason: str = "length"


@dataclass
class BeamSearchOutput:
    sequences: list[BeamSearchSequence]  # the best first


@dataclass
class _Search:
    """The state of one prompt's search."""

    adapter_key: str
    cache_salt: str | None
    encoder_prompt: list[int]  # empty unless the model has an encoder of text
    beams: list[BeamSearchSequence]  # still growing, and all of one length
    completed: list[BeamSearchSequence] = field(default_factory=list)


def beam_search(
    input_processor: InputProcessor,
    requests: list[Request],
    adapter_keys: list[str],
    params: BeamSearchParams,
    run: Callable[[list[Sequence]], None],
) -> list[BeamSearchOutput]:
    """Search the requests' continuations side by side. `run` takes one round's sequences to their end."""
    if not isinstance(params, BeamSearchParams):
        raise RequestError(f"params must be a BeamSearchParams, not {params!r:.50}.", "params")
    if any(request.media and not request.encoder_prompt for request in requests):
        raise RequestError("beam_search takes no images or videos.", "prompt")
    width = params.beam_width
    check_number("beam_width", width, True, 1, input_processor.assets.config.max_logprobs // 2)
    check_number("max_tokens", params.max_tokens, True, 1, INT64)
    check_number("length_penalty", params.length_penalty, False, -10, 10)
    # Twice the width, so that enough candidates go on when some have ended.
    one_token = SamplingParams(max_tokens=1, temperature=0, logprobs=2 * width, ignore_eos=params.ignore_eos)

    def score(beam: BeamSearchSequence) -> float:
        length = len(beam.tokens) - (beam.finish_reason == "stop")
        return beam.cum_logprob / length**params.length_penalty

    def best(beams: list[BeamSearchSequence]) -> list[BeamSearchSequence]:
        return sorted(beams, key=score, reverse=True)[:width]

    def extend(beam: BeamSearchSequence, sequence: Sequence) -> list[BeamSearchSequence]:
        assert sequence.logprobs
        table = logprob_table(input_processor.tokenizer, sequence.token_ids[0], sequence.logprobs[0])
        banned = _banned_next(sequence.request)
        return [
            BeamSearchSequence(
                tokens=[*beam.tokens, id],
                logprobs=[*beam.logprobs, table],
                cum_logprob=beam.cum_logprob + entry.logprob,
                finish_reason="stop" if id in input_processor.eos_ids and not params.ignore_eos else "length",
            )
            for id, entry in table.items()
            if id not in banned
        ]

    def next_token_sequences(search: _Search) -> list[Sequence]:
        prompts: list[str | list[int]] = [beam.tokens for beam in search.beams]
        admit = partial(input_processor.admit, params=one_token, cache_salt=search.cache_salt)
        if search.encoder_prompt:
            sequences = [admit([search.encoder_prompt], decoder_prompt=prompt)[0] for prompt in prompts]
            for sequence in sequences:
                sequence.request = _without_forced_last(sequence.request)
        else:
            sequences = admit(prompts)
        set_adapter(sequences, search.adapter_key)
        return sequences

    searches = [
        _Search(key, each.cache_salt or None, list(each.encoder_prompt), [BeamSearchSequence(each.prompt)])
        for each, key in zip(requests, adapter_keys, strict=True)
    ]
    max_model_len = input_processor.info.max_model_len
    for _ in range(params.max_tokens):
        active = [each for each in searches if each.beams and len(each.beams[0].tokens) < max_model_len]
        if not active:
            break
        batches = list(map(next_token_sequences, active))
        run([sequence for batch in batches for sequence in batch])
        for search, batch in zip(active, batches, strict=True):
            candidates = [longer for extensions in map(extend, search.beams, batch) for longer in extensions]
            search.completed += [beam for beam in candidates if beam.finish_reason == "stop"]
            search.beams = best([beam for beam in candidates if beam.finish_reason != "stop"])
    outputs = [BeamSearchOutput(best(search.beams + search.completed)) for search in searches]
    for output in outputs:
        for beam in output.sequences:
            beam.text = input_processor.tokenizer.decode(beam.tokens)
    return outputs


def _without_forced_last(request: Request) -> Request:
    """A round's one token is not the output's last, so BART's forced end-of-sequence token does not apply."""
    rules = request.logits_processors
    return replace(request, logits_processors=replace(rules, forced_last=[])) if rules else request


def _banned_next(request: Request) -> set[int]:
    """Return the tokens that a checkpoint's own rules, such as BART's, forbid after the request's prompt."""
    if not (rules := request.logits_processors):
        return set()
    banned = set(request.stop_token_ids if rules.min_tokens else ())
    if rules.no_repeat_ngram_size:
        banned.update(ngram_repeaters(request.prompt, rules.no_repeat_ngram_size))
    return banned
