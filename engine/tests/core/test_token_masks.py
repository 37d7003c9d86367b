"""Token masks: they hold without exception, and a slow or failing one harms no other request."""

import json
import threading

import pytest
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher
from scripted import EOS, write_tokenizer
from tiny_engines import start
from tiny_models import SMOLLM, run
from tokenizers import Tokenizer

from paceline.core.token_masks import jobs, mask_scheduler
from paceline.core.token_masks.masker import TokenMasker
from paceline.matchers import compile_matcher
from paceline.messages import Grammar, LogitsProcessors, Request, Sampling

LETTERS = "start: /([a-f]{3},){4}/"


@pytest.fixture(scope="module")
def constrained(tmp_path_factory):
    """Makes a request under a Lark grammar, for the tiny models."""
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = write_tokenizer(folder)

    def request(id, lark=LETTERS, **rules):
        grammar = Grammar(LLMatcher.grammar_from_lark(lark), str(folder / "tokenizer.json"), 512, (EOS,))
        processors = LogitsProcessors(grammar=grammar, **rules)
        return Request(
            id, [9, 8, 7], 40, Sampling(1.0, seed=id), frozenset([EOS]), logits_processors=processors
        )

    request.tokenizer = tokenizer
    return request


def finish_all(engine, requests):
    for request in requests:
        engine.add(request)
    tokens, reasons, errors = {request.id: [] for request in requests}, {}, {}
    while engine.busy:
        output = engine.step()
        for id, token in zip(output.ids, output.tokens, strict=True):
            tokens[id].append(token)
        reasons |= output.finished
        errors |= output.errors
    assert engine.stats().used_blocks == 0
    return tokens, reasons, errors


def test_rules_that_leave_no_token_fail_their_own_request_alone(tiny_model, constrained):
    a, b = (constrained.tokenizer.token_to_id(letter) for letter in "ab")
    requests = [
        constrained(0, 'start: "ab"', min_tokens=5),
        constrained(1, 'start: "ab"', bad_words=[[a, b]]),
        Request(2, [1], 9, logits_processors=LogitsProcessors(allowed_token_ids=[a], bad_words=[[a, a, a]])),
        constrained(3, 'start: "ab"'),
        Request(4, [1], 9),
    ]
    tokens, reasons, errors = finish_all(start(tiny_model(), queue_depth=2), requests)
    assert reasons == {0: "error", 1: "error", 2: "error", 3: "stop", 4: "length"}
    assert [tokens[id] for id in range(4)] == [[a, b], [a], [a, a], [a, b, EOS]]
    assert errors == {
        0: "After 2 tokens, no token satisfies the structured output and min_tokens.",
        1: "After 1 tokens, no token satisfies the structured output and bad_words.",
        2: "After 2 tokens, no token satisfies allowed_token_ids and bad_words.",
    }


def test_a_grammar_that_fails_in_mid_output_is_an_error(tiny_model, constrained, monkeypatch):
    from llguidance import LLParserLimits, LLTokenizer

    def with_low_limits(grammar):
        vocabulary = LLTokenizer(grammar.tokenizer_file, n_vocab=512, eos_token=[EOS])
        return LLMatcher(vocabulary, grammar.source, log_level=0, limits=LLParserLimits(max_items_in_row=12))

    monkeypatch.setattr(mask_scheduler, "compile_matcher", with_low_limits)
    request = constrained(
        0, 'start: x "."\nx: x x | "a"', bad_words=[[constrained.tokenizer.token_to_id(".")]]
    )
    tokens, reasons, errors = finish_all(start(tiny_model()), [request])
    assert tokens[0] and reasons[0] == "error" and errors[0].startswith("The grammar failed after")


