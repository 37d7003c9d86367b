"""Serving with no tokenizer: token ids in, and token ids out."""

import json

import pytest
from http_client import Server
from scripted import threaded_server
from tiny_engines import TOLERANCE, start
from tiny_models import reference_logprobs
from transformers import AutoModelForCausalLM

from paceline import LLM, SamplingParams

ROUTE = "/inference/v1/generate"
PROMPT = list(range(10, 30))
BODY = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 5, "seed": 1, "n": 2, "logprobs": 2}}


@pytest.fixture(scope="module")
def tokens_only(tiny_model):
    """Its checkpoint has no tokenizer."""
    with threaded_server(
        start(tiny_model()), tiny_model(), skip_tokenizer_init=True, enable_scale_out=True
    ) as url:
        yield Server(url)


def test_the_route_is_off_by_default(server):
    assert server.fetch(ROUTE, BODY)[0] == 404


def test_ids_and_their_logprobs_come_back_whole_or_streamed(tokens_only, tiny_model):
    status, body, _ = tokens_only.fetch(ROUTE, BODY | {"return_token_ids": True})
    assert (status, body["prompt_token_ids"], body["usage"]["completion_tokens"]) == (200, PROMPT, 10)
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    _, stream, _ = tokens_only.fetch(ROUTE, BODY | {"stream": True})
    chunks = [json.loads(line[6:])["choices"][0] for line in stream.split("\n\n")[:-2]]
    for choice in body["choices"]:
        ids, table = choice["token_ids"], reference_logprobs(model, PROMPT + choice["token_ids"])
        assert [id for each in chunks if each["index"] == choice["index"] for id in each["token_ids"]] == ids
        for id, entry, row in zip(
            ids, choice["logprobs"]["content"], table[len(PROMPT) - 1 : -1], strict=True
        ):
            assert entry["token_id"] == id and entry["logprob"] == pytest.approx(
                float(row[id]), abs=TOLERANCE
            )
            likeliest = [each for each in row.topk(2).indices.tolist() if each != id]
            assert [each["token_id"] for each in entry["top_logprobs"]] == [id, *likeliest]


def test_completions_take_ids_and_name_tokens_by_id(tokens_only):
    (choice,) = tokens_only.complete(PROMPT, max_tokens=3, logprobs=0, return_token_ids=True).choices
    assert (choice.text, choice.logprobs.tokens) == ("", [f"token_id:{id}" for id in choice.token_ids])


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": "hi"}, "needs a tokenizer"),
        ("/v1/completions", {"prompt": PROMPT, "stop": "."}, "stop needs a tokenizer"),
        ("/v1/completions", {"prompt": PROMPT, "guided_regex": "a"}, "structured_outputs needs a tokenizer"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "hi"}]}, "needs a tokenizer"),
        (
            "/v1/messages",
            {"max_tokens": 1, "messages": [{"role": "user", "content": "hi"}]},
            "needs a tokenizer",
        ),
        ("/detokenize", {"tokens": PROMPT}, "needs a tokenizer"),
        (ROUTE, {"token_ids": [512]}, "no token id"),
        (ROUTE, {"token_ids": []}, "prompt"),
        (ROUTE, BODY | {"output_mode": "text"}, "output_mode"),
        (ROUTE, BODY | {"features": {"mm_hashes": 1}}, "features is not supported"),
    ],
)
def test_what_needs_text_is_refused(tokens_only, path, body, message):
    status, answer, _ = tokens_only.fetch(path, body)
    assert status == 400 and message in answer["error"]["message"]


def test_llm_runs_a_checkpoint_that_has_no_tokenizer(tiny_model):
    llm = LLM(tiny_model(), skip_tokenizer_init=True, max_num_seqs=2, num_gpu_blocks_override=16)
    (result,) = llm.generate(PROMPT, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
    assert (len(result.outputs[0].token_ids), result.outputs[0].text) == (4, "")
    with pytest.raises(ValueError, match="chat needs a tokenizer"):
        llm.chat([{"role": "user", "content": "hi"}])


def test_token_ids_are_embedded_without_a_tokenizer(tiny_model):
    llm = LLM(
        tiny_model(), runner="pooling", skip_tokenizer_init=True, max_num_seqs=2, num_gpu_blocks_override=16
    )
    (result,) = llm.embed([[5, 6, 7]], use_tqdm=False)
    assert result.prompt_token_ids == [5, 6, 7] and len(result.outputs.embedding) == 96
