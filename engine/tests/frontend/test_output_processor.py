"""Stop strings, and the check of a constrained output while the event loop goes on."""

import asyncio

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from paceline.frontend.detokenizer import Detokenizer
from paceline.frontend.output_processor import OutputProcessor, Sequence
from paceline.frontend.params import SamplingParams
from paceline.frontend.structured_output.constraints import Choice
from paceline.messages import Request, StepOutput


def reference_stop(pieces, stops, min_tokens):
    """Return the text before the first stop string past `min_tokens`, that string, and the token count."""
    text = ""
    for count, piece in enumerate(pieces, 1):
        for letter in piece:
            text += letter
            if count > min_tokens and (ending := [stop for stop in stops if text.endswith(stop)]):
                return text.removesuffix(longest := max(ending, key=len)), longest, count
    return text, None, len(pieces)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(
    st.lists(st.text("ab", max_size=3), min_size=2),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(0, 2),
    st.booleans(),
)
@example(["ab", "a"], ["b", "aba"], 1, False)  # one that comes too early lies inside one that counts
def test_stop_strings_end_a_stream_as_they_would_the_whole_text(pieces, stops, min_tokens, kept):
    params = SamplingParams(stop=stops, min_tokens=min_tokens, include_stop_str_in_output=kept)
    detokenizer = Detokenizer(pieces)
    sequence, streamed = Sequence(Request(0, [0], len(pieces)), params, detokenizer), ""
    while not sequence.finish_reason:
        sequence.push(len(sequence.token_ids), None)
        streamed += sequence.texts[-1]
        held = "".join(pieces[: len(sequence.token_ids)]).removeprefix(streamed)
        assert sequence.finish_reason or any(stop.startswith(held) for stop in stops)
    text, stop, count = reference_stop(pieces, stops, min_tokens)
    assert streamed == sequence.text == text + (stop if stop and kept else "")
    assert (sequence.stop_reason, len(sequence.token_ids)) == (stop, count)
    assert sequence.finish_reason == ("stop" if stop else "length")


def test_a_sequence_takes_no_tokens_during_its_check_and_may_be_aborted_then():
    async def run():
        aborted, finished = [], asyncio.Queue()
        sequences = OutputProcessor(aborted.append, event_loop=asyncio.get_running_loop())
        for id in (0, 1):
            sequence = Sequence(
                Request(id, [0], 9), SamplingParams(stop="."), Detokenizer("a."), Choice(("a",))
            )
            sequence.on_finish = finished.put_nowait
            sequences.add(sequence)
        sequences.deliver(StepOutput(ids=[0, 1] * 3, tokens=[0, 0, 1, 1, 0, 0]))
        assert [each.finish_reason for each in sequences.values()] == [None, None]
        sequences.deliver(StepOutput(ids=[1], tokens=[0], finished={1: "error"}, errors={1: "too late"}))
        sequences.abort(sequences[0])
        ended = [await finished.get(), await finished.get()]
        assert [(each.finish_reason, each.text) for each in ended] == [("abort", "a"), ("stop", "a")]
        assert (aborted, sequences) == ([0, 1], {})

    asyncio.run(run())


def test_an_error_outranks_the_stop_token_of_its_step():
    sequence = Sequence(Request(0, [0], 9, stop_token_ids=frozenset([0])), SamplingParams(), Detokenizer("a"))
    sequences = OutputProcessor(abort=None)
    sequences.add(sequence)
    sequences.deliver(StepOutput(ids=[0], tokens=[0], finished={0: "error"}, errors={0: "The cause."}))
    assert (sequence.finish_reason, sequence.error) == ("error", "The cause.")
