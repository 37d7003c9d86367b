"""Beam search, as rounds of one-token requests. The prefix cache makes each round cheap."""

from collections.abc import Callable
from dataclasses import dataclass, field

from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.lora import give_adapter
from paceline.frontend.output_processor import Sequence
from paceline.frontend.outputs import Logprob, logprob_table
from paceline.frontend.params import INT64, RequestError, SamplingParams, check_number


@dataclass
class BeamSearchParams:
    beam_width: int
    max_tokens: int
    ignore_eos: bool = False
    temperature: float = 0.0  # has no effect, as beams are ranked by the model's own log-probabilities
    length_penalty: float = 1.0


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


def beam_search(
    input_processor: InputProcessor,
    prompts: list[list[int]],
    adapters: list[str],
    params: BeamSearchParams,
    run: Callable[[list[Sequence]], None],
) -> list[BeamSearchOutput]:
    if not isinstance(params, BeamSearchParams):
        raise RequestError(f"params must be a BeamSearchParams, not {params!r:.50}.", "params")
    width = params.beam_width
    check_number("beam_width", width, True, 1, input_processor.assets.config.max_logprobs // 2)
    check_number("max_tokens", params.max_tokens, True, 1, INT64)
    check_number("length_penalty", params.length_penalty, False, -10, 10)
    # Twice the width, so that enough candidates go on when some have ended.
    one_token = SamplingParams(max_tokens=1, temperature=0, logprobs=2 * width)

    def score(beam: BeamSearchSequence) -> float:
        return beam.cum_logprob / (len(beam.tokens) - (beam.finish_reason == "stop")) ** params.length_penalty

    def extend(beam: BeamSearchSequence, step: Sequence) -> list[BeamSearchSequence]:
        assert step.logprobs
        table = logprob_table(input_processor.tokenizer, step.token_ids[0], step.logprobs[0])
        return [
            BeamSearchSequence(
                [*beam.tokens, id],
                [*beam.logprobs, table],
                beam.cum_logprob + entry.logprob,
                finish_reason="stop" if id in input_processor.eos_ids and not params.ignore_eos else "length",
            )
            for id, entry in table.items()
        ]

    searches: list[tuple[list[BeamSearchSequence], list[BeamSearchSequence], str]]
    searches = [
        ([BeamSearchSequence(prompt)], [], key) for prompt, key in zip(prompts, adapters, strict=True)
    ]
    for _ in range(params.max_tokens):
        # A search's beams are all of one length, and it ends with the context.
        searching = [
            (beams, ended, key)
            for beams, ended, key in searches
            if beams and len(beams[0].tokens) < input_processor.info.max_model_len
        ]
        if not searching:
            break
        steps = [input_processor.admit([beam.tokens for beam in beams], one_token) for beams, *_ in searching]
        for own, (*_, key) in zip(steps, searching, strict=True):
            give_adapter(own, key)
        run([step for own in steps for step in own])
        for (beams, ended, _), own in zip(searching, steps, strict=True):
            grown = [longer for beam, step in zip(beams, own, strict=True) for longer in extend(beam, step)]
            ended += [beam for beam in grown if beam.finish_reason == "stop"]
            beams[:] = sorted((b for b in grown if b.finish_reason != "stop"), key=score, reverse=True)[
                :width
            ]
    outputs = [
        BeamSearchOutput(sorted(beams + ended, key=score, reverse=True)[:width])
        for beams, ended, _ in searches
    ]
    for beam in (beam for output in outputs for beam in output.sequences):
        beam.text = input_processor.tokenizer.decode(beam.tokens)
    return outputs