DRAFTS = dict(num_speculative_tokens=3, adaptive=False)


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize(("depth", "drafter"), [(1, None), (2, None), (2, "ngram"), (2, "draft_model")])
def test_a_stuck_mask_holds_back_its_own_request_and_changes_no_token(
    tiny_model, constrained, monkeypatch, depth, drafter
):
    model = tiny_model() if drafter == "draft_model" else None
    speculation = dict(method=drafter, model=model, **DRAFTS) if drafter else {}
    engine = start(tiny_model(), queue_depth=depth, speculative_config=speculation)
    requests = [constrained(0), constrained(1), Request(2, [1, 2], 60)]
    expected = [reply["tokens"] for reply in run(engine, requests)]

    released, append = threading.Event(), TokenMasker.append

    def stuck_after_five_tokens(masker, tokens):
        append(masker, tokens)
        if masker.rules is requests[0].logits_processors and len(masker.output) >= 5:
            released.wait(60)

    monkeypatch.setattr(TokenMasker, "append", stuck_after_five_tokens)
    tokens, finished = [[], [], []], set()
    for request in requests:
        engine.add(request)
    while engine.busy:
        output = engine.step()
        for id, token in zip(output.ids, output.tokens, strict=True):
            tokens[id].append(token)
        finished.update(output.finished)
        if finished == {1, 2}:
            released.set()
        assert 0 not in finished or released.is_set()
    assert tokens == expected


@pytest.mark.slow
def test_masks_that_always_miss_their_step_survive_preemption(tiny_model, constrained, monkeypatch):
    requests = [constrained(id) for id in range(5)]
    expected = run(start(tiny_model()), requests)
    monkeypatch.setattr(mask_scheduler, "WAIT_SECONDS", -1)
    for slow_seconds in (0, 60):
        monkeypatch.setattr(jobs, "SLOW_MASK_SECONDS", slow_seconds)
        engine = start(
            tiny_model(), queue_depth=2, block_size=16, num_gpu_blocks_override=3, max_model_len=48
        )
        assert [reply["tokens"] for reply in run(engine, requests)] == [reply["tokens"] for reply in expected]
        assert engine.stats().preemptions


@pytest.mark.slow
def test_a_rejected_draft_leaves_no_trace_in_a_grammars_mask():
    file = hf_hub_download(SMOLLM, "tokenizer.json")
    grammar = Grammar(LLMatcher.grammar_from_json_schema(json.dumps({"type": "object"})), file, 49152, (2,))
    rules, tokenizer = LogitsProcessors(grammar=grammar), Tokenizer.from_file(file)
    plain, drafting = (TokenMasker(Request(0, [1], 9), rules, 49152) for _ in range(2))
    plain.matcher, drafting.matcher = (compile_matcher(grammar).deep_copy() for _ in range(2))
    drafts = tokenizer.encode(' {"').ids
    for token in tokenizer.encode('{"a":').ids + tokenizer.encode(' ["').ids:
        plain.append([token])
        drafting.append([token])
        before_draft, _ = drafting.masks(drafts)
        assert before_draft.tobytes() == plain.masks()[0].tobytes()


def test_a_request_whose_grammar_is_ready_joins_the_next_step(tiny_model, constrained, monkeypatch):
    monkeypatch.setattr(mask_scheduler, "WAIT_SECONDS", 30)  # however busy the machine is
    engine = start(tiny_model(), queue_depth=1)
    for request in (Request(0, [1, 2], 9), constrained(1), constrained(2)):
        engine.add(request)
    assert sorted(engine.step().ids) == [0, 1, 2]


def test_a_grammar_that_is_still_compiling_holds_up_no_other_request(tiny_model, constrained, monkeypatch):
    released, engine = threading.Event(), start(tiny_model())
    slow, quick = constrained(0), constrained(1, 'start: "ab"')

    def compile_slowly(grammar):
        if grammar == slow.logits_processors.grammar:
            released.wait(60)
        return compile_matcher(grammar)

    monkeypatch.setattr(mask_scheduler, "compile_matcher", compile_slowly)
    for request in (slow, quick, Request(2, [1], 4)):
        engine.add(request)
    order = []
    while engine.busy:
        order += engine.step().finished
        if len(order) == 2:
            released.set()
    assert order[-1] == 0 and len(order) == 3


def test_a_mask_that_takes_too_long_ends_its_request(tiny_model, constrained, monkeypatch):
    monkeypatch.setattr(jobs, "MAX_MASK_SECONDS", -1)
    _, reasons, errors = finish_all(start(tiny_model()), [constrained(0), Request(1, [1], 4)])
    assert reasons == {0: "error", 1: "length"} and "It may be ambiguous" in errors[0]
