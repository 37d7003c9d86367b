"""What the front end makes of an encoder-decoder model's prompts and generation config."""

import json
from functools import partial

import openai
import pytest
from http_client import Server
from scripted import BOS, ScriptedEngine, threaded_server, write_tokenizer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from paceline.config import ConfigError, EngineConfig
from paceline.core.token_masks.masker import ngram_repeaters
from paceline.frontend.arguments import process_prompt
from paceline.frontend.assets import Assets
from paceline.frontend.input_processor import InputProcessor
from paceline.frontend.params import RequestError, SamplingParams, StructuredOutputsParams
from paceline.frontend.settings import FrontendConfig

START, FORCED, LIMIT = 7, 8, 32
GENERATION = dict(decoder_start_token_id=START, forced_bos_token_id=FORCED, forced_eos_token_id=2)
GENERATION |= dict(min_length=6, max_length=12, no_repeat_ngram_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bart")
    write_tokenizer(folder, generation=GENERATION)
    (folder / "config.json").write_text(json.dumps({"model_type": "bart"}))
    return folder


def request_for(folder, prompt, options=None, max_media_length=LIMIT, **params):
    assets = Assets(EngineConfig(model=str(folder)), FrontendConfig(**options or {}))
    processor = InputProcessor(assets, ScriptedEngine(LIMIT, max_media_length=max_media_length).info, 0)
    return process_prompt(processor, prompt, SamplingParams(**params))[1][0].request


@pytest.mark.parametrize(
    ("decoder_prompt", "expected"),
    [(None, [START, FORCED]), ([START], [START, FORCED]), ([9], [START, 9]), ("<s>", [START, BOS])],
)
def test_the_decoder_s_prompt_begins_as_in_transformers(folder, decoder_prompt, expected):
    request = request_for(
        folder, {"encoder_prompt": {"prompt_token_ids": [5, 6]}, "decoder_prompt": decoder_prompt}
    )
    assert (request.encoder_prompt, request.prompt) == ((5, 6), expected)


def test_the_checkpoint_s_rules_are_defaults(folder):
    request = request_for(folder, "a", max_tokens=None)
    rules = request.logits_processors
    assert (request.max_tokens, rules.min_tokens, rules.no_repeat_ngram_size) == (10, 4, 3)
    assert request_for(folder, "a", min_tokens=1).logits_processors.min_tokens == 1
    constrained = request_for(folder, "a", structured_outputs=StructuredOutputsParams(choice=["aaaaa"]))
    assert (constrained.logits_processors.min_tokens, constrained.logits_processors.no_repeat_ngram_size) == (
        0,
        0,
    )
    overridden = {"override_generation_config": {"min_length": 0, "no_repeat_ngram_size": 0}}
    overridden["override_generation_config"]["forced_eos_token_id"] = None
    for options in overridden, {"generation_config": "vllm"}:
        request = request_for(folder, "a", options)
        assert (request.logits_processors, request.prompt) == (None, [START, FORCED])


def test_a_model_without_a_tokenizer_is_named(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bart"}))
    with pytest.raises(ConfigError, match=rf"{tmp_path} has no tokenizer\.json"):
        request_for(tmp_path, "a")


def test_which_tokens_would_repeat_an_ngram():
    assert ngram_repeaters([1, 2, 3, 1, 2, 4, 1, 2], 3) == [3, 4]
    assert ngram_repeaters([5, 5], 2) == [5]
    assert ngram_repeaters([5, 6], 1) == [5, 6]
    assert ngram_repeaters([5], 3) == []


def test_truncation_keeps_the_start_and_the_special_tokens(folder):
    def encoded(text, **params):
        return request_for(folder, text, **params).encoder_prompt

    assert encoded("abcdef", truncate_prompt_tokens=3) == encoded("ab")
    assert encoded("abcdef", truncate_prompt_tokens=3, truncation_side="left") == encoded("ef")
    assert encoded("a" * 99_999, truncate_prompt_tokens=-1) == encoded("a" * (LIMIT - 1))
    plain = request_for(
        folder, [3, 4, 5], max_media_length=0, truncate_prompt_tokens=2, truncation_side="right"
    )
    assert plain.prompt == [3, 4]


@pytest.mark.parametrize(
    ("prompt", "params", "cause"),
    [
        ("a" * LIMIT, {}, "maximum context length is 32"),
        ("ab", {"truncate_prompt_tokens": 1}, "more than the 1 special"),
        ("a", {"prompt_logprobs": 0}, "only a decoder_prompt"),
        ({"prompt_token_ids": []}, {}, "empty"),
        ([10**6], {}, "no token id"),
        ({"encoder_prompt": "a", "decoder_prompt": [10**6]}, {}, "no token id"),
        ({"encoder_prompt": "a", "decoder_prompt": [9] * LIMIT}, {}, "maximum context length is 32"),
        ({"encoder_prompt": "a", "prompt": "b"}, {}, "cannot have prompt"),
        ({"encoder_prompt": "a"}, {"max_media_length": 0}, "needs an encoder-decoder"),
    ],
)
def test_bad_prompts_are_refused(folder, prompt, params, cause):
    with pytest.raises(RequestError, match=cause):
        request_for(folder, prompt, **params)


def test_completions_count_and_echo_the_encoder_s_prompt(folder):
    engine = ScriptedEngine(LIMIT, max_media_length=LIMIT)
    with threaded_server(engine, folder) as url:
        complete = Server(url, engine).client.completions.create
        reply = complete(model="tiny", prompt=["abc", "d"], max_tokens=0, echo=True)
        assert [len(each.encoder_prompt) for each in engine.added] == [4, 2]
        assert reply.usage.prompt_tokens == 4 + 2 + 2 * 2
        assert [choice.text for choice in reply.choices] == ["abc", "d"]
        with pytest.raises(openai.BadRequestError, match="only a decoder_prompt"):
            complete(model="tiny", prompt="a", echo=True, logprobs=1)


def test_sentencepiece_s_first_space_is_neither_shown_nor_counted(tmp_path):
    words = ["</s>", "▁a", "▁big", "ger"]
    tokenizer = Tokenizer(models.Unigram([(word, -1) for word in words], unk_id=0))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "t5", "decoder_start_token_id": 0, "eos_token_id": 0})
    )
    engine = ScriptedEngine(LIMIT, max_media_length=LIMIT)
    engine.script = [1, 2, 3]
    with threaded_server(engine, tmp_path) as url:
        complete = partial(Server(url, engine).client.completions.create, model="tiny", prompt="a")
        (choice,) = complete(max_tokens=3, logprobs=0).choices
        with pytest.raises(openai.BadRequestError, match="does not support this model's tokenizer"):
            complete(extra_body={"structured_outputs": {"choice": ["a"]}})
    assert (choice.text, choice.logprobs.text_offset) == ("a bigger", [0, 1, 5])
